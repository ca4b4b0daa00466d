"""The settings that a sweep compares."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

MESSAGE = "I am out of time, so I will answer now."


class Setting(Struct, frozen=True, omit_defaults=True):
    """A budget of None is the model without thinkcap, and -1 only keeps room for the answer."""

    budget: int | None = None
    message: str | None = None
    margin: float | None = None
    threshold: float | None = None
    trial_every: int | None = None
    trial_text: str | None = None
    window: int | None = None  # With 0, the budget is the point at which a trial closed one thought.

    @property
    def name(self) -> str:
        if self.threshold:
            return f"trials {self.threshold:g}"
        if self.margin:
            return f"margin {self.margin:g}"
        named = {None: "no budget", -1: "answer reserve", 0: "thinking off"}.get(self.budget, f"budget {self.budget}")
        return f'{named}, "{self.message}"' if self.message else named

    @property
    def options(self) -> dict[str, Any]:
        """These are the setting's values under their names in `Policy`."""
        names = {"margin": "confidence_margin", "threshold": "trial_threshold"}
        return {names.get(name, name): value for name, value in asdict(self).items() if value is not None}

    @property
    def flags(self) -> list[str]:
        """These are the flags that give `thinkcap serve` this setting."""
        return [word for name, value in self.options.items() for word in (f"--{name.replace('_', '-')}", str(value))]


UNLIMITED, RESERVE, THINKING_OFF = Setting(), Setting(-1), Setting(0)


def ladder(
    budgets: Sequence[int], messages: Sequence[str], margins: Sequence[float], trials: Sequence[Setting] = ()
) -> list[Setting]:
    """Orders the settings longest first, so that each branch finds its prefix still in the server's cache."""
    capped = (Setting(budget, message) for budget in sorted(budgets, reverse=True) for message in (None, *messages))
    confident = (Setting(-1, margin=margin) for margin in sorted(margins))
    return list(dict.fromkeys((UNLIMITED, RESERVE, *trials, *confident, *capped, THINKING_OFF)))


def default_budgets(max_tokens: int) -> list[int]:
    return [budget for budget in (max_tokens // 16, max_tokens // 8, max_tokens // 4, max_tokens // 2) if budget >= 16]
