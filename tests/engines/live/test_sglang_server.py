"""A real SGLang with real weights, under its overlap scheduler."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.live_gateway import DelegatingToThePlugin
from support.served import STORY, prompt, split, tokenizer
from support.servers import MODEL_NAME, ServerError, fetch, sglang_server

OPT_IN = {"SGLANG_PLUGINS": "thinkcap"}


class TestWithThePlugin(DelegatingToThePlugin):
    @pytest.fixture(scope="class")
    @staticmethod
    def url():
        flags = ["--enable-custom-logit-processor", "--chunked-prefill-size", "32"]
        with sglang_server(*flags, env=OPT_IN | {"THINKCAP_BUDGET": "4"}) as url:
            yield url

    def test_concurrent_requests_each_keep_their_own_budget(self, url):
        budgets = [9, 0, 3, 7, 2, 8]  # More than may run at once.
        with ThreadPoolExecutor(len(budgets)) as pool:
            outputs = list(pool.map(lambda budget: generate(url, custom_params={"thinking_budget": budget}), budgets))

        assert [len(split(ids).thought) for ids in outputs] == budgets
        assert all(split(ids).answer for ids in outputs)
        assert all(tokenizer().decode(ids).count("</think>") == 1 for ids in outputs)

    def test_the_default_applies_after_earlier_turns_with_markers(self, url):
        history = [
            {"role": "user", "content": "What does <think> mean?"},
            {"role": "assistant", "content": "<think>\nA tag.\n</think>\n\nIt opens a thought."},
        ]
        (reply,) = chat(url, messages=history * 3 + STORY)
        assert len(reply.thought) == 4
        assert reply.answer

    @pytest.mark.parametrize(
        "body",
        [
            {"custom_params": {"thinking_budget": 3}},
            {"thinking_budget": 3},
            {"extra_body": {"thinking_budget": 3}},
            {"extra_body": {"custom_params": {"thinking_budget": 3}}},
            {"custom_params ": {" thinking_budget": 3}},
        ],
    )
    def test_a_misplaced_budget_is_honoured(self, url, body):
        assert [len(reply.thought) for reply in chat(url, **body)] == [3]

    def test_sampled_choices_close_despite_top_k_and_a_bias(self, url):
        bias = {str(token): -100 for token in tokenizer().encode("</think>")}
        replies = chat(url, thinking_budget=2, n=2, temperature=1, top_k=5, logit_bias=bias, min_tokens=12)
        assert [(len(reply.thought) <= 2, bool(reply.answer)) for reply in replies] == [(True, True)] * 2

    def test_a_grammar_is_not_fought(self, url):
        ids = generate(url, regex="[0-9]{4}", custom_params={"thinking_budget": 0})
        assert re.fullmatch("[0-9]{4}", tokenizer().decode(ids, skip_special_tokens=True))

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        "body",
        [
            {"custom_params": {"thinking_budget": True}},
            {"custom_params": {"thinking_budget": -2}},
            {"thinking_token_budget": 3},
            {"thinking_budget": 3, "max_tokens": 4},
            {"custom_logit_processor": json.dumps({"callable": "00"})},
        ],
    )
    def test_a_bad_request_gets_400(self, url, body, stream):
        request = {"model": MODEL_NAME, "messages": STORY, "stream": stream, **body}
        status, text = fetch(f"{url}/v1/chat/completions", request)
        assert (status, "thinkcap" in text) == (400, True), text

    @pytest.mark.parametrize("params", [{"beam_width": 2}, {"thinking_budget": 3}])
    def test_generate_refuses_what_it_would_not_enforce(self, url, params):
        status, text = fetch(f"{url}/generate", {"input_ids": prompt(), "sampling_params": params})
        assert (status, next(iter(params)) in text) == (400, True), text


def test_start_up_fails_without_the_flag():
    with pytest.raises(ServerError, match="add --enable-custom-logit-processor"), sglang_server(env=OPT_IN):
        pass


def generate(url, **params):
    body = {"input_ids": prompt(), "sampling_params": {"max_new_tokens": 24, "temperature": 0, **params}}
    status, text = fetch(f"{url}/generate", body)
    assert status == 200, text
    return json.loads(text)["output_ids"]


def chat(url, messages=STORY, **body):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    body = {"max_tokens": 20, "temperature": 0, "return_token_ids": True, **body}
    reply = client.chat.completions.create(model=MODEL_NAME, messages=messages, extra_body=body)
    return [split(choice.response_token_ids) for choice in reply.choices]
