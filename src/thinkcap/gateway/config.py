"""The operator's rules for budgets, from flags, the environment and a TOML file."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from thinkcap.core import BudgetError, pick_options
from thinkcap.formats.saved_text import decode_saved
from thinkcap.session.request import EFFORTS, Json
from thinkcap.session.rules import Rules

_Budget = Annotated[int, Meta(ge=-1)]


class _Table(Struct):
    """The keys that may stand beside the budget options, at the top of the file or in a model's table."""

    max_budget: _Budget | None = None
    efforts: dict[str, _Budget] = {}


class _File(_Table):
    version: Literal[1] = 1
    models: dict[str, Json] = {}


class Config:
    """A model's own rules come first, then flags and the environment, then the top of the file."""

    def __init__(self, path: Path | None = None, **flags: Any) -> None:
        try:
            top = msgspec.toml.decode(decode_saved(path.read_bytes())) if path else {}
            general = _rules(top, _File)
            models = {name: _rules(table, _Table) for name, table in top.get("models", {}).items()}
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise BudgetError(f"cannot use {path}: {error}") from None
        self._general = _rules(flags, _Table).over(general)
        self._models = {name: rules.over(self._general) for name, rules in models.items()}

    def rules(self, model: str) -> Rules:
        # Ollama takes a name with or without its default tag.
        bare = model.removesuffix(":latest")
        return self._models.get(model) or self._models.get(bare) or self._models.get(f"{bare}:latest") or self._general


def _rules(given: Json, kind: type[_Table]) -> Rules:
    table = msgspec.convert(given, kind)
    if unknown := table.efforts.keys() - set(EFFORTS):
        raise BudgetError(f"there is no effort {min(unknown)!r}; use {', '.join(EFFORTS)}")
    return Rules(pick_options(given, kind.__struct_fields__), table.max_budget, table.efforts)
