"""The batched step against the scalar rule."""

import random
from functools import cache
from itertools import accumulate
from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from thinkcap.core import Machine, Policy
from thinkcap.engines._shared.batch import HOST, Batch, Rows, on_device
from thinkcap.engines._shared.plugin import Settings
from thinkcap.engines._shared.torch_rows import steer

from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer

LAYOUTS = ["tags", "pre_opened", "text_markers", "channels", "named_channel"]
BACKENDS = {
    "ints": HOST._replace(few_rows=99),
    "numpy": HOST._replace(few_rows=0),
    "torch": on_device(torch.device("cpu")),
}
MESSAGE, DRAFTS, PADDING = "so then", 3, -1
backends = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)


@cache
def server(layout):
    return Settings(message=MESSAGE).compile(toy_tokenizer(layout), None)


@cache
def phrases(layout):
    """What a random model says: the format's own pieces, ordinary words, and characters of several tokens."""
    tokenizer, markers = toy_tokenizer(layout), server(layout).table.markers
    texts = [markers.start, markers.end, markers.close, *tokenizer.get_added_vocab(), "\n", ".", "兔", *[" so we"] * 8]
    return [encode(tokenizer, text) for text in texts]


class Sequence:
    """One request, followed by the scalar machine."""

    def __init__(self, layout, rng):
        policy = Policy(
            rng.choice([0, 1, 3, 6, 12, None]),
            message=rng.choice([None, MESSAGE]),
            window=rng.choice([None, 4]),
            tools=rng.random() < 0.5,
            confidence_margin=rng.choice([None, 3]),
        )
        self.machine = Machine(server(layout).table, policy)
        self.tokens = prompt_ids(toy_tokenizer(layout))
        self.state = self.machine.start(self.tokens, rng.choice([None, 24]))

    def expect(self, logits, drafts):
        """Steer `logits` row by row, and return each row's state and hint."""
        state, steps = self.state, []
        for row, token in zip(logits, [*drafts, PADDING], strict=True):
            (hint,) = steer(row[None], [self.machine.directive(state)])
            steps.append((state, hint))
            state = self.machine.advance(state, token, hint)
        return steps


@backends
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(seed=st.integers(), slots=st.integers(1, 6))
def test_a_batch_equals_the_scalar_rule(backend, layout, seed, slots):
    rng, width = random.Random(seed), len(toy_tokenizer(layout)) + 7
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    batch, sequences = Batch(server(layout), slots, DRAFTS, backend), {}

    def babble(length):
        return [token for phrase in rng.choices(phrases(layout), k=length) for token in phrase][:length]

    for _ in range(30):
        slot = rng.randrange(slots)
        if slot not in sequences or rng.random() < 0.1:
            sequences[slot] = sequence = Sequence(layout, rng)
            batch.add_request(
                slot, sequence.state.cursor, len(sequence.tokens), margin=sequence.machine.policy.confidence_margin
            )
        order = rng.sample(sorted(sequences), rng.randint(1, len(sequences)))
        drafts = {slot: rng.choice([babble(rng.randint(0, DRAFTS))] * 5 + [[PADDING] * DRAFTS]) for slot in order}
        rows = [
            (slot, token, len(sequences[slot].tokens) - 1 + depth)
            for slot in order
            for depth, token in enumerate([sequences[slot].tokens[-1], *drafts[slot]])
        ]
        expected = torch.randn(len(rows), width, generator=generator)
        for _ in range(rng.randint(1, 2)):  # A repeated call must change nothing.
            logits = expected.clone()
            batch.steer(logits, Rows(*torch.tensor(rows).T), np.array(order))

        for slot, own in zip(order, expected.split([len(drafts[slot]) + 1 for slot in order]), strict=True):
            sequence = sequences[slot]
            steps = sequence.expect(own, drafts[slot])
            legal = [token != PADDING and bool(own[depth, token] > -inf) for depth, token in enumerate(drafts[slot])]
            accepted = rng.randint(0, sum(accumulate(legal, min)))
            token = next((token for token in babble(1) if own[accepted, token] > -inf), int(own[accepted].argmax()))
            state, hint = steps[accepted]
            sequence.state = sequence.machine.advance(state, token, hint)
            sequence.tokens += [*drafts[slot][:accepted], token]
        assert torch.equal(logits, expected)
        assert logits.amax(1).isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_draft_can_lead_to_a_row_without_words(layout):
    (word,) = encode(toy_tokenizer(layout), " so")
    assert all(word not in directive.ban for directive in server(layout).directives)


def batch_of(backend, budgets, drafts=0, device="cpu", constrained=False, margin=None):
    """A batch of fresh requests in thought, and the rows of its first step. A budget of None is an idle slot."""
    prompt, machine = prompt_ids(toy_tokenizer("pre_opened")), server("pre_opened")
    batch = Batch(machine, len(budgets), drafts, backend)
    for slot, budget in enumerate(budgets):
        if budget is not None:
            batch.add_request(
                slot, Machine(machine.table, Policy(budget)).start(prompt).cursor, len(prompt), constrained, margin
            )
    rows = [(slot, prompt[-1], len(prompt) - 1 + depth) for slot in range(len(budgets)) for depth in range(drafts + 1)]
    logits = torch.zeros(len(rows), machine.table.alphabet.size, device=device)
    return batch, logits, Rows(*torch.tensor(rows, device=device).T), np.arange(len(budgets))


@backends
@pytest.mark.parametrize("period", [1, 2, 7, 120])
def test_a_batch_closes_a_loop_where_the_scalar_rule_does(backend, period):
    tokenizer, machine = toy_tokenizer("pre_opened"), Machine(server("pre_opened").table, Policy(-1))
    prompt = prompt_ids(tokenizer)
    batch, logits, _, slots = batch_of(backend, [-1])
    state, thought = machine.start(prompt), encode(tokenizer, run_on(40) + run_on(period) * 900)
    for position, token in enumerate(thought, len(prompt)):
        state, scores = machine.advance(state, token), logits.clone()
        batch.steer(scores, Rows(*torch.tensor([[0], [token], [position]], dtype=torch.int32)), slots)
        assert (int(scores.isfinite().sum()) == 1) == (state.cause == "loop")
        if state.cause == "loop":
            return
    pytest.fail("the loop was never closed")


class Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("constrained", "margin"), [(False, None), (True, 1)])
def test_a_step_reads_nothing_back_and_has_no_loop_over_rows(constrained, margin):
    counts = []
    for requests in (2, 64):
        meta = torch.device("meta")  # Its tensors have no values, so any read raises.
        batch, *step = batch_of(on_device(meta), [0, 9] * requests, DRAFTS, meta, constrained, margin)
        batch.steer(*step)
        with Calls() as calls:
            batch.steer(*step)
        counts.append(calls.count)
    assert counts[0] == counts[1] > 0


@backends
def test_a_batch_with_no_budget_touches_no_tensor(backend):
    batch, logits, rows, slots = batch_of(backend, [None, 3])
    batch.remove_request(1)
    with Calls() as calls:
        batch.steer(logits, rows, slots)
    assert calls.count == 0


@backends
def test_idle_slots_and_padding_rows_are_left_alone(backend):
    batch, logits, rows, slots = batch_of(backend, [0, 0, None, None])
    batch.remove_request(1)
    rows.slots[-1] = -1
    batch.steer(logits, rows, slots)
    assert logits.any(1).tolist() == [True, False, False, False]


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("incoming", [-inf, inf, torch.nan])
def test_a_forced_token_is_certain_whatever_came_in(backend, dtype, incoming):
    batch, logits, rows, slots = batch_of(backend, [0])
    logits = torch.full_like(logits, incoming, dtype=dtype)
    batch.steer(logits, rows, slots)
    (end,) = encode(toy_tokenizer("pre_opened"), "</think>")
    assert torch.softmax(logits.float() / 0.6, -1)[0, end] == 1
