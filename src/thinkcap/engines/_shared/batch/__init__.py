"""The core's own stepper, run over a server's whole batch at once, wherever the logits are.

`base` says how state is kept, and `cell` what one row does to it. Three backends run that: `fused` in two Triton
kernels, and `arrays` in NumPy on a CPU or in plain torch anywhere.
"""

import os
from importlib.util import find_spec

import torch

from thinkcap.core import BudgetError, Machine
from thinkcap.engines._shared.batch.arrays import NumpyBatch, TorchBatch
from thinkcap.engines._shared.batch.base import Batch, Rows
from thinkcap.engines._shared.extras import require

__all__ = ["Batch", "Rows", "make_batch"]


def make_batch(machine: Machine, device: torch.device, slots: int, ring: int = 1) -> Batch:
    """The quickest backend for `device`, unless the operator names another."""
    quickest = {"cpu": "numpy", "cuda": "triton" if find_spec("triton") else "torch"}.get(device.type, "torch")
    backend = os.environ.get("THINKCAP_BACKEND") or quickest
    if backend == "triton":
        require("triton", "triton")
        from thinkcap.engines._shared.batch.fused import FusedBatch

        return FusedBatch(machine, device, slots, ring)
    if backend == "torch":
        return TorchBatch(machine, device, slots, ring)
    if backend == "numpy" and device.type == "cpu":
        return NumpyBatch(machine, device, slots, ring)
    raise BudgetError(f"THINKCAP_BACKEND must be triton, torch or, on a CPU, numpy; got {backend!r}")
