"""The core's own stepper, run over a server's whole batch at once, wherever the logits are.

`base` says how state is kept, and `cell` what one row does to it. `tracing` turns that into source code, which Triton
compiles for a GPU and Numba for a CPU; vLLM and SGLang install both. Plain torch runs it anywhere else.
"""

import os
from importlib.util import find_spec
from pkgutil import resolve_name

import torch

from thinkcap.core import BudgetError, Machine
from thinkcap.engines._shared.batch.base import Batch, Rows
from thinkcap.engines._shared.extras import require

__all__ = ["Batch", "Rows", "make_batch"]

_COMPILERS = {"cuda": "triton", "cpu": "numba"}


def make_batch(machine: Machine, device: torch.device, slots: int, ring: int = 1) -> Batch:
    """The quickest backend that is installed for `device`, unless the operator names one."""
    compiler = _COMPILERS.get(device.type, "torch")
    name = os.environ.get("THINKCAP_BACKEND") or (compiler if find_spec(compiler) else "torch")
    if name not in ("triton", "torch", compiler):
        raise BudgetError(f"THINKCAP_BACKEND must be triton, torch or, on a CPU, numba; got {name!r}")
    require(name, name)
    batch: Batch = resolve_name(f"{__name__}.{name}_backend:{name.title()}Batch")(machine, device, slots, ring)
    return batch
