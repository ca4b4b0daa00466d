"""What a caller asks for, and the arithmetic that leaves room for the answer."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any

from thinkcap.core.errors import BudgetError, ContextError

UNLIMITED = 1 << 48  # More than any sequence holds, and far from overflowing a 64-bit tensor.
MOST_RESERVED = 4096
WIDEST_WINDOW = 64


def whole_number(name: str, value: object, least: int) -> int | None:
    """Return an optional count as a plain int, refusing bools, floats and strings."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        cure = "of tokens, or -1 for no ceiling" if least < 0 else f"of at least {least}"
        raise BudgetError(f"{name} must be a whole number {cure}; got {value!r}")
    return min(int(value), UNLIMITED)


def amount(name: str, value: object) -> float | None:
    """Return an optional measure as a float, refusing bools, strings and what is negative or not finite."""
    if value is None:
        return None
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else -1
    if not 0 <= number < inf:
        raise BudgetError(f"{name} must be a number of at least 0; got {value!r}")
    return float(min(number, UNLIMITED))


def fit_context(max_tokens: int | None, prompt_tokens: int, context_tokens: int | None) -> int | None:
    """Bound `max_tokens` by the room that the prompt leaves in the context window."""
    if context_tokens is None:
        return max_tokens
    room = context_tokens - prompt_tokens
    if room <= 0:
        raise ContextError(  # Agents compact their history when they read these first words.
            f"prompt is too long: it has {prompt_tokens} tokens and the model's context holds {context_tokens}; "
            "shorten the prompt"
        )
    return room if max_tokens is None else min(max_tokens, room)


def fit_declared_context(max_tokens: int | None, prompt_tokens: int, context_tokens: int | None) -> int | None:
    """The same, but a longer prompt is not refused: the model may run with more context than its files declare."""
    return fit_context(max_tokens, prompt_tokens, context_tokens if prompt_tokens < (context_tokens or 0) else None)


@dataclass(frozen=True)
class Policy:
    """One request's options, checked on construction."""

    budget: int | None = None
    answer_tokens: int | None = None
    message: str | None = None
    window: int | None = None
    tools: bool | None = None  # Whether the prompt offers any. None if that is unknown, as it is to a plug-in.
    loop_rescue: bool = True
    confidence_margin: float | None = None

    def __post_init__(self) -> None:
        for name, least in (("budget", -1), ("answer_tokens", 1), ("window", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        object.__setattr__(self, "confidence_margin", amount("confidence_margin", self.confidence_margin))
        if not isinstance(self.loop_rescue, bool):
            raise BudgetError(f"loop_rescue must be True or False; got {self.loop_rescue!r}")
        if not isinstance(self.message, str | None):
            raise BudgetError(f"message must be text; got {self.message!r}")
        if not isinstance(self.tools, bool | None):
            raise BudgetError(f"tools must be True or False, whether the prompt offers any; got {self.tools!r}")

    @property
    def ceiling(self) -> int:
        return UNLIMITED if self.budget is None or self.budget < 0 else self.budget

    def reserve(self, max_tokens: int) -> int:
        """The tokens kept back for the answer."""
        return self.answer_tokens or max(1, min(max_tokens // 4, MOST_RESERVED))

    def landing_window(self, budget: int) -> int:
        """How many of the budget's last tokens may end the thought at a line or sentence end."""
        return min(budget // 10, WIDEST_WINDOW) if self.window is None else self.window
