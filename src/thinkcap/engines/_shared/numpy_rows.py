"""A directive applied to one row of a NumPy array, or of a library that imitates NumPy."""

from functools import lru_cache
from math import inf
from types import ModuleType
from typing import Any

import numpy

from thinkcap.core.directive import LEAVE_ALONE, Directive


def steer(scores: Any, directive: Directive, arrays: ModuleType = numpy) -> Any:
    """Edit `scores[vocabulary]` in place.

    Returns whether the heir took over an EOS's score, as an array's scalar so that a lazy library need not wait.
    """
    if directive is LEAVE_ALONE:
        return False
    allow, ban, eos = _columns(directive, scores.shape[-1], arrays)
    if allow.size:
        # Another processor may have ruled these out, and the row must still have a token to sample.
        kept = 0.0 if allow.size == 1 else arrays.nan_to_num(scores[allow], nan=-1e4, neginf=-1e4)
        scores[:] = -inf
        scores[allow] = kept
        return False
    wanted_eos = False
    if eos.size:
        own, best = scores[directive.heir], scores[eos].max()
        wanted_eos = best > own
        scores[directive.heir] = arrays.where(wanted_eos, best, own)
    if ban.size:
        scores[ban] = -inf
    return wanted_eos


@lru_cache(maxsize=1024)
def _columns(directive: Directive, width: int, arrays: ModuleType) -> list[Any]:
    return [arrays.array(ids, dtype=arrays.int32) for ids in directive.columns(width)]
