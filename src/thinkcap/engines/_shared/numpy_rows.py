"""A directive applied to one row of a NumPy array, or of a library that imitates NumPy."""

from functools import lru_cache
from math import inf
from types import ModuleType
from typing import Any

import numpy

from thinkcap.core import CONFIDENT, LEAVE_ALONE, NO_HINT, WANTED_EOS, Directive, is_confident


def steer(scores: Any, directive: Directive, arrays: ModuleType = numpy) -> Any:
    """Edit `scores[vocabulary]` in place.

    Returns the step's hint, as an array's scalar so that a lazy library need not wait.
    """
    if directive is LEAVE_ALONE:
        return NO_HINT
    if (exit := directive.exit) and is_confident(float(scores.max()) - float(scores[exit.marker]), exit.margin):
        scores[:] = -inf
        scores[exit.force] = 0.0
        return CONFIDENT
    allow, ban, eos, penalised = _columns(directive, scores.shape[-1], arrays)
    if directive.penalty and penalised.size:
        scores[penalised] = scores[penalised] - directive.penalty.amount
    if allow.size:
        kept = scores[allow]
        scores[:] = -inf
        scores[allow] = 0.0 if directive.force is not None else arrays.where((kept > -inf).any(), kept, 0.0)
        return NO_HINT
    wanted_eos = False
    if eos.size:
        own, best = scores[directive.eos_redirect], scores[eos].max()
        wanted_eos = best > own
        scores[directive.eos_redirect] = arrays.where(wanted_eos, best, own)
    if ban.size:
        banned = scores[ban]
        scores[ban] = -inf
        scores[ban] = arrays.where(scores.max() == -inf, banned, -inf)
    return wanted_eos * WANTED_EOS


@lru_cache(maxsize=1024)
def _columns(directive: Directive, width: int, arrays: ModuleType) -> list[Any]:
    return [arrays.array(ids, dtype=arrays.int32) for ids in (*directive.columns(width), directive.penalised(width))]
