"""What Triton's interpreter does not show by running the kernels: that they compile, and what a step costs."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from thinkcap.engines._shared.batch import Rows

from support import batches
from support.batches import Operations, Tested, server

pytest.importorskip("triton")


def test_the_kernels_compile_for_sm_80_and_sm_90_once_for_any_batch(tmp_path):
    (machines := tmp_path / "machines").write_bytes(pickle.dumps([server("text_markers"), server("pre_opened")]))
    script = Path(batches.__file__).with_name("compile_kernels.py")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.run([sys.executable, script, machines], env=env, stdout=subprocess.PIPE, check=True).stdout
    targets = [[(each["name"], each["for"], each["bytes"] > 0) for each in kernels] for kernels in json.loads(printed)]
    assert targets == [[("step_rows", True, True), ("mask_rows", True, True)]] * 2


@pytest.mark.parametrize(("requests", "drafts"), [(1, 0), (256, 7)])
def test_a_step_is_two_launches_and_no_tensor_operation(requests, drafts):
    from thinkcap.engines._shared.batch import triton_kernels

    tested = Tested("triton", server("pre_opened"), requests, drafts)
    logits = torch.zeros(requests * (drafts + 1), 999, device=tested.device)
    rows = Rows(*torch.zeros(3, len(logits), dtype=torch.int64, device=tested.device), drafts)
    with mock.patch.object(type(triton_kernels.step_rows), "run") as launch:
        tested.batch.steer(logits, rows)
        with Operations() as operations:
            tested.batch.steer(logits, rows)
    assert (launch.call_count, operations.made) == (2 * 2, [])


def test_a_step_that_branches_cannot_be_traced():
    branching = mock.patch("thinkcap.core.Stepper.edge", lambda _, state, token, eos: token or state)
    with branching, pytest.raises(TypeError, match="branched"):
        Tested("triton", server("pre_opened"), 1)
