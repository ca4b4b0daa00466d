"""Servers that take and return only text."""

import asyncio

import pytest

from thinkcap import AsyncClient, BudgetError, Client, ModelError, RequestError
from thinkcap.chat.generation import GenerateRequest
from thinkcap.chat.request import Request, Thinking
from thinkcap.upstreams.base import Job

from support.cases import ENDLESS
from support.gateway import in_thread, listen, site
from support.script import Script, run_on
from support.standin import refusal
from support.tool_loop import TOOLS

CHANNEL = ["<|channel>", "<channel|>"]


def think_in_a_channel(server):
    server.say("<|channel>thought\n" + ENDLESS, "42<turn|>", "<channel|>")


@pytest.mark.parametrize("kind", ["text", "ollama"])
def test_special_markers_are_steered_where_the_text_shows_them(served, kind):
    server, client = served(kind, "named_channel")
    think_in_a_channel(server)
    reply = client.chat("Hi", budget=6)
    assert (reply.reasoning.split(), reply.content) == (run_on(6).split(), "42")


@pytest.mark.parametrize("kind", ["text", "ollama"])
def test_a_budget_is_refused_where_the_text_lacks_the_markers(served, kind):
    server, client = served(kind, "named_channel", hidden=CHANNEL)
    server.chat_refusal = lambda body: "unknown field" if "thinking_token_budget" in body else None
    with pytest.raises(BudgetError, match=r"leaves <channel\|> out of the text"):
        client.chat("Hi", budget=6)
    deltas = {"reasoning": "so"}, {"content": "42"}
    server.chat_chunks = [{"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas]
    reply = client.chat("Hi")
    assert (reply.reasoning, reply.content, reply.report.mode) == ("so", "42", "none")


def test_markers_that_the_first_probe_could_not_see_are_looked_for_again(served):
    server, client = served("ollama", "named_channel", hidden=CHANNEL)
    think_in_a_channel(server)
    server._idle = lambda prompt, body: Script(server.tokenizer, "<|channel>" * ("hard" in prompt) + ENDLESS)
    with pytest.raises(BudgetError, match="cannot be told from its answer"):
        client.chat("A hard one", budget=6)


def test_a_thought_is_opened_for_a_server_that_swallows_its_start(served):
    """mlx_lm.server drops all from a start marker to an end marker, and tool calls too, but not a lone end marker."""
    server, client = served("text", "tags", hidden=["<think>", "<tool_call>"])
    reply = client.chat("Hi", budget=6)
    assert (reply.reasoning.split(), reply.content) == (run_on(6).split(), "42")
    assert server.calls[0][1]["prompt"].endswith("assistant\n<think>")
    server.chat_refusal = lambda body: "unknown field" if "thinking_token_budget" in body else None
    with pytest.raises(BudgetError, match="leaves <tool_call> out of the text"):
        client.chat("Hi", budget=6, tools=TOOLS)


def test_what_the_server_would_ignore_is_refused(served):
    server, client = served("text")
    server._idle = lambda prompt, body: Script(server.tokenizer, ENDLESS)
    with pytest.raises(RequestError, match="response_format is ignored"):
        client.chat("Hi", schema={"type": "object"})
    with pytest.raises(RequestError, match="log-probabilities"):
        client.chat("Hi", confidence_margin=2)


def test_a_server_that_refuses_unknown_fields_is_sent_none(served):
    known = {"model", "prompt", "max_tokens", "stream", "temperature", "logit_bias"}
    _, client = served("text", intercept=lambda _, body: refusal("unknown field", 422) if body.keys() - known else None)
    assert client.chat("Hi", budget=6).content == "42"


@pytest.mark.parametrize("kind", ["text", "vllm"])
def test_a_chat_only_server_is_told_apart_from_a_wrong_url(served, kind):
    server, client = served(kind, intercept=lambda path, _: refusal("no", 404) if path == "/v1/completions" else None)
    with pytest.raises(BudgetError, match="not served on /v1/completions"):
        client.chat("Hi", budget=6)
    with Client(f"{server.url}/elsewhere") as lost, pytest.raises(ModelError, match="check the URL"):
        lost.chat("Hi")


def test_a_server_is_not_taken_for_ollama_by_its_version_route(served):
    server, _ = served("text")
    routes = server._routes()
    server._routes = lambda: routes | {"/api/version": server._version}
    listener, url = listen()
    with (
        in_thread(site(server.application(), listener)),
        Client(url, tokenizer=server.tokenizer.name_or_path) as client,
    ):
        assert client.chat("Hi", budget=6).content == "42"


def test_the_models_name_is_taken_for_its_tokenizer(served):
    server, _ = served("text")
    server.card = {"id": server.tokenizer.name_or_path}
    with Client(server.url) as client:
        assert client.chat("Hi", budget=6).content == "42"
    server.card = {"id": "./not-a-model"}
    with Client(server.url) as client, pytest.raises(BudgetError, match="name its tokenizer"):
        client.chat("Hi", budget=6)


@pytest.mark.parametrize(("max_tokens", "is_read_out"), [(6, True), (200, False)])
def test_ollama_is_not_left_at_the_last_tokens_of_a_call(served, monkeypatch, max_tokens, is_read_out):
    monkeypatch.setattr("thinkcap.upstreams.http._READ_SIZE", 16)  # So that no two tokens arrive together.
    server, _ = served("ollama")
    received = []

    async def stop_at_once(chunk):
        received.append(chunk)
        return False

    async def generate():
        async with AsyncClient(server.url) as client:
            upstream = await client.connect()
            model, request = await upstream.model(None), Request(None, Thinking({}), prompts=["Hi"])
            call = GenerateRequest(await upstream.encode(model, "<think>\n"), [], max_tokens)
            return await upstream.generate(Job(model, request, 0, "id"), call, stop_at_once)

    assert (asyncio.run(generate()), len(received)) == (is_read_out, 1)
