"""The settings that a sweep compares."""

from collections.abc import Sequence

from msgspec import Struct

MESSAGE = "I am out of time, so I will answer now."


class Setting(Struct, frozen=True, omit_defaults=True):
    """A budget of None is the model without thinkcap, and -1 only keeps room for the answer."""

    budget: int | None = None
    message: str | None = None
    margin: float | None = None

    @property
    def name(self) -> str:
        if self.margin:
            return f"margin {self.margin:g}"
        named = {None: "no budget", -1: "answer reserve", 0: "thinking off"}.get(self.budget, f"budget {self.budget}")
        return f'{named}, "{self.message}"' if self.message else named

    @property
    def flags(self) -> list[str]:
        """For `thinkcap serve`."""
        values = {"--budget": self.budget, "--message": self.message, "--confidence-margin": self.margin}
        return [word for flag, value in values.items() if value is not None for word in (flag, str(value))]


def ladder(budgets: Sequence[int], messages: Sequence[str], margins: Sequence[float]) -> list[Setting]:
    """Longest first, so that each branch finds its prefix still in the server's cache."""
    capped = (Setting(budget, message) for budget in sorted(budgets, reverse=True) for message in (None, *messages))
    confident = (Setting(-1, margin=margin) for margin in sorted(margins))
    return list(dict.fromkeys((Setting(), Setting(-1), *confident, *capped, Setting(0))))


def default_budgets(max_tokens: int) -> list[int]:
    return [budget for budget in (max_tokens // 16, max_tokens // 8, max_tokens // 4, max_tokens // 2) if budget >= 16]
