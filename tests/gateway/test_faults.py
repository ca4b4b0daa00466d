"""Upstreams that fail and clients that leave. Each request ends in a whole reply or an explicit error."""

import asyncio
import json
import random

import aiohttp
import openai
import pytest
from aiohttp import web

from thinkcap.client import retries
from thinkcap.upstreams.servers import server

from support.cases import ENDLESS
from support.faults import at, busy, die, refuse, report_a_full_queue, report_an_error, slowly, stall
from support.gateway import QUESTION, add_up, eventually, gateway_before, loop
from support.script import run_on
from support.standin import KINDS, MODEL


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("position", "fault"), [(4, die), (4, report_a_full_queue), (0, report_a_full_queue), (0, busy)]
)
@pytest.mark.parametrize("call", [1, 2])
def test_after_a_passing_fault_the_stream_is_the_one_that_it_would_have_been(before, kind, position, fault, call):
    running, chunks = before(kind), []
    running.upstream.say(ENDLESS, f"42{run_on(20)}<|im_end|>")
    interfere = at(position, fault)
    running.upstream.interfere = lambda *step: (interfere if len(running.upstream.calls) == call else slowly)(*step)
    chunks.extend(running.chat(thinking_budget=20, stream=True))
    assert add_up(chunks) == (run_on(20).strip(), f"42{run_on(20)}", "stop")
    assert len(running.upstream.calls) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("fault", "message"), [(die, "broke off"), (report_an_error, "out of memory")])
def test_a_fault_that_lasts_is_an_error_and_never_a_short_reply(before, monkeypatch, kind, fault, message):
    monkeypatch.setattr(retries, "PATIENCE", 0.2)
    running, chunks = before(kind), []
    running.upstream.interfere = lambda *step: at(4 * (len(running.upstream.calls) == 1), fault)(*step)
    with pytest.raises(openai.InternalServerError, match=message):
        running.chat(thinking_budget=50)
    running.upstream.calls.clear()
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


@pytest.mark.parametrize(("code", "status", "calls"), [("503", 200, 3), (400, 400, 1)])
def test_an_error_inside_a_200_is_read_in_any_form(before, code, status, calls):
    async def fail_once(request, sent):
        return web.json_response({"error": {"code": code}}) if len(running.upstream.calls) == 1 else None

    running = before()
    running.upstream.say(ENDLESS)
    running.upstream.interfere = fail_once
    reply = running.send("/v1/chat/completions", {"messages": QUESTION, "thinking_budget": 4})
    assert (reply.status, len(running.upstream.calls)) == (status, calls)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_has_not_changed_is_not_loaded_again(before, monkeypatch, kind):
    running = before(kind)
    running.upstream.say(ENDLESS)
    running.chat(thinking_budget=2)
    monkeypatch.setattr(server, "TRUSTED_SECONDS", 0)
    monkeypatch.setattr(server, "load_backend", None)
    assert running.chat(thinking_budget=2).choices[0].message.content == "42"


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


def test_300_requests_each_get_what_their_fault_calls_for():
    chance = random.Random(0)
    plans = {f"request-{n}": (chance.choice([None, die, busy, stall, refuse]), chance.randrange(8)) for n in range(300)}
    leaving, struck = set(chance.sample([*plans], 60)), set()

    async def interfere(request, sent):
        fault, position = plans[name := request.headers["X-Session-Id"]]
        if not fault or name in struck or sent != (0 if fault in (busy, refuse) else position):
            return None
        struck.add(name)
        return await fault(request)

    async def ask(session, name, streams):
        body = {"model": MODEL, "messages": QUESTION, "thinking_budget": 10, "stream": streams}
        async with session.post("/v1/chat/completions", json=body, headers={"X-Session-Id": name}) as response:
            text = "" if name in leaving else await response.text()
        if not text:
            return "left"
        events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if "{" in line]
        if "error" in events[-1]:
            return events[-1]["error"]["message"]
        said = [choice.get("delta") or choice.get("message", {}) for event in events for choice in event["choices"]]
        return "".join(each.get(part, "") for each in said for part in ("reasoning", "content"))

    async def ask_all(url):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=50)) as session:
            return await asyncio.gather(*(ask(session, name, chance.random() < 0.6) for name in plans))

    def handlers():
        return [task for task in asyncio.all_tasks(loop()) if "_handle_request" in task.get_coro().__qualname__]

    errors = {stall: "the upstream sent nothing for 3 seconds", refuse: "the upstream answered 429: slow down"}
    whole = f"{run_on(10).strip()}42"
    with gateway_before("sglang", stall_seconds=3) as running:
        running.upstream.say(run_on(20))
        running.upstream.interfere = interfere
        wanted = ["left" if name in leaving else errors.get(fault, whole) for name, (fault, _) in plans.items()]
        assert asyncio.run(ask_all(running.url)) == wanted
        eventually(lambda: running.upstream.generating == running.gateway.open_requests == len(handlers()) == 0)
        assert not running.endpoint.http._pooled.connector._acquired
        assert json.loads(running.send("/ready").text)["upstreams"][0]["running"] == 0
