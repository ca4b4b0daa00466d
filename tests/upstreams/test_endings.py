"""How servers say that a call has ended or failed."""

import asyncio
import json

import openai
import pytest
from aiohttp import web

from thinkcap import Client, UpstreamError

from support.cases import ENDLESS
from support.gateway import gateway_before, stand_in
from support.standin import refusal

PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def rename(server, old, new):
    stream = server._stream

    def renamed(event):
        return json.loads(json.dumps(event).replace(f'"finish_reason": "{old}"', f'"finish_reason": "{new}"'))

    server._stream = lambda request, body, events: stream(request, body, map(renamed, events))


@pytest.mark.parametrize("mode", ["steer", "delegate"])
@pytest.mark.parametrize(
    ("given", "reason"), [("eos", "stop"), ("eos_token", "stop"), ("end_turn", "stop"), ("repetition", "length")]
)
def test_a_whole_answer_is_kept_whatever_its_end_is_called(served, mode, given, reason):
    server, client = served("tensorrt_llm", mode=mode)
    server.chat_chunks = [{"choices": [{"delta": {"reasoning": "so", "content": "42"}, "finish_reason": "stop"}]}]
    rename(server, "stop", given)
    reply = client.chat("Hi", budget=4)
    assert (reply.content, reply.finish_reason) == ("42", reason)


def test_a_finish_reason_of_the_word_null_ends_nothing(served):
    server, client = served("text")
    stream = server._stream

    def spelled(event):
        return event | {"choices": [{"finish_reason": "null"} | choice for choice in event["choices"]]}

    server._stream = lambda request, body, events: stream(request, body, map(spelled, events))
    reply = client.chat("Hi", budget=9)
    assert (reply.report.reasoning_tokens, reply.content) == (9, "42")


def test_a_thought_that_the_server_ends_as_a_repetition_is_closed(served):
    server, client = served("tensorrt_llm")
    server.say(" so we<|im_end|>")
    rename(server, "stop", "repetition")
    reply = client.chat("Hi", budget=40)
    assert (reply.report.closed_by, reply.content) == ("loop", "42")


@pytest.mark.parametrize("mode", ["steer", "delegate"])
def test_an_aborted_call_is_no_whole_answer(served, mode):
    server, client = served("tensorrt_llm", mode=mode)
    server.chat_chunks = [{"choices": [{"delta": {"content": "4"}, "finish_reason": "stop"}]}]
    rename(server, "stop", "abort")
    with pytest.raises(UpstreamError, match="gave up on the request: abort"):
        client.chat("Hi", budget=4)


@pytest.mark.parametrize("streamed", [True, False])
def test_keep_alives_do_not_hold_off_a_stall(streamed):
    async def ping(request, *_):
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(100):
            await response.write(b": ping\n\n" if streamed else b"\n")
            await asyncio.sleep(0.05)
        return response

    with stand_in("vllm") as server, Client(server.url, timeout=1) as client:
        server.say(ENDLESS)
        client.chat("Hi", budget=4)
        setattr(server, "interfere" if streamed else "_tokenize", ping)
        with pytest.raises(UpstreamError, match="sent nothing for 1 seconds"):
            client.chat("Hi", budget=4)


@pytest.mark.parametrize(
    "words",
    [
        "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj",
        "this model is missing data required for image input",
        "model does not support vision input",
    ],
)
def test_an_image_for_a_text_model_is_a_400(words):
    with gateway_before("llamacpp") as running:
        running.upstream.intercept = lambda _, body: refusal(words, 500) if "image_url" in str(body) else None
        with pytest.raises(openai.BadRequestError, match=words):
            running.chat(PICTURE)


def test_a_cache_that_other_requests_have_filled_is_no_overflow():
    with gateway_before("llamacpp") as running:
        running.upstream.intercept = lambda path, _: (
            refusal("Context size has been exceeded.", 500) if path == "/completion" else None
        )
        with pytest.raises(openai.InternalServerError):
            running.chat()
