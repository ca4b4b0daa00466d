"""A Client before thinkcap's own gateway, and the cases in which a server's chat route must serve a request."""

import pytest

from thinkcap import Client, RequestError

from support.cases import ENDLESS
from support.gateway import gateway_before
from support.script import run_on

ANSWER = {"choices": [{"delta": {"reasoning": "so", "content": "42"}, "finish_reason": "stop"}]}


@pytest.mark.parametrize("kind", ["vllm", "sglang", "text", "ollama", "llamacpp"])
def test_a_client_before_a_gateway_reports_what_happened(kind):
    with gateway_before(kind) as running, Client(running.url) as client:
        running.upstream.say(ENDLESS)
        reply = client.chat("Hi", budget=100, window=0)
    assert (reply.reasoning.split(), reply.content) == (run_on(100).split(), "42")
    assert (reply.report.reasoning_tokens, reply.report.closed_by) == (100, "budget")


def test_a_client_before_a_gateway_is_told_of_the_gateways_own_cut():
    with gateway_before("vllm") as running, Client(running.url) as client:
        running.upstream.say(ENDLESS)
        through, direct = client.chat("Hi", max_tokens=80).report, running.chat(max_tokens=80).thinkcap
    assert vars(through) == direct
    assert through.closed_by == "answer_reserve"


@pytest.mark.parametrize("works", [True, False])
def test_a_cap_is_judged_rightly_though_the_model_would_not_think_about_the_probe(served, works):
    def probed(body):
        if "logit_bias" not in body:
            return {"content": run_on(16)}
        return {"reasoning": run_on(2 if works and "thinking_token_budget" in body else 16)}

    server, client = served(mode="delegate", _probed=probed, chat_chunks=[ANSWER])
    try:
        client.chat("Hi", budget=20)
    except RequestError:
        assert not works
    assert any("thinking_token_budget" in body for _, body, _ in server.calls) == works


def test_cache_salt_goes_to_trtllms_chat_route(served):
    server, client = served("tensorrt_llm", chat_chunks=[ANSWER])
    assert client.chat("Hi", budget=20, extra_body={"cache_salt": "mine"}).content == "42"
    [(path, body, _)] = server.calls
    assert (path, body["cache_salt"], body["thinking_token_budget"]) == ("/v1/chat/completions", "mine", 20)
