"""The backend for GPUs: two launches for any batch and any number of drafts, with nothing allocated or read back."""

from functools import cache
from typing import NamedTuple

import torch
from triton import next_power_of_2

from thinkcap.core import Directive, Machine
from thinkcap.engines._shared.batch import kernels
from thinkcap.engines._shared.batch.base import Batch, Rows
from thinkcap.engines._shared.batch.columns import Columns
from thinkcap.engines._shared.batch.tracing import TracedStep


class _Masks(NamedTuple):
    plans: torch.Tensor  # directive -> its kind, and the span of the ids that it names
    barred: torch.Tensor
    rivals: torch.Tensor  # The end marker, and the EOS ids whose score it may take over.

    @classmethod
    def of(cls, columns: Columns, device: torch.device) -> "_Masks":
        plans = [
            (_kind(directive), min(ids, default=0), max(ids, default=-1) + 1)
            for directive, ids in zip(columns.directives, columns.named, strict=True)
        ]
        rivals = [columns.end, *columns.eos]
        rivals += [columns.end] * (next_power_of_2(len(rivals)) - len(rivals))
        return cls(
            torch.tensor(plans, dtype=torch.int32, device=device),
            torch.tensor(columns.barred(), dtype=torch.int8, device=device),
            torch.tensor(rivals, device=device),
        )


class FusedBatch(Batch):
    block = 4096  # The logits that a program handles at once.

    def __init__(self, machine: Machine, device: torch.device, slots: int, ring: int) -> None:
        super().__init__(device, slots, ring)
        self._step = TracedStep(machine)
        self._tables = torch.as_tensor(self._step.tables, device=device)
        self._masks = cache(lambda width: _Masks.of(Columns.of(machine, width), device))

    def steer(self, logits: torch.Tensor, rows: Rows) -> None:
        (count, width), step = logits.shape, self._step
        plans, barred, rivals = self._masks(width)
        slots, tokens, positions = rows.slots.contiguous(), rows.tokens.contiguous(), rows.positions.contiguous()
        common = logits, *logits.stride(), slots, positions, rows.targets, self._cells, rivals
        sizes = self._ring, rivals.numel(), width, self.block
        kernels.step_rows[count,](
            *common, *sizes, count, tokens, rows.sources, self._tables, step.follow, step.may_exit, step.exit
        )
        kernels.mask_rows[count,](*common, *sizes, plans, barred, num_warps=8)


def _kind(directive: Directive) -> int:
    if directive.force is not None:
        return int(kernels.FORCE)
    if directive.allow:
        return int(kernels.ALLOW)
    return int(kernels.BAN if directive.eos_redirect is None else kernels.BAN_AND_REDIRECT)
