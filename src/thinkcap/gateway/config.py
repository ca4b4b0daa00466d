"""The operator's rules for budgets, from flags, the environment and a TOML file."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from thinkcap.core import BudgetError
from thinkcap.formats.saved_text import decode_saved

Budget = Annotated[int, Meta(ge=-1)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]

DEFAULT_EFFORTS: dict[Effort, int] = {
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    "xhigh": 32768,
    "max": -1,
}


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    """None leaves a rule to the level above."""

    budget: Budget | None = None
    max_budget: Budget | None = None
    answer_tokens: Annotated[int, Meta(ge=1)] | None = None
    message: str | None = None
    window: Annotated[int, Meta(ge=0)] | None = None
    loop_rescue: bool | None = None
    confidence_margin: Amount | None = None
    think_seconds: Amount | None = None
    efforts: dict[Effort, Budget] = {}

    def over(self, base: "Rules") -> "Rules":
        chosen = {name: value for name in Rules.__struct_fields__ if (value := getattr(self, name)) is not None}
        return structs.replace(base, **chosen | {"efforts": base.efforts | self.efforts})


class _File(Rules, frozen=True):
    version: Literal[1] = 1
    models: dict[str, Rules] = {}


class Config:
    """A model's own rules come first, then flags and the environment, then the top of the file."""

    def __init__(self, path: Path | None = None, **flags: Any) -> None:
        file = _read(path) if path else _File()
        try:
            self._general = msgspec.convert(flags, Rules).over(file.over(Rules(efforts=DEFAULT_EFFORTS)))
        except msgspec.ValidationError as error:
            raise BudgetError(f"a flag or its environment variable is wrong: {error}") from None
        self._models = {name: rules.over(self._general) for name, rules in file.models.items()}

    def rules(self, model: str) -> Rules:
        # Ollama takes a name with or without its default tag.
        bare = model.removesuffix(":latest")
        return self._models.get(model) or self._models.get(bare) or self._models.get(f"{bare}:latest") or self._general


def _read(path: Path) -> _File:
    try:
        return msgspec.toml.decode(decode_saved(path.read_bytes()), type=_File)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise BudgetError(f"cannot use {path}: {error}") from None
