"""A real vLLM with real weights, n-gram speculation and a chunked prefill.

The plug-in runs its GPU kernels here, in the interpreter that runs vLLM's own.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.live_gateway import DelegatingToThePlugin
from support.served import STORY, prompt, split, tokenizer
from support.servers import MODEL_NAME, fetch, vllm_server

MAX_BUDGET = 16
BLOCK_TOKENS = 128
SPECULATION = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
MARKERS = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}


@pytest.fixture(scope="module")
def url():
    flags = [
        *("--logits-processors", "thinkcap.engines.vllm:ThinkingBudget"),
        *("--speculative-config", json.dumps(SPECULATION)),
        *("--reasoning-config", json.dumps(MARKERS)),
        *("--max-num-batched-tokens", "32"),
        *("--max-model-len", "256", "--block-size", str(BLOCK_TOKENS), "--num-gpu-blocks-override", "5"),
    ]
    settings = {"THINKCAP_BUDGET": "5", "THINKCAP_MAX_BUDGET": str(MAX_BUDGET), "THINKCAP_BACKEND": "triton"}
    with vllm_server(*flags, env=settings) as url:
        yield url


@pytest.fixture
def complete(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def complete(ids=None, max_tokens=24, temperature=0, extra=None, **fields):
        body = {"return_token_ids": True, "vllm_xargs": fields, **(extra or {})}
        reply = client.completions.create(
            model=MODEL_NAME, prompt=ids or prompt(), max_tokens=max_tokens, temperature=temperature, extra_body=body
        )
        return [choice.token_ids for choice in reply.choices]

    return complete


def counter(url, name):
    metrics = fetch(f"{url}/metrics")[1]
    return float(re.search(rf"^vllm:{name}_total\S* (\S+)", metrics, re.MULTILINE)[1])


def test_concurrent_requests_each_keep_their_own_budget(complete):
    budgets = [9, 0, 3, 7, 2, 8]  # More than there are slots.
    with ThreadPoolExecutor(len(budgets)) as pool:
        replies = [split(ids) for (ids,) in pool.map(lambda budget: complete(thinking_budget=budget), budgets)]

    assert [len(reply.thought) for reply in replies] == budgets
    assert all(reply.answer for reply in replies)
    assert all(reply.thought == replies[0].thought[: len(reply.thought)] for reply in replies)


def test_the_cut_is_exact_among_accepted_drafts(url, complete):
    chant = " red green blue"
    ids = prompt([{"role": "user", "content": "Repeat:" + chant * 12}], prefill=chant * 2)
    before = counter(url, "spec_decode_num_accepted_tokens")
    for budget in (13, 14, 15):
        reply = split(complete(ids, max_tokens=28, thinking_budget=budget, thinking_window=0, answer_tokens=2)[0])
        assert reply.thought == tokenizer().encode(chant * 5)[: budget - 6]
        assert reply.answer
    assert counter(url, "spec_decode_num_accepted_tokens") > before


def test_a_preempted_request_keeps_its_budget(url, complete):
    def play(filler):  # Three requests that each grow into a second block, in a cache of four.
        ids = (tokenizer().encode(filler * BLOCK_TOKENS) + prompt())[-(BLOCK_TOKENS - 10) :]
        return split(complete(ids, max_tokens=26, thinking_budget=12, thinking_window=0, answer_tokens=2)[0])

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(play, [" one", " two", " three"]))
    assert counter(url, "num_preemptions") > 0
    assert [(len(reply.thought), bool(reply.answer)) for reply in replies] == [(12, True)] * 3


def test_the_default_applies_to_a_streamed_chat(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    options = {"max_tokens": 20, "temperature": 0, "extra_body": {"return_token_ids": True}}
    chunks = client.chat.completions.create(model=MODEL_NAME, messages=STORY, stream=True, **options)
    reply = split([token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", None) or ()])
    assert len(reply.thought) == 5
    assert reply.answer


def test_the_maximum_bounds_a_request_with_no_ceiling(complete):
    assert len(split(complete(max_tokens=36, thinking_budget=-1, thinking_window=0)[0]).thought) == MAX_BUDGET


def test_sampled_choices_close_despite_a_bias(complete):
    bias = {str(token): -100 for token in tokenizer().encode("</think>")}
    extra = {"n": 2, "seed": 1, "logit_bias": bias, "min_tokens": 12}
    replies = [split(ids) for ids in complete(max_tokens=18, temperature=1, extra=extra, thinking_budget=2)]
    assert [(len(reply.thought) <= 2, bool(reply.answer)) for reply in replies] == [(True, True)] * 2


def test_a_grammar_is_not_fought(complete):
    (ids,) = complete(extra={"structured_outputs": {"regex": "[0-9]{4}"}}, thinking_budget=0)
    assert re.fullmatch("[0-9]{4}", tokenizer().decode(ids, skip_special_tokens=True))


def test_the_native_cap_is_not_fought(complete):
    (ids,) = complete(extra={"thinking_token_budget": 7}, thinking_budget=12)
    assert 6 <= len(split(ids).thought) <= 7  # vLLM also counts the template's newline.
    assert tokenizer().decode(ids).count("</think>") == 1
    assert split(ids).answer


@pytest.mark.parametrize(
    "fields", [{"thinking_budget": -2}, {"thinking_budget": "many"}, {"thinking_budget ": 3}, {"answer_tokens": 99}]
)
def test_a_bad_field_gets_400(complete, fields):
    with pytest.raises(openai.BadRequestError, match="thinkcap"):
        complete(**fields)


class TestTheGateway(DelegatingToThePlugin):
    pass
