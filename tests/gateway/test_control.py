"""Closing a running thought over HTTP, and the endings that the gateway itself brings about."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from support.cases import ENDLESS
from support.faults import Pause, at, stall
from support.gateway import QUESTION, eventually, gateway, gateway_before, listen, stand_in

CONTROL = "/v1/chat/completions/control"
COMMON = {"model": "toy", "stream": True}
BODIES = {
    "/v1/chat/completions": COMMON | {"messages": QUESTION, "reasoning_control": True},
    "/v1/completions": COMMON | {"prompt": "<|im_start|>assistant\n<think>\n"},
    "/v1/messages": COMMON | {"messages": QUESTION, "max_tokens": 900, "thinking": {"type": "adaptive"}},
    "/v1/responses": COMMON | {"input": "How many legs?"},
}


def end_reasoning(running, name):
    return json.loads(running.send(CONTROL, {"id": name, "action": "reasoning_end"}).text)


@pytest.mark.parametrize("route", BODIES)
def test_a_responses_id_closes_its_thought(before, route):
    running = before("sglang")
    running.upstream.interfere = pause = Pause(4)
    with running.open(route, BODIES[route]) as reply:
        name = next(filter(None, (re.search(rb'"id":"(.+?)"', line) for line in reply)))[1].decode()
        assert end_reasoning(running, name) == {"success": True}
        pause.end()
        rest = reply.read()
    assert b'"reasoning_tokens":4,' in rest
    assert b'"closed_by":"request"' in rest
    eventually(lambda: not end_reasoning(running, name)["success"])


def test_a_whole_reply_is_reached_by_its_request_id_when_every_place_is_taken():
    with gateway_before("sglang", max_concurrency=1) as running, ThreadPoolExecutor() as pool:
        running.upstream.say(ENDLESS)
        running.upstream.interfere = pause = Pause(4)
        asked = pool.submit(running.send, "/v1/chat/completions", {"messages": QUESTION}, X_Request_Id="mine")
        eventually(lambda: running.upstream.generating)
        assert [end_reasoning(running, name)["success"] for name in ("other", "mine")] == [False, True]
        pause.end()
        assert json.loads(asked.result().text)["thinkcap"]["closed_by"] == "request"


@pytest.fixture(scope="module")
def workers():
    """Two workers before one upstream. Each has a public port to itself, so that a test can choose between them."""
    own = [listen()[0], listen()[0]]
    with stand_in("sglang") as upstream, ExitStack() as stack:
        upstream.say(ENDLESS)
        peers = [[each.getsockname()[1]] for each in reversed(own)]
        started = [gateway(upstream=upstream.url, own=own[n], peers=peers[n]) for n in (0, 1)]
        yield upstream, [*map(stack.enter_context, started)]


@pytest.mark.parametrize(
    ("requests", "closes"),
    [
        ([(0, "1"), (0, "1")], ["budget", "budget"]),
        ([(0, "1"), (1, "1")], ["budget", "budget"]),
        ([(1, "1"), (1, "1")], ["budget", "budget"]),
        ([(0, "1"), (1, "2")], ["request", "budget"]),
        ([(0, "2"), (1, "1")], ["budget", "request"]),
    ],
)
def test_a_request_id_closes_a_thought_only_if_no_other_request_has_it(workers, requests, closes):
    (upstream, running), ask = workers, {"messages": QUESTION, "thinking_budget": 12}
    upstream.interfere = pause = Pause(4)
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(running[n].send, "/chat/completions", ask, X_Request_Id=name) for n, name in requests]
        eventually(lambda: upstream.generating == 2)
        reply = end_reasoning(running[0], "1")
        pause.end()
    assert [json.loads(each.result().text)["thinkcap"]["closed_by"] for each in asked] == closes
    assert reply == {"success": True} if "request" in closes else "several running requests" in reply["message"]


@pytest.mark.parametrize("asked", [0, 1])
def test_a_responses_id_outranks_a_request_that_goes_by_it(workers, asked):
    upstream, running = workers
    upstream.interfere = pause = Pause(4)
    first = running[1].chat(stream=True, thinking_budget=12)
    name, ask = next(first).id, {"messages": QUESTION, "thinking_budget": 12, "stream": True}
    with running[0].open("/chat/completions", ask, X_Request_Id=name) as second:
        reply = end_reasoning(running[asked], name)
        pause.end()
        assert b'"closed_by":"budget"' in second.read()
    assert (reply, list(first)[-1].thinkcap["closed_by"]) == ({"success": True}, "request")


@pytest.mark.parametrize("body", [{}, {"id": "", "action": "reasoning_end"}, {"id": "x", "action": "stop"}])
def test_a_bad_command_is_refused(before, body):
    assert before().send(CONTROL, body).status == 400


def test_requests_that_outlast_the_drain_get_an_error_in_their_dialect():
    with ThreadPoolExecutor(8) as pool:
        with gateway_before("sglang", drain_seconds=0.05) as running:
            running.upstream.say(ENDLESS)
            running.upstream.interfere = at(2, stall)
            whole = pool.submit(running.send, "/v1/messages", BODIES["/v1/messages"] | {"stream": False})
            streams = [running.open(route, BODIES[route]) for route in BODIES]
            eventually(lambda: running.upstream.generating == len(BODIES) + 1)
        assert (whole.result().status, json.loads(whole.result().text)["error"]["type"]) == (503, "overloaded_error")
    endings = [stream.read().decode().split("\n\n")[-2] for stream in streams]
    assert all("shut down before the reply was done" in ending for ending in endings)
    starts = ['data: {"error"', 'data: {"error"', "event: error", "event: response.failed"]
    assert all(map(str.startswith, endings, starts)), endings


def test_connections_that_are_open_when_the_drain_begins_are_still_heard():
    body = json.dumps({"model": "toy", "messages": QUESTION, "thinking_budget": 4}).encode()
    with ThreadPoolExecutor(1) as pool, ExitStack() as serving:
        running = serving.enter_context(gateway_before("sglang", drain_seconds=60))
        running.upstream.say(ENDLESS)
        uploading, idle = (HTTPConnection(running.url.removeprefix("http://"), timeout=20) for _ in range(2))
        with closing(uploading), closing(idle):
            uploading.request("POST", "/v1/chat/completions", body[:9], {"Content-Length": len(body)})
            idle.request("GET", "/health")
            idle.getresponse().read()
            stopped = pool.submit(serving.pop_all().close)
            eventually(lambda: refuses_connections(running.url))

            idle.request("POST", "/v1/chat/completions", body)
            refusal = idle.getresponse()
            assert (refusal.status, refusal.headers["Retry-After"], refusal.will_close) == (503, "1", True)
            assert "shutting down" in json.load(refusal)["error"]["message"]

            uploading.send(body[9:])
            assert json.load(uploading.getresponse())["choices"][0]["message"]["content"] == "42"
        stopped.result()


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) != 0
