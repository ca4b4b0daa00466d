"""Directives, given by number for each row, applied in place to a batch of logits.

A row may be `constrained`: a grammar has masked it, and the server fails the request if a masked token comes out.
Such a row is left alone where the grammar rules out the end marker, or all that the directive permits.
"""

from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch

from thinkcap.core import Machine

Array = Any  # A numpy array or a torch tensor.


class _Columns(NamedTuple):
    """A machine's directives, fitted to the width of the logits."""

    allow: list[list[int]]
    ban: list[list[int]]
    rivals: list[int]  # The end marker and then the EOS ids whose score it may take over, if it is one token.
    end: int  # The end marker's first token.

    @classmethod
    def of(cls, machine: Machine, width: int) -> "_Columns":
        allow, ban, eos = map(list, zip(*(each.columns(width) for each in machine.directives), strict=True))
        end = machine.end_first_id
        return cls(allow, ban, [end, *sorted(set().union(*eos))], end)


class HostMasks:
    """For numpy. Reading is free here, so only the rows and columns that a directive names are touched."""

    def __init__(self, machine: Machine, width: int) -> None:
        columns = _Columns.of(machine, width)
        self._directives = machine.directives
        self._allow = [np.array(ids, dtype=np.intp) for ids in columns.allow]
        self._ban = [np.array(ids, dtype=np.intp) for ids in columns.ban]
        self._rivals, self._end = np.array(columns.rivals), columns.end

    def prefers_eos(self, logits: Array) -> Array:
        """Whether each row scores an EOS above the end marker."""
        return logits.take(self._rivals, 1).argmax(1) > 0

    def gaps(self, logits: Array, wanted: Array) -> Array:
        """How far the end marker is behind the best token, at least in the rows that are `wanted`."""
        gaps = np.zeros(len(logits), logits.dtype)
        for row in wanted.nonzero()[0]:
            gaps[row] = logits[row].max() - logits[row, self._end]
        return gaps

    def apply(self, logits: Array, directives: Array, prefers_eos: Array, constrained: Array | None = None) -> None:
        if constrained is not None:
            overruled = [row for row in constrained.nonzero()[0] if not self._can_obey(logits[row], directives[row])]
            directives = directives.copy()
            directives[overruled] = 0
        for number in set(directives.tolist()) - {0}:
            directive, allow, rows = self._directives[number], self._allow[number], (directives == number).nonzero()[0]
            if len(allow):
                kept = logits[rows[:, None], allow] if directive.force is None else 0
                logits[rows] = -inf
                logits[rows[:, None], allow] = kept
                continue
            if directive.eos_redirect is not None and len(redirected := rows[prefers_eos[rows]]):
                logits[redirected, self._end] = logits[redirected[:, None], self._rivals].max(1)
            logits[rows[:, None], self._ban[number]] = -inf

    def _can_obey(self, scores: Array, number: int) -> bool:
        if scores[self._end] == -inf:
            return False
        allow = self._allow[number]
        if len(allow):
            return bool(scores[allow].max() > -inf)
        return bool(np.count_nonzero(scores > -inf) > np.count_nonzero(scores[self._ban[number]] > -inf))


class DeviceMasks:
    """For torch. Every row goes through the same few kernels, so nothing has to be read back."""

    def __init__(self, machine: Machine, width: int, device: torch.device) -> None:
        columns = _Columns.of(machine, width)
        barred = np.zeros((len(machine.directives), width), dtype=bool)
        for row, allow, ban in zip(barred, columns.allow, columns.ban, strict=True):
            row[:] = bool(allow)
            row[allow], row[ban] = False, True
        self._barred = torch.as_tensor(barred, device=device)
        self._forces = torch.tensor([[each.force is not None] for each in machine.directives], device=device)
        self._forced = torch.tensor([[each.force or 0] for each in machine.directives], device=device)
        self._redirects_eos = torch.tensor(
            [each.eos_redirect is not None for each in machine.directives], device=device
        )
        self._rivals, self._end = torch.tensor(columns.rivals, device=device), columns.end

    def prefers_eos(self, logits: Array) -> Array:
        """Whether each row scores an EOS above the end marker."""
        return logits[:, self._rivals].argmax(1) > 0

    def gaps(self, logits: Array, wanted: Array) -> Array:
        """How far the end marker is behind the best token."""
        return logits.amax(1) - logits[:, self._end]

    def apply(self, logits: Array, directives: Array, prefers_eos: Array, constrained: Array | None = None) -> None:
        end_scores = logits[:, self._end]
        if constrained is not None:
            best_permitted = logits.masked_fill(self._barred[directives], -inf).amax(1)
            directives = directives.masked_fill(constrained & ((end_scores == -inf) | (best_permitted == -inf)), 0)
        inherits = prefers_eos & self._redirects_eos[directives]
        end_scores.copy_(logits[:, self._rivals].amax(1).where(inherits, end_scores))
        logits.masked_fill_(self._barred[directives], -inf)
        forced = self._forced[directives]
        logits.scatter_(1, forced, logits.gather(1, forced).masked_fill_(self._forces[directives], 0))
