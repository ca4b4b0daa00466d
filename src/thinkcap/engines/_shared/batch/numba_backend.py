"""The backend for CPUs: one compiled loop over the rows, which touches only the logits that a directive names."""

from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
import torch
from numba import njit

from thinkcap.core import Machine
from thinkcap.engines._shared.batch.base import Array, Batch, Rows
from thinkcap.engines._shared.batch.columns import Columns
from thinkcap.engines._shared.batch.numba_kernels import kernel_for
from thinkcap.engines._shared.batch.tracing import Dialect, TracedStep

_PYTHON = Dialect(
    load="{0}[{1}]",
    store="{0}[{1}] = {2}",
    widen="np.int64({0})",
    at_most="min({0}, {1})",
    at_least="max({0}, {1})",
    where="{1} if {0} else {2}",
    barrier="",
    imports="import numpy as np",
    jit=njit,
)


class NumbaBatch(Batch):
    def __init__(self, machine: Machine, device: torch.device, slots: int, ring: int) -> None:
        super().__init__(device, slots, ring)
        step = TracedStep(machine, _PYTHON)
        self._tables, self._kernel = step.tables, kernel_for(step.follow, step.may_exit, step.exit)
        self._masks = cache(lambda width: _mask_tables(Columns.of(machine, width)))

    def upload(self, values: Sequence[Sequence[int]]) -> Array:
        return np.array(values, dtype=np.int64)

    def steer(self, logits: torch.Tensor, rows: Rows) -> None:
        # Numba has no 16-bit floats. Every score that is written fits back into them exactly.
        widened = logits if logits.dtype is torch.float32 and logits.is_contiguous() else logits.float().contiguous()
        slots, tokens, positions, _, sources, targets = rows
        if isinstance(slots, torch.Tensor):
            slots, tokens, positions = slots.numpy(), tokens.numpy(), positions.numpy()
        scores = widened.numpy()
        state = self._cells.numpy(), self._ring, self._tables
        self._kernel(scores, slots, tokens, positions, sources, targets, *state, self._masks(scores.shape[1]))
        if widened is not logits:
            logits.copy_(widened)


def _mask_tables(columns: Columns) -> tuple[Array, ...]:
    """The ids that directive `d` names are `named[starts[d] : starts[d + 1]]`."""
    starts, named = np.cumsum([0, *map(len, columns.named)]), np.fromiter(chain(*columns.named), np.int64)
    return np.array(columns.kinds), starts, named, columns.barred, np.array(columns.rivals)
