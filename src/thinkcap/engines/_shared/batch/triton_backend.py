"""The backend for GPUs: two launches for any batch and any number of drafts, with nothing allocated or read back."""

from functools import cache
from typing import NamedTuple

import torch
import triton

from thinkcap.core import Machine
from thinkcap.engines._shared.batch.base import Batch, Rows
from thinkcap.engines._shared.batch.columns import Columns
from thinkcap.engines._shared.batch.tracing import Dialect, TracedStep
from thinkcap.engines._shared.batch.triton_kernels import mask_rows, step_rows

_TRITON = Dialect(
    load="tl.load({0} + {1})",
    store="tl.store({0} + {1}, {2})",
    widen="({0}).to(tl.int64)",
    at_most="tl.minimum({0}, {1})",
    at_least="tl.maximum({0}, {1})",
    where="tl.where({0} != 0, {1}, {2})",
    barrier="tl.debug_barrier()",
    imports="import triton.language as tl",
    jit=triton.jit,
)


class _Masks(NamedTuple):
    plans: torch.Tensor  # directive -> its kind, and the span of the ids that it names
    barred: torch.Tensor
    rivals: torch.Tensor  # The end marker, and the EOS ids whose score it may take over.

    @classmethod
    def of(cls, columns: Columns, device: torch.device) -> "_Masks":
        plans = [
            (kind, min(ids, default=0), max(ids, default=-1) + 1)
            for kind, ids in zip(columns.kinds, columns.named, strict=True)
        ]
        rivals = (columns.rivals * 2)[: triton.next_power_of_2(len(columns.rivals))]  # Repeats change no maximum.
        return cls(
            torch.tensor(plans, dtype=torch.int32, device=device),
            torch.tensor(columns.barred, dtype=torch.int8, device=device),
            torch.tensor(rivals, device=device),
        )


class TritonBatch(Batch):
    block = 4096  # The logits that a program handles at once.

    def __init__(self, machine: Machine, device: torch.device, slots: int, ring: int) -> None:
        super().__init__(device, slots, ring)
        self._step = TracedStep(machine, _TRITON)
        self._tables = torch.as_tensor(self._step.tables, device=device)
        self._masks = cache(lambda width: _Masks.of(Columns.of(machine, width), device))

    def steer(self, logits: torch.Tensor, rows: Rows) -> None:
        (count, width), step = logits.shape, self._step
        plans, barred, rivals = self._masks(width)
        slots, tokens, positions = rows.slots.contiguous(), rows.tokens.contiguous(), rows.positions.contiguous()
        common = logits, *logits.stride(), slots, positions, rows.targets, self._cells, rivals
        sizes = self._ring, rivals.numel(), width, self.block
        step_rows[count,](
            *common, *sizes, count, tokens, rows.sources, self._tables, step.follow, step.may_exit, step.exit
        )
        mask_rows[count,](*common, *sizes, plans, barred, num_warps=8)
