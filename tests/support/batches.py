"""The batched step's backends, on toy formats."""

import os
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thinkcap.engines._shared.batch import Rows, make_batch
from thinkcap.engines._shared.plugin import Settings

from .plugins import environment
from .toy import toy_tokenizer

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"
MESSAGE = "so then"
BACKENDS = ["numba", "torch", "triton"]
backends = pytest.mark.parametrize("backend", BACKENDS)


@cache
def server(layout):
    return Settings(message=MESSAGE).compile(toy_tokenizer(layout), None)


def device_for(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    return torch.device("cuda" if ON_GPU and backend != "numba" else "cpu")


class Tested:
    """A batch that takes its logits and rows from the host, wherever it runs."""

    __test__ = False

    def __init__(self, backend, machine, slots, drafts=0):
        self.device, self.drafts = device_for(backend), drafts
        with environment(backend=backend):
            self.batch = make_batch(machine, self.device, slots, ring=drafts + 2)
        self.batch.block = 128  # A toy vocabulary then takes several blocks, and the last is not full.

    def steer(self, logits, rows):
        """`rows` are (slot, token, position), and go in as vLLM gives them. Returns the steered logits."""
        slots, tokens, positions = torch.tensor(rows, device=self.device).T.contiguous()
        padded = torch.full((len(logits), logits.shape[1] + 3), 7, dtype=logits.dtype, device=self.device)
        self.batch.steer(padded[:, 1:-2].copy_(logits), Rows(slots, tokens.int(), positions, self.drafts))
        assert (padded[:, [0, -2, -1]] == 7).all()
        return padded[:, 1:-2].cpu()


class Operations(TorchDispatchMode):
    """Records the size of each tensor that an operation makes."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.made.append(0 if function.is_view or result is args[0] else result.numel())
        return result
