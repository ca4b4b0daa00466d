"""The plug-in's contract with vLLM's V2 model runner."""

from functools import partial

import pytest

from thinkcap import BudgetError

from support.cases import ANSWER, CLOSE, ENDLESS, cut
from support.fakes.vllm import CONTEXT_TOKENS, Runner, plugin, sampling_params
from support.plugins import environment, rambler
from support.script import Script, run_on
from support.toy import encode, prompt_ids, toy_tokenizer


@pytest.fixture
def tokenizer():
    return toy_tokenizer("pre_opened")


@pytest.fixture(params=["numba", "torch"])
def start(request, tokenizer):
    def start(drafts=0, prefill_chunk=CONTEXT_TOKENS, slots=4, **settings):
        with environment(backend=request.param, **settings):
            return Runner(tokenizer, drafts, prefill_chunk, slots)

    return start


@pytest.fixture
def play(tokenizer):
    def play(runner, *requests, wants=ENDLESS):
        """What the model writes for each request."""
        scripts = [Script(tokenizer, wants, ANSWER) for _ in requests]
        for script, params in zip(scripts, requests, strict=True):
            runner.admit(prompt_ids(tokenizer), script, params)
        runner.run()
        return [script.text for script in scripts]

    return play


def test_a_grammar_that_waits_for_the_close_gets_the_whole_answer(start, play, tokenizer):
    end, digits, eos = (encode(tokenizer, text) for text in ("</think>", "42", "<|im_end|>"))

    def grammar(output):
        return None if end[0] not in output else digits if output[-1:] == end else eos

    params = sampling_params(grammar=grammar, thinking_budget=6)
    assert play(start(drafts=2, message="so"), params) == [f"{run_on(6)}\n</think>{ANSWER}"]


def test_a_grammar_in_force_from_the_start_is_obeyed(start, play, tokenizer):
    legal, eos = encode(tokenizer, ["42", "\n"]), encode(tokenizer, "<|im_end|>")
    params = sampling_params(grammar=lambda output: legal if len(output) < 3 else eos, thinking_budget=1)
    assert play(start(), params, wants=["42", "42", ANSWER]) == ["424242<|im_end|>"]


def test_a_grammar_that_describes_the_thought_keeps_its_own_close(start, play, tokenizer):
    legal = encode(tokenizer, [" so", "</think>", ANSWER])
    params = sampling_params(grammar=lambda _: legal, thinking_budget=1)
    assert play(start(), params, wants=f" so so</think>{ANSWER}") == [f" so so</think>{ANSWER}"]


def test_a_budget_alone_asks_for_logits_processing(start):
    processor = start().processor
    assert processor.add_request(0, sampling_params(thinking_budget=0))
    assert not processor.add_request(0, sampling_params())


@pytest.mark.parametrize("drafts", [1, 2, 3, 7])
def test_neighbours_keep_their_own_budgets_under_speculation(start, play, drafts):
    budgets = [sampling_params(thinking_budget=budget) for budget in (3, 3, 8)]
    assert play(start(drafts), *budgets, sampling_params(20)) == [cut(3), cut(3), cut(8), run_on(20)]


def test_an_eos_among_the_drafts_still_closes_the_thought(start, play):
    assert play(start(drafts=3), sampling_params(thinking_budget=50), wants=f" so we<|im_end|>{ENDLESS}") == [
        " so we</think>\n\n" + ANSWER
    ]


@pytest.mark.parametrize(("fields", "gets"), [({}, run_on(30)), ({"thinking_budget": 2}, cut(2))])
def test_a_slot_abandoned_in_mid_message_is_clean(start, play, tokenizer, fields, gets):
    runner, abandoned = start(slots=2, message="so then we"), rambler(tokenizer)
    slot = runner.admit(prompt_ids(tokenizer), abandoned, sampling_params(thinking_budget=8))
    while not abandoned.text.endswith("\nso"):
        runner.step([slot])
    runner.evict(slot)
    assert play(runner, sampling_params(30, **fields), sampling_params(thinking_budget=1)) == [gets, cut(1)]


def test_preemption_at_every_token_changes_nothing(start, tokenizer):
    runner, script = start(prefill_chunk=7, message="so then"), rambler(tokenizer)
    while script.goes_on(200):
        slot, length = (
            runner.admit(prompt_ids(tokenizer), script, sampling_params(thinking_budget=8)),
            len(script.output),
        )
        while len(script.output) == length:
            runner.step([slot])
        if runner.requests:
            runner.evict(slot)
    assert script.text == f"{run_on(5)}\nso then{CLOSE}{ANSWER}"


def test_the_context_window_bounds_max_tokens(start, tokenizer):
    runner, script, prompt = start(), rambler(tokenizer), prompt_ids(tokenizer)
    padded = encode(tokenizer, " so") * (CONTEXT_TOKENS - 40 - len(prompt)) + prompt
    runner.admit(padded, script, sampling_params(400, thinking_budget=-1))
    runner.run()
    assert script.text == cut(25)


def test_the_default_passes_over_a_request_too_short_to_think_in(start, play):
    assert play(start(budget=2), sampling_params(), sampling_params(1)) == [cut(2), run_on(1)]


@pytest.mark.parametrize(("native", "asked", "gets"), [(4, 6, 4), (6, 4, 4), (4, -1, 4), (6, None, 6), (90, None, 8)])
def test_the_native_cap_counts_as_a_budget(start, play, native, asked, gets):
    params = sampling_params(native=native, thinking_budget=asked)
    assert play(start(budget=2, max_budget=8), params) == [cut(gets)]


def test_the_prefill_half_of_a_disaggregated_request_is_left_alone(start, play):
    params = sampling_params(1, thinking_budget=9, kv_transfer_params={"do_remote_decode": True})
    assert play(start(), params) == [run_on(1)]


def test_the_native_cap_alone_does_not_engage_the_plugin(start):
    assert not start().processor.add_request(0, sampling_params(native=3))


@pytest.mark.parametrize(
    ("params", "says"),
    [
        (partial(sampling_params, thinking_budget="many"), "thinking_budget must be"),
        (partial(sampling_params, 20, thinking_budget=5, answer_tokens=20), "raise max_tokens"),
        (partial(sampling_params, thinking_budget=5, allowed_token_ids=[1]), "allowed_token_ids"),
    ],
)
def test_a_refusal_is_a_value_error_that_names_thinkcap(params, says):
    with environment(), pytest.raises(ValueError, match=f"^thinkcap: .*{says}"):
        plugin().ThinkingBudget.validate_params(params())


def test_sampling_that_moves_between_ranks_stops_start_up(tokenizer):
    with environment(), pytest.raises(BudgetError, match="--enable-batch-sharded-sampling"):
        Runner(tokenizer, enable_batch_sharded_sampling=True)


def test_the_tables_survive_a_sleep_that_wipes_the_memory_pool_of_start_up(play, tokenizer, monkeypatch):
    batches, make_batch = [], plugin().make_batch
    monkeypatch.setattr(
        plugin(), "make_batch", lambda *given, **named: batches.append(make_batch(*given, **named)) or batches[-1]
    )
    runner = Runner(tokenizer)
    for batch in batches:
        batch._cells[:], batch._tables[:] = 0, 0
    assert play(runner, sampling_params(thinking_budget=6)) == [f"{run_on(6)}{CLOSE}{ANSWER}"]
