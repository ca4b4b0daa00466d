"""A machine's directives as tables, fitted to the width of the logits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkcap.core import Directive, Machine

# The kinds of directive. The first two bar the ids that they name, and the others bar all the rest.
BAN, BAN_AND_REDIRECT, ALLOW, FORCE = range(4)


class Columns(NamedTuple):
    kinds: list[int]
    named: list[list[int]]  # For each directive, the ids that it forces, allows or bans.
    barred: NDArray[np.bool_]  # [directive, id] -> whether the token may not come next
    rivals: list[int]  # The end marker's first token, and then the EOS ids whose score it may take over.

    @classmethod
    def of(cls, machine: Machine, width: int) -> "Columns":
        fitted = [directive.columns(width) for directive in machine.directives]
        kinds, named = list(map(_kind, machine.directives)), [allow or ban for allow, ban, _ in fitted]
        barred = np.empty((len(kinds), width), dtype=bool)
        for row, kind, ids in zip(barred, kinds, named, strict=True):
            row[:], row[ids] = kind >= ALLOW, kind < ALLOW
        return cls(kinds, named, barred, [machine.end_first_id, *sorted({id_ for *_, eos in fitted for id_ in eos})])


def _kind(directive: Directive) -> int:
    if directive.force is not None:
        return FORCE
    if directive.allow:
        return ALLOW
    return BAN if directive.eos_redirect is None else BAN_AND_REDIRECT
