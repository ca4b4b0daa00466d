"""`add_thinking_budget_logits_processor`, by contract."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from thinkcap.engines.tensorrt_llm import ThinkingBudgetLogitsProcessor, add_thinking_budget_logits_processor

from support.cases import ANSWER, CLOSE, ENDLESS, cut
from support.fakes.tensorrt_llm import Request, SamplingParams, TokenizerWrapper, sent_to_worker
from support.script import Script, run_on
from support.toy import WORDS, encode, prompt_ids, toy_tokenizer


def attached(budget=5, parser="qwen3", tokenizer=None, **settings):
    params = SamplingParams(budget, **settings)
    tokenizer = tokenizer or TokenizerWrapper(toy_tokenizer("pre_opened"))
    add_thinking_budget_logits_processor(params, reasoning_parser=parser, tokenizer=tokenizer)
    return params


def play(params, wants, layout="pre_opened", repeats=0, overlap=False, **script_options):
    tokenizer = toy_tokenizer(layout)
    script = Script(tokenizer, wants, **{"after_close": ANSWER, **script_options})
    request = Request(params.logits_processor, prompt_ids(tokenizer), overlap)
    for _ in range(repeats):
        request.process([], script.scores())
    while script.goes_on(params.max_tokens):
        script.choose(request.process(script.output, script.scores()))
    return script.text


def bans_the_end_marker(req_id, logits, token_ids, stream_ptr, client_id):
    logits[..., encode(toy_tokenizer("pre_opened"), "</think>")] = -np.inf


def test_no_budget_attaches_nothing():
    params = SamplingParams()
    add_thinking_budget_logits_processor(params, reasoning_parser=None, tokenizer=None)
    assert params.logits_processor is None


@pytest.mark.parametrize("existing", [None, bans_the_end_marker, [bans_the_end_marker], []])
def test_it_is_attached_once_and_runs_last(existing):
    params = attached(logits_processor=existing)
    first = params.logits_processor
    add_thinking_budget_logits_processor(params, reasoning_parser="qwen3", tokenizer=toy_tokenizer("pre_opened"))
    assert params.logits_processor is first
    assert isinstance(first if existing is None else first[-1], ThinkingBudgetLogitsProcessor)
    assert play(params, ENDLESS) == cut(5)


@pytest.mark.parametrize("parser", ["qwen3", "deepseek-r1", "DeepSeek-R1", "auto", None])
def test_parser_names(parser):
    assert play(attached(parser=parser), ENDLESS) == cut(5)


def test_gemma_finishes_its_header():
    params = attached(0, "gemma4", toy_tokenizer("named_channel"))
    text = play(params, "<|channel>thought\n" + ENDLESS, "named_channel", after_close="42<turn|>", end="<channel|>")
    assert text == "<|channel>thought\n<channel|>42<turn|>"


def test_the_parser_names_markers_that_the_files_do_not_show():
    assert play(attached(tokenizer=toy_tokenizer("plain")), "<think>" + ENDLESS, "plain") == "<think>" + cut(5)


def test_a_tokenizer_that_can_only_encode_gives_the_plain_cap():
    minimal = SimpleNamespace(encode=toy_tokenizer("pre_opened").encode)
    assert (
        play(attached(tokenizer=minimal), ENDLESS) == run_on(4) + "</think>" + ANSWER
    )  # The template's newline counts.
    with pytest.raises(ValueError, match="name a reasoning_parser"):
        attached(parser=None, tokenizer=minimal)


@pytest.mark.parametrize("field", ["end_id", "stop_token_ids"])
def test_the_requests_stop_ids_cannot_end_a_thought(field):
    (stop,) = encode(toy_tokenizer("pre_opened"), "<|pad|>")
    params = attached(**{field: stop if field == "end_id" else [stop]})
    assert play(params, " so<|pad|>" + ENDLESS) == " so</think>\n\n" + ANSWER


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("chunks", [2, 3, 9])
def test_chunked_prefill_does_not_move_the_cut(chunks, overlap):
    assert play(attached(9), ENDLESS, repeats=chunks - 1, overlap=overlap) == cut(9)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("chunks", [2, 3, 9])
def test_a_close_that_went_to_a_discarded_chunk_is_written_once(chunks, overlap):
    assert play(attached(0), ENDLESS, repeats=chunks - 1, overlap=overlap).lstrip() == "</think>\n\n" + ANSWER


@pytest.mark.parametrize("layout", ["pre_opened", "text_markers"])
def test_sampling_under_lag_keeps_the_ceiling_and_closes_once(layout):
    tokenizer = toy_tokenizer(layout)
    words, closers = encode(tokenizer, [f" {word}" for word in WORDS]), encode(tokenizer, [".", "\n", "<|im_end|>"])
    end = encode(tokenizer, "</think>") if layout == "pre_opened" else []
    for seed in range(60):
        chance, budget = random.Random(seed), 2 + seed % 30
        request = Request(attached(budget, tokenizer=tokenizer).logits_processor, prompt_ids(tokenizer), overlap=True)
        output = []
        while len(output) < budget + 8:
            scores = np.full(len(tokenizer), -np.inf, np.float32)
            if "</think>" in tokenizer.decode(output):
                scores[words] = 0
            else:
                scores[words + closers + end] = [chance.uniform(-2, 0) for _ in words + closers + end]
            output.append(chance.choices(range(len(tokenizer)), np.exp(request.process(output, scores)))[0])
        thought, _ = tokenizer.decode(output).split("</think>")
        assert len(encode(tokenizer, thought.removesuffix("\n"))) <= budget and "<|im_end|>" not in thought, seed


def test_workers_share_one_table_among_requests():
    first, second = (sent_to_worker(attached(budget).logits_processor) for budget in (3, 4))
    assert first._machine.table is second._machine.table
    assert play(SamplingParams(logits_processor=second), run_on(2) + CLOSE + ANSWER) == cut(2)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"budget": -2}, "whole number"),
        ({"budget": True}, "whole number"),
        ({"parser": "qwen-3"}, "pass None to detect"),
        ({"parser": None, "tokenizer": toy_tokenizer("plain")}, "no reasoning markers"),
        ({"max_tokens": 4}, "raise max_tokens"),
        ({"guided_decoding": SimpleNamespace(regex="[0-9]+")}, "structural_tag"),
        ({"bad_token_ids": encode(toy_tokenizer("pre_opened"), "</think>")}, "take it off"),
    ],
)
def test_what_cannot_be_enforced_is_refused(settings, cure):
    with pytest.raises(ValueError, match=cure):
        attached(**settings)


def test_a_tokenizer_is_needed():
    with pytest.raises(ValueError, match="needs a tokenizer"):
        add_thinking_budget_logits_processor(SamplingParams(5), reasoning_parser="qwen3", tokenizer=None)
