"""One contract for everything that applies a directive to logits."""

from math import inf, nan

import pytest
import torch

from thinkcap.core import Machine, Policy
from thinkcap.engines._shared import numpy_rows, torch_rows

from support.batches import BACKENDS, Tested, backends, server
from support.toy import prompt_ids, toy_tokenizer

LAYOUT = "pre_opened"
appliers = pytest.mark.parametrize("applier", ["numpy_rows", "torch_rows", *BACKENDS])


def directives():
    """One of each kind, by number."""
    kinds = {}
    for number, each in enumerate(server(LAYOUT).directives):
        kind = each.force is not None, bool(each.allow), each.eos_redirect is not None, len(each.ban) // 50
        kinds.setdefault(kind, number)
    assert len(kinds) >= 5
    return {number: server(LAYOUT).directives[number] for number in kinds.values()}


def incoming(directive, dtype):
    """Rows as other processors may leave them."""
    machine = server(LAYOUT)
    width, end, eos = machine.vocab_size + 5, machine.end_first_id, max(machine.eos_token_ids)
    permitted = torch.tensor([directive.permits(token) for token in range(width)])
    ids, scores = torch.arange(width), torch.randn(width, generator=torch.Generator().manual_seed(0)).to(dtype)
    return [
        scores.masked_fill(ids == end, 9),
        scores.masked_fill(ids == eos, 9),
        scores.masked_fill(ids == end, -inf),
        scores.masked_fill(permitted, -inf),
        scores.masked_fill(permitted & (ids != end), -inf),
        scores.masked_fill(permitted & (ids != ids[permitted][-1]) & (ids != end), -inf),
        scores.masked_fill(ids != eos, -inf),
        scores.masked_fill(ids != end, -inf),
    ]


def contract(directive, row, constrained):
    """What must come out, in plain Python."""
    scores, end = row.tolist(), server(LAYOUT).end_first_id
    if constrained and scores[end] == -inf:
        return scores
    if directive.eos_redirect is not None:
        scores[end] = max(scores[token] for token in (end, *directive.eos))
    masked = [score if directive.permits(token) else -inf for token, score in enumerate(scores)]
    if max(masked) == -inf and (constrained or (directive.force is None and not directive.allow)):
        return scores
    if max(masked) == -inf or directive.force is not None:
        return [0 if directive.permits(token) else -inf for token in range(len(scores))]
    return masked


def apply(applier, numbers, logits, constrained=False):
    machine, logits = server(LAYOUT), logits.clone()
    if applier == "numpy_rows":
        for row, number in zip(logits.numpy(), numbers, strict=True):
            numpy_rows.steer(row, machine.directives[number])
        return logits
    if applier == "torch_rows":
        torch_rows.steer(logits, [machine.directives[number] for number in numbers])
        return logits
    tested = Tested(applier, machine, len(numbers))
    cursor = Machine(machine.table, Policy()).start(prompt_ids(toy_tokenizer(LAYOUT))).cursor
    for slot, number in enumerate(numbers):
        tested.batch.add_request(slot, cursor._replace(directive=number), 1, constrained)
    return tested.steer(logits, [(slot, 0, 0) for slot in range(len(numbers))])


def check(applier, dtype, constrained):
    cases = [(number, each, row) for number, each in directives().items() for row in incoming(each, dtype)]
    logits = torch.stack([row for _, _, row in cases])

    steered = apply(applier, [number for number, _, _ in cases], logits, constrained)

    assert steered.tolist() == [contract(directive, row, constrained) for _, directive, row in cases]
    assert (steered.isfinite().any(1) >= logits.isfinite().any(1)).all()
    return logits, steered


@appliers
def test_a_directive_is_obeyed_and_a_row_keeps_a_token(applier):
    check(applier, torch.float16, constrained=False)


@backends
def test_a_token_that_a_grammar_masked_never_comes_back(backend):
    logits, steered = check(backend, torch.bfloat16, constrained=True)
    assert not (steered.isfinite() & logits.isneginf()).any()


@appliers
@pytest.mark.filterwarnings("ignore:All-NaN")  # Triton's interpreter, on the row of NaNs.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_forced_token_is_certain_whatever_came_in(applier, dtype):
    number, directive = next(each for each in directives().items() if each[1].force is not None)
    logits = torch.tensor([[-inf], [inf], [nan]], dtype=dtype).repeat(1, server(LAYOUT).vocab_size)
    chances = torch.softmax(apply(applier, [number] * 3, logits).float() / 0.6, -1)
    assert chances[:, directive.force].tolist() == [1, 1, 1]


def test_logits_too_large_for_the_cache_are_forced_alike():
    """Numba then writes whole cache lines. With this width, rows begin at every offset within one."""
    numbers = [number for number, each in directives().items() if each.force is not None or each.allow] * 16
    logits = torch.randn(len(numbers), 100_001, generator=torch.Generator().manual_seed(0))
    assert torch.equal(apply("numba", numbers, logits), apply("torch_rows", numbers, logits))
