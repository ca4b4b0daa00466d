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
_SURELY_A_TYPO, _LIKELY_A_TYPO = 0.85, 0.75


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


def near_miss(name: str, known: tuple[str, ...], suspect: str | None = None) -> str | None:
    """The known name that an unknown one was meant to be, or None if it seems to be somebody else's.

    Requests share their fields with servers and other plug-ins, so a name is taken for ours only if it is a typo of a
    known one, or holds the pattern `suspect`. A minimum is never taken for a maximum.
    """
    return _near_miss(name[:_LONGEST_NAME].strip().lower(), known, suspect)


@lru_cache(maxsize=4096)
def _near_miss(name: str, known: tuple[str, ...], suspect: str | None) -> str | None:
    cutoff = 0 if suspect is not None and re.search(suspect, name) else _SURELY_A_TYPO
    alike = [each for each in known if _is_minimum(each) == _is_minimum(name)]
    return next(iter(get_close_matches(name, alike, n=1, cutoff=cutoff)), None)


def _is_minimum(name: str) -> bool:
    return bool(re.search(r"(?:^|_)min|min$", name))


def hint(name: str, known: tuple[str, ...]) -> str:
    """The cure for a name that must be one of `known`. It lists them all unless one is near."""
    name = name[:_LONGEST_NAME].lower()
    alike = [each for each in known if _is_minimum(each) == _is_minimum(name)]
    near = [each for each in alike if name.endswith(f"_{each}")] or get_close_matches(
        name, alike, cutoff=_LIKELY_A_TYPO
    )
    return f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(sorted(set(known)))}"
