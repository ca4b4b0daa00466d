"""Compiles a step's launches for GPUs that are not here, and prints the results. Needs TRITON_INTERPRET=0."""

import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from thinkcap.engines._shared.batch import Rows
from thinkcap.engines._shared.batch.triton_backend import TritonBatch


def compiled(machine, capability, dtype, is_tree):
    """The launches go as far as the binary, so the arguments' types are those of a real step."""
    kernels, launch = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *args, **options):
        kernels.append(launch(kernel, *args, **options | {"warmup": True}))

    batch = TritonBatch(machine, torch.device("cpu"), slots=4, ring=1 if is_tree else 4)
    for count in (1, 3, 16):  # Triton likes to compile anew for 1, for multiples of 16, and for unaligned tensors.
        _, wide = torch.zeros(2, count, dtype=torch.int64)
        rows = Rows(wide, wide, wide, 2, wide, wide) if is_tree else Rows(wide, wide.int(), wide, 2)
        with mock.patch.object(triton.JITFunction, "run", compile_only):
            batch.steer(torch.zeros(count, 151936, dtype=dtype), rows)
    return [
        {"name": kernel.name, "bytes": len(kernel.asm["cubin"]), "for": f".target sm_{capability}" in kernel.asm["ptx"]}
        for kernel in dict.fromkeys(kernels)
    ]


if __name__ == "__main__":
    first, second = pickle.loads(Path(sys.argv[1]).read_bytes())
    print(json.dumps([compiled(first, 80, torch.float32, False), compiled(second, 90, torch.bfloat16, True)]))
