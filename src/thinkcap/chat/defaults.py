"""An operator's or a Client's defaults, for whatever a request leaves unsaid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_EFFORTS = {"minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768, "max": -1}


@dataclass(frozen=True)
class BudgetDefaults:
    options: Mapping[str, Any] = field(default_factory=dict)  # By their names in `Policy`, checked.
    max_budget: int | None = None
    efforts: Mapping[str, int] = field(default_factory=dict)

    def over(self, base: "BudgetDefaults") -> "BudgetDefaults":
        """These defaults come before those of `base`, but a ceiling can only be lowered.

        A budget here also bounds the `after_tool_budget` of `base`, so a quick preset stays quick in a tool loop.
        """
        inherited = dict(base.options)
        if "after_tool_budget" in inherited and self.options.get("budget", -1) >= 0:
            inherited["after_tool_budget"] = lowest_ceiling((inherited["after_tool_budget"], self.options["budget"]))
        max_budget = lowest_ceiling((self.max_budget, base.max_budget))
        return BudgetDefaults({**inherited, **self.options}, max_budget, {**base.efforts, **self.efforts})

    def budget_for(self, effort: str) -> int:
        return self.efforts.get(effort, DEFAULT_EFFORTS[effort])


def lowest_ceiling(ceilings: Iterable[int | None]) -> int | None:
    """None and -1 set no ceiling."""
    return min((each for each in ceilings if each is not None and each >= 0), default=None)
