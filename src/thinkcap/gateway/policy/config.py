"""The operator's upstreams and rules for budgets, from flags, the environment and a TOML file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from thinkcap.chat.defaults import BudgetDefaults, lowest_ceiling
from thinkcap.chat.request import EFFORTS, Json
from thinkcap.client.endpoint import EndpointKeywords
from thinkcap.core import BudgetError, Mode, pick_options
from thinkcap.formats.saved_text import decode_saved
from thinkcap.models.names import ByName

_Budget = Annotated[int, Meta(ge=-1)]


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
    start: str | None = None
    end: str | None = None
    close: str | None = None

    def source(self) -> Source:
        key = os.environ.get(self.key_env) if self.key_env else self.key
        if self.key_env and (self.key or not key):
            raise BudgetError(f"key_env names {self.key_env}, which must be set, and key must then be left out")
        named = {name: getattr(self, name) for name in ("tokenizer", "mode", "slots", "start", "end", "close")}
        keywords: Any = {name: value for name, value in named.items() if value is not None} | {"api_key": key}
        return Source(self.url if "://" in self.url else f"http://{self.url}", keywords)


class _Table(Struct):
    """The keys that may stand beside the budget options, at the top of the file or in a model's table."""

    max_budget: _Budget | None = None
    efforts: dict[str, _Budget] = {}


class _File(_Table):
    version: Literal[1] = 1
    models: dict[str, Json] = {}
    upstreams: list[_Upstream] = []


class Config:
    """A model's own defaults come first, then flags, then the top of the file. The lowest ceiling holds."""

    def __init__(self, path: Path | None = None, **flags: Any) -> None:
        try:
            top = msgspec.toml.decode(decode_saved(path.read_bytes())) if path else {}
            general, file = _rules(top, _File), msgspec.convert(top, _File)
            models = {name: _rules(table, _Table) for name, table in file.models.items()}
            self.sources = [upstream.source() for upstream in file.upstreams]
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise BudgetError(f"cannot use {path}: {error}") from None
        self._general = _rules(flags, _Table).over(general)
        self._tables = {name: rules.over(self._general) for name, rules in models.items()}
        self._table_names = ByName({name: name for name in models})

    def rules(self, *names: str) -> BudgetDefaults:
        """For a model with these names, its own first."""
        found = [self._tables[table] for table in map(self._table_names.get, names) if table] or [self._general]
        return replace(found[0], max_budget=lowest_ceiling(rules.max_budget for rules in found))

    def unmatched(self, names: Sequence[str]) -> list[str]:
        """The tables that none of these models' names leads to."""
        return sorted(self._tables.keys() - map(self._table_names.get, names))

    @property
    def has_ceiling(self) -> bool:
        return any(rules.max_budget is not None for rules in (self._general, *self._tables.values()))


def _rules(given: Json, kind: type[_Table]) -> BudgetDefaults:
    table = msgspec.convert(given, kind)
    if unknown := table.efforts.keys() - set(EFFORTS):
        raise BudgetError(f"there is no effort {min(unknown)!r}; use {', '.join(EFFORTS)}")
    return BudgetDefaults(pick_options(given, kind.__struct_fields__), table.max_budget, table.efforts)
