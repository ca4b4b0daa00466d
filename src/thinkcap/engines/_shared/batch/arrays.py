"""The backends that step a whole batch with an array library."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from thinkcap.core import Machine
from thinkcap.engines._shared.batch.base import Array, Batch, Rows
from thinkcap.engines._shared.batch.cell import CONSTRAINED, DIRECTIVE, PREFERS_EOS, Cell, RowStep
from thinkcap.engines._shared.batch.columns import Columns
from thinkcap.engines._shared.batch.masks import NumpyMasks, TorchMasks


class _Lookup:
    """A table of numbers or of tuples. An array of indices gives an array, or one for each field."""

    def __init__(self, table: Array) -> None:
        self._table = table

    def __getitem__(self, index: Array) -> Array:
        found = self._table[index]
        return found.T if found.ndim > 1 else found


class _ArrayBatch(Batch):
    _step: RowStep
    _stack: Any

    def _links(self, rows: Rows) -> tuple[Array, Array]:
        """The cells that the rows read, and those that they write."""
        if rows.sources is not None:
            return rows.sources, rows.targets
        first = rows.slots * self._ring
        return first + rows.positions % self._ring, first + (rows.positions + 1) % self._ring

    def _step_all(self, cells: Array, rows: Rows, prefers_eos: Array, gaps: Any) -> Array:
        """Each row's new cell, as an array for each field. `gaps` gives them for the rows that it is asked for."""
        step, (sources, targets) = self._step, self._links(rows)
        for _ in range(rows.depth + 1):  # Each pass puts one more of each request's rows right.
            before = cells[sources].T
            cell = Cell.of(tuple(before))
            followed = self._stack(step.follow(cell, rows.tokens).numbers())
            after = step.stepper.where(rows.positions >= cell.start_length, followed, before)
            if self._has_margins:
                cell = Cell.of(tuple(after))
                after = self._stack(step.exit(cell, gaps(step.may_exit(cell, rows.positions))).numbers())
            after[PREFERS_EOS] = prefers_eos
            cells[targets] = after.T
        return after


class TorchBatch(_ArrayBatch):
    """For accelerators without Triton. It reads nothing back, but each operation is a launch."""

    _stack = staticmethod(torch.stack)

    def __init__(self, machine: Machine, device: torch.device, slots: int, ring: int) -> None:
        super().__init__(device, slots, ring)
        self._masks = cache(lambda width: TorchMasks(Columns.of(machine, width), device))
        self._step = RowStep.of(
            machine,
            lambda table: _Lookup(torch.as_tensor(np.array(table), device=device)),
            at_most=torch.clamp_max,
            at_least=torch.clamp_min,
            where=torch.where,
        )

    def steer(self, logits: torch.Tensor, rows: Rows) -> None:
        masks = self._masks(logits.shape[1])
        rows = rows._replace(tokens=rows.tokens.long())  # The loop detector's hash needs 64 bits.
        gaps = masks.gaps(logits) if self._has_margins else None
        after = self._step_all(self._cells, rows, masks.prefers_eos(logits), lambda asked: gaps * asked)
        masks.apply(logits, after[DIRECTIVE], after[CONSTRAINED] > 0)


class NumpyBatch(_ArrayBatch):
    few_rows = 24  # Up to this many, stepping plain ints is quicker than the calls on arrays.
    _stack = staticmethod(np.array)

    def __init__(self, machine: Machine, device: torch.device, slots: int, ring: int) -> None:
        super().__init__(device, slots, ring)
        self._view = self._cells.numpy()
        self._masks = cache(lambda width: NumpyMasks(Columns.of(machine, width)))
        self._scalar_step = RowStep.of(machine)
        self._step = RowStep.of(
            machine, lambda table: _Lookup(np.array(table)), at_most=np.minimum, at_least=np.maximum, where=np.where
        )

    def grow(self) -> range:
        slots = super().grow()
        self._view = self._cells.numpy()
        return slots

    def upload(self, values: Sequence[Sequence[int]]) -> Array:
        return np.array(values, dtype=np.int64)

    def steer(self, logits: torch.Tensor, rows: Rows) -> None:
        if logits.dtype is torch.bfloat16:  # NumPy has no such type. Every score that is written fits back exactly.
            widened = logits.float()
            self.steer(widened, rows)
            logits.copy_(widened)
        elif len(scores := logits.numpy()) <= self.few_rows:
            self._steer_each(scores, rows)
        else:
            self._steer_all(scores, rows)

    def _steer_all(self, scores: Array, rows: Rows) -> None:
        def gaps(asked: Array) -> Array:
            return np.array([masks.gap(scores[row]) if is_asked else 0 for row, is_asked in enumerate(asked.tolist())])

        masks = self._masks(scores.shape[1])
        slots, tokens, positions = (np.asarray(each).astype(np.int64) for each in rows[:3])
        prefers_eos, ordinary = masks.probe(scores)
        after = self._step_all(self._view, Rows(slots, tokens, positions, *rows[3:]), prefers_eos, gaps)
        masks.apply(scores, after[DIRECTIVE], prefers_eos, ordinary, after[CONSTRAINED])

    def _steer_each(self, scores: Array, rows: Rows) -> None:
        step, masks, cells, ring = self._scalar_step, self._masks(scores.shape[1]), self._view, self._ring
        slots, tokens, positions = rows.slots.tolist(), rows.tokens.tolist(), rows.positions.tolist()
        for row, position in enumerate(positions):
            if rows.sources is None:
                source, target = slots[row] * ring + position % ring, slots[row] * ring + (position + 1) % ring
            else:
                source, target = rows.sources[row], rows.targets[row]
            cell, own = Cell.of(cells[source].tolist()), scores[row]
            if position >= cell.start_length:
                cell = step.follow(cell, tokens[row])
            if cell.margin and step.may_exit(cell, position):
                cell = step.exit(cell, masks.gap(own))
            cells[target] = cell.numbers()
            cells[target, PREFERS_EOS] = prefers_eos = masks.prefers_eos(own)
            masks.apply_row(own, cell.cursor.directive, prefers_eos, cell.constrained)
