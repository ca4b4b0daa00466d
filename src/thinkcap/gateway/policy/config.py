"""The operator's upstreams, keys, aliases and rules for budgets, from flags, the environment and a TOML file."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from thinkcap.chat.defaults import BudgetDefaults, lowest_ceiling
from thinkcap.chat.request import Json
from thinkcap.client.endpoint import EndpointKeywords
from thinkcap.core import BudgetError, Mode, pick_options
from thinkcap.formats.saved_text import decode_saved
from thinkcap.gateway.dialects.openai.reply import ReasoningField
from thinkcap.gateway.policy.aliases import Alias, split_effort
from thinkcap.gateway.policy.keys import Key
from thinkcap.gateway.policy.rules import Rules
from thinkcap.models.names import ByName

_Table = TypeVar("_Table", bound=Rules)


@dataclass(frozen=True)
class Source:
    """An upstream, as the arguments of its endpoint."""

    location: str  # A URL, or a model to run here.
    keywords: EndpointKeywords = field(default_factory=EndpointKeywords, repr=False)


class _Upstream(Struct, forbid_unknown_fields=True):
    url: str
    key: str | None = None
    key_env: str | None = None
    tokenizer: str | None = None
    mode: Mode | None = None
    slots: Annotated[int, Meta(ge=1)] | None = None
    context: Annotated[int, Meta(ge=1)] | None = None
    start: str | None = None
    end: str | None = None
    close: str | None = None

    def source(self) -> Source:
        named = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        url, key = named.pop("url"), _secret(named.pop("key", None), named.pop("key_env", None))
        keywords: Any = named | {"api_key": key}
        return Source(url if "://" in url else f"http://{url}", keywords)


class _Key(Rules):
    key: str | None = None
    key_env: str | None = None
    models: list[str] | None = None

    def named(self, name: str) -> Key:
        if not (secret := (_secret(self.key, self.key_env) or "").strip()):
            raise BudgetError("key is empty or missing; give it, or key_env")
        return Key(
            name, secret, Rules(options=self.options, max_budget=self.max_budget, efforts=self.efforts), self.models
        )


class _File(Rules):
    version: Literal[1] = 1
    reasoning_field: ReasoningField = "both"
    models: Json = {}
    aliases: Json = {}
    keys: Json = {}
    upstreams: list[Any] = []


class Config:
    """A model's own defaults come first, then flags, then the top of the file. The lowest ceiling holds."""

    def __init__(self, path: Path | None = None, **flags: Any) -> None:
        self.path, self._flags = path, flags
        self.aliases: dict[str, Alias] = {}
        self.keys: list[Key] = []
        self.sources: list[Source] = []
        self._tables: dict[str, BudgetDefaults] = {}
        flagged = _read(flags, Rules)
        try:
            self._load(decode_saved(path.read_bytes()) if path else "", flagged)
        except (OSError, ValueError, RecursionError) as error:
            raise BudgetError(f"cannot use {path}: {error}") from None
        self._table_names = ByName({name: name for name in self._tables})
        self.alias_named = ByName({name: name for name in self.aliases}).get

    def read_again(self) -> "Config":
        return Config(self.path, **self._flags)

    def rules(self, *names: str) -> BudgetDefaults:
        """For a model with these names, its own first."""
        found = [self._tables[table] for table in map(self._table_names.get, names) if table] or [self._general]
        return replace(found[0], max_budget=lowest_ceiling(rules.max_budget for rules in found))

    def unmatched(self, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Each place that names a model which is not among these, with that name."""
        for table in sorted(self._tables.keys() - map(self._table_names.get, names)):
            yield f'the table [models."{table}"]', table
        served = ByName({name: name for name in names}).get
        named = [(f"[aliases.{name}]", alias.model or "") for name, alias in self.aliases.items()]
        for key in self.keys:
            for each in key.models or ():
                base, effort = split_effort(each)
                if not (self.alias_named(each) or (effort and (self.alias_named(base) or served(base)))):
                    named.append((f"[keys.{key.name}]", each))
        yield from ((f'"{model}" in {place}', model) for place, model in named if not served(model))

    @property
    def has_ceiling(self) -> bool:
        ceilings = [rules.max_budget for rules in (self._general, *self._tables.values())]
        ceilings += [rules.max_budget for rules in (*self.aliases.values(), *(key.rules for key in self.keys))]
        return lowest_ceiling(ceilings) is not None

    def _load(self, text: str, flagged: Rules) -> None:
        try:
            top = msgspec.toml.decode(text)
        except msgspec.DecodeError as error:
            last = text.rstrip().count("\n") + 1
            raise BudgetError(str(error).replace("end of document", f"the end, line {last}")) from None
        with _located(text, top):
            file = _read(top, _File)
        self._general, self.reasoning_field = flagged.over(file.over(BudgetDefaults())), file.reasoning_field
        for name, table in file.models.items():
            with _located(text, table, "models", name):
                self._tables[name] = _read(table, Rules).over(self._general)
        for name, table in file.aliases.items():
            with _located(text, table, "aliases", name):
                self.aliases[name] = _read(table, Alias)
        for name, table in file.keys.items():
            with _located(text, table, "keys", name):
                self.keys.append(_read(table, _Key).named(name))
        for number, table in enumerate(file.upstreams, 1):
            with _located(text, table, *["upstreams"] * number):
                self.sources.append(msgspec.convert(table, _Upstream).source())


def _read(given: object, kind: type[_Table]) -> _Table:
    table = msgspec.convert(given, Json)
    options = pick_options(table, set(kind.__struct_fields__) - {"options"})
    return msgspec.convert(table | {"options": options}, kind)


def _secret(key: str | None, variable: str | None) -> str | None:
    if variable and key:
        raise BudgetError("key_env and key are both given; keep one")
    if variable and not os.environ.get(variable):
        raise BudgetError(f"key_env names {variable}, which must be set before the gateway starts; set it and restart")
    return os.environ[variable] if variable else key


@contextmanager
def _located(text: str, table: object, *path: str) -> Iterator[None]:
    """Adds a line to an error in this table. TOML's reader keeps none, so the key that the error names is sought."""
    try:
        yield
    except (ValueError, msgspec.ValidationError) as error:
        named = [word for word in re.findall(r"[\w-]+", str(error)) if isinstance(table, dict) and word in table]
        text, place = re.sub(r"#.*", "", text), 0
        for name in (*path, *named[:1]):
            found = re.compile(rf"""(?<![\w-]){re.escape(name)}["']? *[=.\]]""").search(text, place)
            place = found.end() if found else place
        line = text.count("\n", 0, place) + 1
        raise BudgetError(f"line {line}: {error}") from None
