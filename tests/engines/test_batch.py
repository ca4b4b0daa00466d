"""The batched step against the scalar rule. The Triton kernels run in its interpreter."""

import random
from functools import cache
from itertools import accumulate
from math import inf

import pytest
import torch

from thinkcap.core import BudgetError, Machine, Policy
from thinkcap.engines._shared.batch import Rows, make_batch
from thinkcap.engines._shared.torch_rows import steer

from support.batches import MESSAGE, ON_GPU, Operations, Tested, backends, server
from support.plugins import environment
from support.script import run_on
from support.toy import encode, prompt_ids, toy_tokenizer

LAYOUTS = ["tags", "pre_opened", "text_markers", "channels", "named_channel"]
DRAFTS, PADDING = 3, -1


@cache
def phrases(layout):
    """What a random model says: the format's own pieces, ordinary words, and characters of several tokens."""
    tokenizer, markers = toy_tokenizer(layout), server(layout).markers
    texts = [markers.start, markers.end, markers.close, *tokenizer.get_added_vocab(), "\n", ".", "兔", *[" so we"] * 8]
    return [encode(tokenizer, text) for text in texts]


class Sequence:
    """One request, followed by the scalar machine."""

    def __init__(self, layout, rng):
        policy = Policy(
            rng.choice([0, 1, 3, 6, 12, None]),
            message=rng.choice([None, MESSAGE]),
            window=rng.choice([None, 4]),
            tools=rng.choice([None, False, True]),
            confidence_margin=rng.choice([None, 3]),
        )
        self.machine = Machine(server(layout).table, policy)
        self.constrained = rng.random() < 0.3
        self.tokens = prompt_ids(toy_tokenizer(layout))
        self.state = self.machine.start(self.tokens, rng.choice([None, 24]))

    def expect(self, logits, drafts):
        """Steer `logits` row by row, and return each row's state and hint."""
        state, steps = self.state, []
        for row, token in zip(logits, [*drafts, PADDING], strict=True):
            given = row.clone()
            (hint,) = steer(row[None], [self.machine.directive(state)])
            masked = given.isneginf()
            if self.constrained and (masked[self.machine.end_first_id] or row[masked].isfinite().any()):
                row.copy_(given)  # The grammar wins.
            steps.append((state, hint))
            state = self.machine.advance(state, token, hint)
        return steps


def play(backend, layout, seed, steps, slots=None):
    """Requests come and go, change places, and have some of their drafts accepted."""
    rng, width, slots = random.Random(seed), len(toy_tokenizer(layout)) + 7, slots or 1 + seed % 4
    dtype, generator = rng.choice([torch.float32, torch.bfloat16]), torch.Generator().manual_seed(seed)
    tested, sequences = Tested(backend, server(layout), slots, DRAFTS), {}

    def babble(length):
        return [token for phrase in rng.choices(phrases(layout), k=length) for token in phrase][:length]

    for _ in range(steps):
        slot = rng.randrange(slots)
        if slot not in sequences or rng.random() < 0.15:
            sequences[slot] = new = Sequence(layout, rng)
            margin = new.machine.policy.confidence_margin
            tested.batch.add_request(slot, new.state.cursor, len(new.tokens), new.constrained, margin)
        order = rng.sample(sorted(sequences), rng.randint(1, len(sequences)))
        drafts = {slot: rng.choice([babble(rng.randint(0, DRAFTS))] * 5 + [[PADDING] * DRAFTS]) for slot in order}
        rows = [
            (slot, token, len(sequences[slot].tokens) - 1 + depth)
            for slot in order
            for depth, token in enumerate([sequences[slot].tokens[-1], *drafts[slot]])
        ]
        expected = torch.randn(len(rows), width, generator=generator).to(dtype)
        expected[torch.rand(expected.shape, generator=generator) < rng.choice([0, 0, 0.4])] = -inf
        for _ in range(rng.choice([1, 1, 1, 2])):  # A repeated call must change nothing.
            logits = tested.steer(expected, rows)

        for slot, own in zip(order, expected.split([len(drafts[slot]) + 1 for slot in order]), strict=True):
            sequence = sequences[slot]
            states = sequence.expect(own, drafts[slot])
            legal = [token != PADDING and bool(own[depth, token] > -inf) for depth, token in enumerate(drafts[slot])]
            accepted = rng.randint(0, sum(accumulate(legal, min)))
            token = next((token for token in babble(1) if own[accepted, token] > -inf), int(own[accepted].argmax()))
            state, hint = states[accepted]
            sequence.state = sequence.machine.advance(state, token, hint)
            sequence.tokens += [*drafts[slot][:accepted], token]
        assert torch.equal(logits, expected)
        assert logits.amax(1).isfinite().all()


@backends
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_equals_the_scalar_rule(backend, layout):
    seeds, steps = (1, 16) if backend == "triton" and not ON_GPU else (4, 30)  # The interpreter is slow.
    for seed in range(seeds):
        play(backend, layout, seed * len(LAYOUTS) + LAYOUTS.index(layout) + 1, steps)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter runs one program at a time")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_programs_of_a_large_batch_do_not_race(layout):
    play("triton", layout, LAYOUTS.index(layout), steps=400, slots=256)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_draft_can_lead_to_a_ban_of_every_token(layout):
    assert max(len(directive.ban) for directive in server(layout).directives) < server(layout).vocab_size


def thinking(budget=-1, text="", **policy):
    """A machine, the tokens of a request that has thought `text`, and its state after each of them."""
    tokenizer, machine = toy_tokenizer("pre_opened"), Machine(server("pre_opened").table, Policy(budget, **policy))
    thought = encode(tokenizer, text)
    return thought, list(accumulate(thought, machine.advance, initial=machine.start(prompt_ids(tokenizer))))


def zeros(rows, device="cpu"):
    return torch.zeros(rows, server("pre_opened").vocab_size, device=device)


@backends
@pytest.mark.parametrize("cycle", [" so", run_on(7), run_on(120), " so 42", "0"], ids=len)
def test_a_batch_closes_a_loop_where_the_scalar_rule_does(backend, cycle):
    thought, states = thinking(text=run_on(40) + (cycle * 4200)[:9000])
    due = next(length for length, state in enumerate(states) if state.cause == "loop")
    first = due - (12 if backend == "triton" and not ON_GPU else 180)
    tested = Tested(backend, server("pre_opened"), slots=1, drafts=DRAFTS)
    tested.batch.add_request(0, states[first].cursor, first)
    left = []
    for at in range(first, due, 4):
        left += tested.steer(zeros(4), [(0, thought[n], n) for n in range(at, at + 4)]).isfinite().sum(1).tolist()
    assert left.index(1) == due - first - 1


@backends
def test_a_discarded_chunk_of_a_prefill_cannot_make_a_model_confident(backend):
    (*_, point), (*_, state) = thinking(text=" so we.")
    tested, confident, unsure = Tested(backend, server("pre_opened"), slots=1), zeros(1), zeros(1)
    confident[0, point], unsure[0, point] = 0.5, 9
    tested.batch.add_request(0, state.cursor, 50, margin=1)
    for position in (47, 48):
        tested.steer(confident, [(0, point, position)])
    assert tested.steer(unsure, [(0, point, 49)]).isfinite().sum() > 1
    assert tested.steer(confident, [(0, point, 49)]).isfinite().sum() == 1


@backends
def test_idle_slots_and_padding_rows_are_left_alone(backend):
    tested, (_, (spent,)) = Tested(backend, server("pre_opened"), slots=3), thinking(0)
    for slot in (0, 1):
        tested.batch.add_request(slot, spent.cursor, 5)
    tested.batch.remove_request(1)
    logits = tested.steer(zeros(5), [(slot, 0, 4) for slot in (PADDING, 0, 1, 2, PADDING)])
    assert logits.any(1).tolist() == [False, True, False, False, False]
    assert (tested.batch.has_any([2, 0]), tested.batch.has_any([2, 1])) == (True, False)


def test_plain_torch_reads_nothing_back_has_no_loop_over_rows_and_copies_no_logits():
    counts, meta = [], torch.device("meta")  # Its tensors have no values, so any read raises.
    for requests in (2, 64):
        batch = make_batch(server("pre_opened"), meta, requests, ring=3)
        logits = torch.zeros(2 * requests, 9999, device=meta)
        batch.add_request(0, thinking()[1][0].cursor, 1, constrained=True, margin=1)
        rows = Rows(*torch.zeros(3, len(logits), dtype=torch.int64, device=meta), depth=1)
        batch.steer(logits, rows)
        with Operations() as operations:
            batch.steer(logits, rows)
        counts.append(len(operations.made))
        assert max(operations.made) < logits.numel() / 10
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(("name", "device"), [("cuda", "cpu"), ("numba", "meta")])
def test_a_backend_that_cannot_run_is_refused(name, device):
    with environment(backend=name), pytest.raises(BudgetError, match="THINKCAP_BACKEND must be"):
        make_batch(server("pre_opened"), torch.device(device), 1)
