"""A machine's directives, fitted to the width of the logits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkcap.core import Directive, Machine


class Columns(NamedTuple):
    directives: list[Directive]
    named: list[list[int]]  # For each directive, the ids that it forces, allows or bans.
    end: int  # The end marker's first token.
    eos: list[int]  # Those whose score the end marker may take over.
    width: int

    @classmethod
    def of(cls, machine: Machine, width: int) -> "Columns":
        fitted = [directive.columns(width) for directive in machine.directives]
        eos = sorted({token for _, _, ids in fitted for token in ids})
        return cls(machine.directives, [allow or ban for allow, ban, _ in fitted], machine.end_first_id, eos, width)

    def excludes_others(self) -> list[bool]:
        """For each directive, whether it bars the ids that it does not name, rather than those that it does."""
        return [bool(ids) and not directive.ban for directive, ids in zip(self.directives, self.named, strict=True)]

    def barred(self) -> NDArray[np.bool_]:
        """[directive, id] -> whether the token may not come next."""
        barred = np.empty((len(self.directives), self.width), dtype=bool)
        for row, ids, excludes_others in zip(barred, self.named, self.excludes_others(), strict=True):
            row[:] = excludes_others
            row[ids] = not excludes_others
        return barred
