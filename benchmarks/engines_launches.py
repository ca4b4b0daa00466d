"""For `engines.py --launches`: what a decode step asks of a GPU, counted on any device.

A launch is a Triton kernel, or a torch operation that is not a view. Triton's kernels are counted and not run.
"""

import os
from itertools import product
from unittest import mock

import torch
from engines_peers import Scene, VllmArena
from torch.utils._python_dispatch import TorchDispatchMode


class Costs(TorchDispatchMode):
    launches = allocated = reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor | list | tuple):
            self.reads += 1
        elif not function.is_view:
            self.launches += 1
            self.allocated += 0 if result is args[0] else result.nbytes
        return result


def costs_of(step, logits):
    from triton.runtime import KernelInterface

    with mock.patch.object(KernelInterface, "__getitem__") as kernels, Costs() as costs:
        step(logits)
    return f"{costs.launches + kernels.call_count} | {costs.allocated:,} | {costs.reads}"


def count_launches(tokenizer, width, device):
    print("\n| Step by | Batch | Drafts | Launches | Bytes allocated | Values read back |\n|---|--:|--:|--:|--:|--:|")
    for backend, (batch, drafts) in product(("triton", "torch"), ((1, 0), (256, 0), (256, 3), (256, 7))):
        scene = Scene(tokenizer, width, device, batch, 1024, forcing=False, drafts=drafts)
        with mock.patch.dict(os.environ, THINKCAP_BACKEND=backend):
            arena = VllmArena(scene, kernels=True)
        arena.decode(scene.next_tokens())
        logits = torch.zeros(scene.rows, width, device=device)
        if backend == "triton":
            print(f"| vLLM's own cap | {batch} | {drafts} | {costs_of(arena.peer, logits)} |")
        print(f"| thinkcap, {backend} | {batch} | {drafts} | {costs_of(arena.thinkcap, logits)} |", flush=True)
