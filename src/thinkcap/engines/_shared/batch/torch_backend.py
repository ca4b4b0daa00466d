"""The backend that needs no compiler. It reads nothing back, but each of its many operations is a launch."""

from functools import cache
from math import inf

import numpy as np
import torch
from torch import Tensor

from thinkcap.core import Machine
from thinkcap.engines._shared.batch.base import Batch, Rows
from thinkcap.engines._shared.batch.cell import CONSTRAINED, DIRECTIVE, PREFERS_EOS, Cell, RowStep
from thinkcap.engines._shared.batch.columns import ALLOW, BAN_AND_REDIRECT, FORCE, Columns


class TorchBatch(Batch):
    def __init__(self, machine: Machine, device: torch.device, slots: int, ring: int) -> None:
        super().__init__(device, slots, ring)
        self._masks = cache(lambda width: _Masks(Columns.of(machine, width), device))
        self._step = RowStep.of(
            machine,
            table=lambda rows: _Table(torch.as_tensor(np.array(rows), device=device)),
            number=int,
            at_most=torch.clamp_max,
            at_least=torch.clamp_min,
            where=torch.where,
        )

    def steer(self, logits: Tensor, rows: Rows) -> None:
        step, masks, (sources, targets) = self._step, self._masks(logits.shape[1]), self._links(rows)
        tokens = rows.tokens.long()  # The loop detector's hash needs 64 bits.
        rival_scores = logits[:, masks.rivals]
        prefers_eos = rival_scores.argmax(1) > 0
        gaps = logits.amax(1).float() - rival_scores[:, 0] if self._has_margins else None

        for _ in range(rows.depth + 1):  # Each pass puts one more of each request's rows right.
            before = self._cells[sources].T
            cell = Cell.of(before.unbind())
            after = torch.stack(step.follow(cell, tokens).numbers()).where(rows.positions >= cell.start_length, before)
            if gaps is not None:
                cell = Cell.of(after.unbind())
                after = torch.stack(step.exit(cell, gaps * step.may_exit(cell, rows.positions)).numbers())
            after[PREFERS_EOS] = prefers_eos
            self._cells[targets] = after.T
        masks.apply(logits, after[DIRECTIVE], rival_scores.amax(1), after[CONSTRAINED] > 0)

    def _links(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The cells that the rows read, and those that they write."""
        if rows.sources is not None:
            return rows.sources, rows.targets
        first = rows.slots * self._ring
        return first + rows.positions % self._ring, first + (rows.positions + 1) % self._ring


class _Table:
    """A table of numbers or of tuples. A tensor of indices gives a tensor, or one for each field."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def __getitem__(self, index: Tensor) -> Tensor:
        return self._rows[index].t()


class _Masks:
    """A directive treats all but a few thousand ids alike. Those few columns are worked on in a copy, and the rest of
    a row is kept or barred as a whole, so there is no temporary the size of the logits.
    """

    def __init__(self, columns: Columns, device: torch.device) -> None:
        bars_the_rest = (np.array(columns.kinds) >= ALLOW) | (columns.barred.mean(1) > 0.5)
        exceptions = np.flatnonzero((columns.barred != bars_the_rest[:, None]).any(0))
        ids = list(dict.fromkeys([*columns.rivals, *exceptions.tolist()]))
        self.rivals, self._ids = torch.tensor(columns.rivals, device=device), torch.tensor(ids, device=device)
        self._kinds = torch.tensor(columns.kinds, device=device)
        self._bars_the_rest = torch.tensor(bars_the_rest, device=device)
        self._barred = torch.tensor(columns.barred[:, ids], device=device)

    def apply(self, logits: Tensor, directives: Tensor, best_rival: Tensor, constrained: Tensor) -> None:
        named = logits[:, self._ids]
        end_scores = named[:, 0]
        directives = directives.masked_fill(constrained & (end_scores == -inf), 0)
        kinds, barred = self._kinds[directives], self._barred[directives]
        end_scores.copy_(best_rival.where(kinds == BAN_AND_REDIRECT, end_scores))

        bars_the_rest = self._bars_the_rest[directives]
        rest_has_score = logits.index_fill_(1, self._ids, -inf).amax(1) != -inf
        has_score = ((named > -inf) & ~barred).any(1) | (rest_has_score & ~bars_the_rest)
        obeys = has_score | ((kinds >= ALLOW) & ~constrained)
        resets = obeys & ((kinds == FORCE) | ~has_score)  # Then the permitted tokens score 0.

        logits.masked_fill_((obeys & bars_the_rest)[:, None], -inf)
        named.masked_fill_(resets[:, None], 0).masked_fill_(barred & obeys[:, None], -inf)
        logits.index_copy_(1, self._ids, named)
