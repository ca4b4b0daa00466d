"""Upstreams that fail and clients that leave. Each request ends in a whole reply or an explicit error."""

import asyncio
import json
import random
from collections import Counter

import aiohttp
import openai
import pytest

from support.cases import ENDLESS
from support.faults import at, die, refuse, report_an_error, stall
from support.gateway import QUESTION, eventually, gateway_before, loop
from support.script import run_on
from support.standin import KINDS, MODEL


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("fault", "message"), [(die, "broke off"), (report_an_error, "out of memory")])
def test_a_fault_in_mid_stream_is_an_error_and_never_a_short_reply(before, kind, fault, message):
    running = before(kind)
    running.upstream.interfere = at(4, fault)
    with pytest.raises(openai.InternalServerError, match=message):
        running.chat(thinking_budget=50)
    chunks = []
    with pytest.raises(openai.APIError, match=message):
        chunks.extend(running.chat(thinking_budget=50, stream=True))
    assert not any(choice.finish_reason for chunk in chunks for choice in chunk.choices)


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_keeps_its_status(before, stream):
    running = before()
    running.upstream.interfere = at(0, refuse)
    with pytest.raises(openai.RateLimitError, match="slow down") as refused:
        running.chat(stream=stream)
    assert refused.value.response.headers["Retry-After"] == "7"


def test_a_stall_times_out():
    with gateway_before("vllm", stall_seconds=1) as running:
        running.upstream.say(ENDLESS)
        running.upstream.interfere = at(2, stall)
        with pytest.raises(openai.APIStatusError, match="sent nothing for 1 seconds") as refused:
            running.chat()
    assert refused.value.status_code == 504


def test_a_client_that_leaves_cancels_every_choice(before):
    running = before()
    running.upstream.interfere = at(2, stall)
    with running.chat(stream=True, n=3):
        eventually(lambda: running.upstream.generating == 3)
    eventually(lambda: running.upstream.generating == running.gateway.open_requests == 0)


def test_a_slow_reader_holds_the_upstream_back(before):
    """The upstream would send for ever. It must come to a stop while nobody reads, and go on when somebody does."""
    running, sent = before(), [0]
    event = {"choices": [{"delta": {"content": "so " * 20_000}}]}

    def endless():
        while True:
            sent[0] += 1
            yield event

    def is_held_back():
        seen = sent[0]
        asyncio.run_coroutine_threadsafe(turn_the_loop(), loop()).result()
        return seen == sent[0]

    async def turn_the_loop():
        for _ in range(500):
            await asyncio.sleep(0)

    running.upstream.chat_chunks = endless()
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with running.chat(picture, stream=True) as stream:
        eventually(is_held_back)
        held_at = sent[0]
        assert held_at < 1000
        for _ in range(held_at + 10):
            next(stream)
    running.upstream.chat_chunks = []


def test_500_requests_under_random_faults():
    chance = random.Random(0)
    faults = {
        f"request-{n}": (chance.choice([None, None, die, stall, refuse]), chance.randrange(8)) for n in range(500)
    }

    async def interfere(request, sent):
        fault, position = faults[request.headers["X-Session-Id"]]
        return await fault(request) if fault and sent == (0 if fault is refuse else position) else None

    async def ask(session, name, streams, leaves):
        body = {"model": MODEL, "messages": QUESTION, "thinking_budget": 10, "stream": streams}
        async with session.post("/v1/chat/completions", json=body, headers={"X-Session-Id": name}) as response:
            if leaves and streams:
                return "left"
            text = await response.text()
        if response.status != 200:
            return "error" if json.loads(text)["error"]["message"] else None
        if not streams:
            message = json.loads(text)["choices"][0]["message"]
            return "whole" if (message["reasoning"], message["content"]) == (run_on(10).strip(), "42") else None
        *events, last = (line.removeprefix("data: ") for line in text.splitlines() if line)
        if last != "[DONE]":
            return "error" if json.loads(last)["error"]["message"] else None
        content = "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)
        return "whole" if content == "42" else None

    async def ask_all(url):
        async with aiohttp.ClientSession(url) as session:
            asks = (ask(session, name, chance.random() < 0.6, chance.random() < 0.3) for name in faults)
            return Counter(await asyncio.gather(*asks))

    def handlers():
        return [task for task in asyncio.all_tasks(loop()) if "_handle_request" in task.get_coro().__qualname__]

    with gateway_before("sglang", stall_seconds=2) as running:
        running.upstream.say(run_on(20))
        running.upstream.interfere = interfere
        outcomes = asyncio.run(ask_all(running.url))
        print(dict(outcomes))
        assert outcomes.keys() == {"whole", "error", "left"}
        assert outcomes.total() == 500
        eventually(lambda: running.upstream.generating == running.gateway.open_requests == len(handlers()) == 0)
        assert not running.endpoint.upstream.http._pooled.connector._acquired
