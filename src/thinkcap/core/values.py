"""Checks on what users give: numbers, and names that may be misspelt."""

import re
from difflib import get_close_matches
from functools import lru_cache
from math import inf
from numbers import Integral, Real
from typing import Any

from thinkcap.core.errors import BudgetError

UNLIMITED = 1 << 48  # More than any sequence holds, and far from overflowing a 64-bit tensor.

_LONGEST_NAME = 64  # Comparing names takes quadratic time.
_SURELY_A_TYPO = 0.85


def whole_number(name: str, value: object, least: int) -> int | None:
    """Return an optional count as a plain int, refusing bools, floats and strings."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        cure = "of tokens, or -1 for no ceiling" if least < 0 else f"of at least {least}"
        raise BudgetError(f"{name} must be a whole number {cure}; got {value!r}")
    return min(int(value), UNLIMITED)


def amount(name: str, value: object, most: float = inf) -> float | None:
    """Return an optional measure as a float, refusing bools, strings and what is negative or not finite."""
    if value is None:
        return None
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else -1
    if not 0 <= number < inf:
        raise BudgetError(f"{name} must be a number of at least 0; got {value!r}")
    if number > most:
        raise BudgetError(f"{name} must be a number from 0 to {most:g}; got {value!r}")
    return float(min(number, UNLIMITED))


def near_miss(name: str, known: tuple[str, ...], suspect: str = "") -> str | None:
    """The known name that an unknown one was meant to be, or None if it seems to be somebody else's.

    Requests share their fields with servers and other plug-ins, so a name is taken for ours only if it is a typo of a
    known one, or holds the pattern `suspect`. The default suspects every name.
    """
    return _near_miss(name[:_LONGEST_NAME].strip().lower(), known, suspect)


@lru_cache(maxsize=4096)
def _near_miss(name: str, known: tuple[str, ...], suspect: str) -> str | None:
    cutoff = 0 if re.search(suspect, name) else _SURELY_A_TYPO
    return next(iter(get_close_matches(name, known, n=1, cutoff=cutoff)), None)
