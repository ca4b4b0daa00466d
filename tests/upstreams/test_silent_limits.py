"""Servers that shorten a prompt or a reply, or give up on a call, and do not say so."""

import json
from dataclasses import replace

import pytest
from aiohttp import web

from thinkcap import BudgetError, Client, ContextError, UpstreamError
from thinkcap.upstreams.servers import completions
from thinkcap.upstreams.servers.listing import Listing

from support.cases import ENDLESS
from support.script import run_on
from support.standin import MODEL, refusal
from support.toy import encode

CONTEXT = 200
REOPENS = "<think>42<|im_end|>"


@pytest.fixture
def koboldcpp(served):
    """`longer` is how many tokens it finds in a closed thought beyond those that were written."""

    def koboldcpp(longer=0):
        def count(text):
            return 1 + len(encode(server.tokenizer, text)) + longer * ("</think>" in text)

        def answer(path, body):
            if path == "/v1/completions" and count(body["prompt"]) + body["max_tokens"] > CONTEXT:
                server.truncated = True
            if path == "/api/extra/tokencount":
                return {"value": count(body["prompt"])}
            return {"value": CONTEXT} if path == "/api/extra/true_max_context_length" else None

        card = {"owned_by": "koboldcpp", "root": "koboldcpp", "status": {"value": "loaded"}}
        routes = ["/api/extra/tokencount", "/api/extra/true_max_context_length"]
        server, client = served("text", card=card, intercept=answer, truncated=False, own_routes=routes)
        return server, client

    return koboldcpp


@pytest.mark.parametrize("longer", [0, 9])
@pytest.mark.parametrize("budget", [4, None])
def test_koboldcpp_is_never_made_to_drop_the_question(koboldcpp, budget, longer):
    server, client = koboldcpp(longer)
    assert (client.chat("Hi", budget=budget).content, server.truncated) == ("42", False)
    with pytest.raises(ContextError):
        client.chat(run_on(CONTEXT))


def test_koboldcpp_with_one_model_is_no_router(koboldcpp):
    server, _ = koboldcpp()
    with Client(server.url, model="default", tokenizer=server.tokenizer.name_or_path) as client:
        assert client.chat("Hi", budget=4).content == "42"


def test_koboldcpps_name_is_not_taken_for_a_models(koboldcpp, monkeypatch):
    monkeypatch.setattr(completions, "read_model", pytest.fail)
    server, _ = koboldcpp()
    with Client(server.url) as client, pytest.raises(BudgetError, match="name its GGUF file"):
        client.chat("Hi", budget=4)
    cards = [{"id": name, "owned_by": "koboldcpp", "root": "koboldcpp"} for name in "ab"]
    assert [entry.id for entry in Listing({"data": cards}).bases] == ["a", "b"]


def events(text):
    return web.Response(text=text, content_type="text/event-stream")


@pytest.fixture
def lm_studio(served):
    """`overflows` is its reply to a prompt that holds "zzz"."""

    def lm_studio(overflows=None):
        def answer(path, body):
            if path == "/api/v1/models":
                instances = [{"id": MODEL, "config": {"context_length": CONTEXT}}]
                return {"models": [{"loaded_instances": []}, {"loaded_instances": instances}]}
            return events(overflows) if overflows is not None and "zzz" in body.get("prompt", "") else None

        return served("text", card={"owned_by": "organization_owner"}, intercept=answer, own_routes=["/api/v1/models"])

    return lm_studio


def test_lm_studios_loaded_context_leaves_room_for_the_answer(lm_studio):
    reply = lm_studio()[1].chat("Hi")
    assert (reply.content, reply.report.closed_by) == ("42", "answer_reserve")
    assert reply.prompt_tokens + reply.completion_tokens <= CONTEXT


@pytest.mark.parametrize(
    "overflows",
    [
        'event: error\ndata: {"error": {"message": "Input does not fit in context length"}}\n\n',
        'data: {"choices": [{"text": "", "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n',
        "data: [DONE]\n\n",
    ],
)
def test_lm_studios_overflow_is_a_context_error_after_one_call(lm_studio, overflows):
    server, client = lm_studio(overflows)
    with pytest.raises(ContextError, match=r"^prompt is too long"):
        client.chat("zzz")
    assert sum("zzz" in body.get("prompt", "") for _, body in server.requests) == 1


def test_lm_studios_200_for_an_unknown_route_is_a_missing_route(lm_studio):
    server, client = lm_studio()
    unknown = json.dumps({"error": "Unexpected endpoint or method. Returning 200 anyway"})
    server.intercept = lambda path, _: events(unknown) if path == "/api/v1/models" else None
    assert client.chat("Hi", budget=4).content == "42"
    server.intercept = lambda path, _: events(unknown) if path == "/v1/completions" else None
    with pytest.raises(UpstreamError, match="Unexpected endpoint") as caught:
        client.chat("Hi", budget=4)
    assert caught.value.status == 404


@pytest.mark.parametrize("max_num_tokens", [1000, 10**6], ids=["whole prefill", "chunked prefill"])
def test_trtllms_max_seq_len_is_found_before_the_first_request(served, monkeypatch, max_num_tokens):
    def lower(path, body):
        if path != "/v1/completions":
            return None
        if len(body["prompt"]) > max_num_tokens:
            return refusal(
                f"The sum of prompt length, query length should not exceed max_num_tokens ({max_num_tokens})"
            )
        if (room := CONTEXT - len(body["prompt"])) <= 0:
            return refusal(f"`default_max_tokens` ({room}) must be greater than 0, = max_seq_len ({CONTEXT}) - prompt")
        body["max_tokens"] = min(body["max_tokens"], room)
        return None

    read_model = completions.read_model
    monkeypatch.setattr(completions, "read_model", lambda name: replace(read_model(name), context_tokens=4096))
    reply = served("tensorrt_llm", intercept=lower)[1].chat("Hi")
    assert (reply.content, reply.report.closed_by) == ("42", "answer_reserve")


@pytest.mark.parametrize("fault", ["broken", "failed"])
def test_a_server_whose_stream_fails_on_a_ban_is_sent_no_more(served, fault):
    async def no_biases(request, body):
        if "logit_bias" not in body:
            return await completions_route(request, body)
        await (response := web.StreamResponse()).prepare(request)
        if fault == "broken":
            request.transport.close()
        else:
            await response.write(b'data: {"error": "embedding_bias is not supported"}\n\n')
        return response

    server, client = served("tensorrt_llm")
    completions_route, server._completions = server._completions, no_biases
    server.say(ENDLESS, REOPENS)
    assert [client.chat("Hi", budget=4).content for _ in range(2)] == ["42", "42"]
    assert sum("logit_bias" in body for _, body in server.requests) == 2


def test_vllms_default_max_tokens_holds_for_a_request_that_names_none(served):
    def default(path, body):
        most = body.get("max_tokens", 40)
        return refusal(f"min_tokens must be at most max_tokens={most}") if body.get("min_tokens", 0) > most else None

    server, client = served(intercept=default)
    server.say(ENDLESS, "42" + ENDLESS)
    replies = client.chat("Hi"), client.chat("Hi", max_tokens=90)
    assert [(reply.completion_tokens, reply.content[:2]) for reply in replies] == [(40, "42"), (90, "42")]
