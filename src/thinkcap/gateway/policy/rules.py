"""What a table in the config file may say of budgets."""

from typing import Annotated

from msgspec import Meta, Struct

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.request import EFFORTS, Json
from thinkcap.core import BudgetError

_Budget = Annotated[int, Meta(ge=-1)]


class Rules(Struct, kw_only=True):
    options: Json = {}  # The budget options, which the file has as plain keys.
    max_budget: _Budget | None = None
    efforts: dict[str, _Budget] = {}

    def __post_init__(self) -> None:
        if unknown := self.efforts.keys() - set(EFFORTS):
            raise BudgetError(f"efforts has no level {min(unknown)!r}; use {', '.join(EFFORTS)}")

    def over(self, base: BudgetDefaults) -> BudgetDefaults:
        return BudgetDefaults(self.options, self.max_budget, self.efforts).over(base)
