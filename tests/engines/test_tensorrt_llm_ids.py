"""TensorRT-LLM's drop-in processor with marker ids alone, by contract."""

import random
from contextlib import contextmanager
from math import inf

import numpy as np
import pytest
import torch

from thinkcap.engines.tensorrt_llm import ThinkingBudgetLogitsProcessor

from support.fakes.tensorrt_llm import Request, sent_to_worker

WIDTH = 12
S, E, E2, E3, R = 1, 2, 3, 4, 9
SHORT, LONG = [E], [E, E2, E3]


def processor(budget, end=SHORT):
    return ThinkingBudgetLogitsProcessor(budget, [S], end)


def forced(cap, *histories, req_id=0):
    """The one token left to each beam, or None where nothing was touched."""
    logits = torch.ones(len(histories), 1, WIDTH)
    cap(req_id, logits, list(histories), None, None)
    left = [row.isfinite().nonzero().flatten().tolist() for row in logits[:, 0]]
    assert all(len(tokens) == 1 or (row == 1).all() for tokens, row in zip(left, logits[:, 0], strict=True))
    return [tokens[0] if len(tokens) == 1 else None for tokens in left]


def generate(request, wishes, length, repeats=()):
    """The model wants `wishes` and then R for ever. At each position in `repeats`, a call's result is discarded."""
    output = []
    while len(output) < length:
        scores = np.zeros(WIDTH, np.float32)
        scores[R] = 1
        scores[[*wishes, *[R] * length][len(output)]] = 2
        for _ in range(repeats.count(len(output))):
            request.process(output, scores)
        output.append(int(request.process(output, scores).argmax()))
    return output


@pytest.mark.parametrize(
    ("history", "budget", "end", "expected"),
    [
        ([R, R, R], 0, SHORT, None),
        ([S], 0, SHORT, E),
        ([S, R], 2, SHORT, None),
        ([S, R, R], 2, SHORT, E),
        ([S, R, R, R, R], 2, SHORT, E),
        ([S, R, R, E, R], 2, SHORT, None),
        ([S, R, R, E, R, S, R], 2, SHORT, None),
        ([S, *[R] * 999, S, R], 2, SHORT, None),
        ([S, *[R] * 999], 999, SHORT, E),
        ([S, R, R, E], 3, LONG, E2),
        ([S, R, R, E, E2], 2, LONG, E3),
        ([S, R, E, R], 3, LONG, E),
        ([S, R, R, E], 2, [E, E2], E2),
        ([S, R, R, E], 4, [E, E2], None),
        ([S, R, R, *LONG], 2, LONG, None),
    ],
)
def test_the_first_call_reads_the_history(history, budget, end, expected):
    assert forced(processor(budget, end), history) == [expected]


@pytest.mark.parametrize("end", [SHORT, LONG])
@pytest.mark.parametrize("budget", [0, 1, 5, 100])
def test_it_cuts_at_exactly_the_budget(budget, end):
    output = generate(Request(processor(budget, end), [R]), [S], budget + 8)
    assert output == [S, *[R] * budget, *end, *[R] * (7 - len(end))]


def test_an_end_marker_that_the_model_began_is_not_begun_again():
    assert generate(Request(processor(3, [E, E2]), [S, 5, 6, E]), [E2], 3) == [E2, R, R]


def test_markers_may_share_tokens():
    cap = ThinkingBudgetLogitsProcessor(2, [5, 6, 7], [8, 6, 7])
    assert generate(Request(cap, [5]), [6, 7], 8) == [6, 7, R, R, 8, 6, 7, R]


def test_a_reopened_block_shares_the_budget():
    wishes = [R, R, E, R, S, R, R, R, S]
    assert generate(Request(processor(3), [S]), wishes, 11) == [R, R, E, R, S, R, E, R, S, E, R]


@pytest.mark.parametrize("end", [SHORT, LONG])
@pytest.mark.parametrize("budget", [0, 1, 2, 5])
@pytest.mark.parametrize("prompt", [[S], [R]])
def test_one_close_at_most_one_token_late_under_lag(prompt, budget, end):
    opening = [] if prompt == [S] else [S]
    output = generate(Request(processor(budget, end), prompt, overlap=True), opening, 14)[len(opening) :]
    at = output.index(E)
    assert budget <= at <= budget + 1
    assert output[at:] == [*end, *[R] * (len(output) - at - len(end))]


@pytest.mark.parametrize("end", [SHORT, LONG])
@pytest.mark.parametrize("thought", range(6))
def test_a_natural_close_hidden_by_the_lag_is_not_doubled(thought, end):
    wishes = [*[R] * thought, *end]
    assert generate(Request(processor(5, end), [S], overlap=True), wishes, 12) == [*wishes, *[R] * (12 - len(wishes))]


@pytest.mark.parametrize("end", [SHORT, LONG])
def test_one_close_when_sampling_under_a_lag_that_comes_and_goes(end):
    for seed in range(150):
        chance, budget = random.Random(seed), 1 + seed % 5
        request, output = Request(processor(budget, end), [S], overlap=True), []
        while len(output) < 14:
            written = next(n for n in reversed(range(len(end))) if output[len(output) - n :] == end[:n])
            scores = np.full(WIDTH, -inf, np.float32)
            scores[R] = -20 if written else 0
            if end[-1] not in output:
                scores[end[written]] = chance.uniform(-2, 1)
            left = request.process(output, scores, caught_up=len(output) > 1 and chance.random() < 0.2)
            output.append(chance.choices(range(WIDTH), np.exp(left))[0])
        at = output.index(E)
        assert at <= budget + 1 and [token for token in output if token != R] == end, (seed, output)


@pytest.mark.parametrize("end", [SHORT, LONG])
@pytest.mark.parametrize("repeats", [(0,), (0, 0, 0), (2,)])
def test_repeated_calls_do_not_move_the_cut(repeats, end):
    output = generate(Request(processor(5, end), [S]), [], 10, repeats)
    assert output == [*[R] * 5, *end, *[R] * (5 - len(end))]


@pytest.mark.parametrize("end", [SHORT, [E, E2], LONG])
def test_a_history_that_stands_still_gets_the_close_once_as_in_the_engines_own_cap(end):
    cap, spent = processor(2, end), [S, 5, 6]
    assert [forced(cap, spent) for _ in range(len(end) + 2)] == [[token] for token in (*end, None, None)]
    assert [forced(cap, spent + end[:shown]) for shown in range(1, len(end) + 1)] == [[None]] * len(end)
    assert forced(cap, [*spent, *end, 7, S, 8, R]) == [E]


@pytest.mark.parametrize("end", [SHORT, [E, E2], LONG])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("chunks", [2, 3, 4, 9])
def test_a_close_that_went_to_discarded_chunks_is_written_whole_and_once(end, overlap, chunks):
    output = generate(Request(processor(0, end), [S], overlap), [], 10, repeats=(0,) * (chunks - 1))
    at = output.index(E)
    assert at <= 2
    assert output[at:] == [*end, *[R] * (10 - at - len(end))]


def test_a_preempted_request_goes_on_from_its_tokens():
    cap = processor(5)
    assert [forced(cap, [S, *[R] * n]) for n in (0, 1, 2, 3, 2, 3, 4, 5)] == [[None]] * 7 + [[E]]


def test_requests_keep_their_own_state():
    cap = processor(1, LONG)
    assert forced(cap, [S, R], req_id=1) == [E]
    assert forced(cap, [S], req_id=2) == [None]
    assert forced(cap, [S, R], req_id=2) == [E]
    assert forced(cap, [S, R, E], req_id=1) == [E2]


def test_a_reused_request_id_starts_afresh():
    cap = processor(1, LONG)
    assert [forced(cap, history) for history in ([S, R], [S, R, E], [R, R, S], [R, R, S, R])] == [
        [E],
        [E2],
        [None],
        [E],
    ]


def test_memory_is_bounded_and_a_forgotten_request_is_still_cut(monkeypatch):
    monkeypatch.setattr("thinkcap.engines.tensorrt_llm.processor._REMEMBERED_REQUESTS", 8)
    cap = processor(2)
    for req_id in range(50):
        forced(cap, [S, R], req_id=req_id)
    assert len(cap._requests) == 8
    assert forced(cap, [S, R, R], req_id=0) == [E]


def test_state_follows_beams_that_fork_and_swap():
    cap = processor(3)
    assert forced(cap, [S]) == [None]
    assert forced(cap, [S, R], [S, E]) == [None, None]
    assert forced(cap, [S, E, R], [S, R, R]) == [None, None]
    assert forced(cap, [S, R, R, R], [S, E, R, R], [S, R, R, 8]) == [E, None, E]


def test_beams_that_parted_long_ago_are_told_apart():
    cap, thinking, answering = processor(60), [S, R], [S, E]
    for n in range(59):
        beams = [thinking + [R] * n, answering + [R] * n]
        assert forced(cap, *beams[:: (-1) ** n]) == [None, None]
    assert forced(cap, answering + [R] * 59, thinking + [R] * 59) == [None, E]


def test_a_step_reads_a_fixed_number_of_tokens():
    class Counted(list):
        reads = 0

        def __getitem__(self, at):
            found = super().__getitem__(at)
            self.reads += len(found) if isinstance(at, slice) else 1
            return found

        __iter__ = None

    cap, history = processor(10**6), [S, *[R] * 5000]
    forced(cap, history)
    forced(cap, counted := Counted([*history, R]))
    assert 0 < counted.reads < 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 1, WIDTH), (1, 2, WIDTH), (2, WIDTH)])
def test_it_edits_a_padded_view_in_place_with_a_finite_score(shape, dtype):
    padded = torch.full((2, WIDTH + 4), torch.nan, dtype=dtype)
    processor(0)(0, padded[:, :WIDTH].view(shape), [[R], [S]], None, None)
    assert padded[1, :WIDTH].tolist() == [0 if token == E else -inf for token in range(WIDTH)]
    assert padded[0].isnan().all() and padded[1, WIDTH:].isnan().all()


def test_it_works_on_the_given_stream(monkeypatch):
    logits, events = torch.zeros(1, 1, WIDTH), []

    @contextmanager
    def on(stream):
        events.append((stream, bool(logits.isinf().any())))
        yield
        events.append((stream, bool(logits.isinf().any())))

    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda pointer: f"stream {pointer}")
    monkeypatch.setattr(torch.cuda, "stream", on)
    processor(0)(0, logits, [[S]], 1234, None)
    assert events == [("stream 1234", False), ("stream 1234", True)]


def test_it_survives_the_trip_to_a_worker():
    assert generate(Request(sent_to_worker(processor(2)), [S]), [], 4) == [R, R, E, R]


@pytest.mark.parametrize("budget", [None, -1, -2, True, 1.5, "1"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="thinking_token_budget"):
        processor(budget)


@pytest.mark.parametrize("ids", [[], None, "</think>", [-1], [1.5], [10**12]])
def test_bad_marker_ids_are_refused(ids):
    with pytest.raises(ValueError, match="reasoning_start_token_ids"):
        ThinkingBudgetLogitsProcessor(1, reasoning_start_token_ids=ids, reasoning_end_token_ids=[E])
    with pytest.raises(ValueError, match="reasoning_end_token_ids"):
        ThinkingBudgetLogitsProcessor(1, reasoning_start_token_ids=[S], reasoning_end_token_ids=ids)


def test_a_forced_id_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="outside"):
        forced(processor(0, [WIDTH]), [S])


def test_draft_rows_are_refused():
    with pytest.raises(ValueError, match="speculative"):
        processor(0)(0, torch.zeros(1, 3, WIDTH), [[S]], None, None)
