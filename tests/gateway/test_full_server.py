"""More requests than the server has slots. Each waits once, in the gateway, and the server is kept full."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web

from thinkcap import Client
from thinkcap.client import capacity, slots, stream
from thinkcap.gateway import writer
from thinkcap.gateway.ops.shared_slots import SharedQueues, SlotServer
from thinkcap.gateway.policy.config import Source
from thinkcap.upstreams.load import Load

from support.faults import Pause, at, stall
from support.full import full_server
from support.gateway import QUESTION, eventually, gateway, gateway_before
from support.servers import free_port
from support.toy import prompt_ids, toy_tokenizer

CHAT = "/v1/chat/completions"


@pytest.fixture(autouse=True)
def _polls_often(monkeypatch):
    monkeypatch.setattr(capacity, "POLL_SECONDS", 0.01)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def full(threads):
    """A full server whose calls are all held at their second event, and the gateway before it."""
    with ExitStack() as stack:

        def full(kind, count, flags=None, **options):
            server = stack.enter_context(full_server(kind, count, **options))
            running = stack.enter_context(gateway(upstream=server.url, **flags or {}))
            server.interfere = Pause(1)
            stack.callback(server.interfere.end)
            return server, running

        yield full


def state(running):
    [upstream] = json.loads(running.send("/ready").text)["upstreams"]
    return upstream["slots"], upstream["running"], upstream["waiting"]


def send_in_order(threads, running, names, path=CHAT, **fields):
    body, replies = {"model": "toy", "messages": QUESTION, "thinking_budget": 8} | fields, []
    for name in names:
        before = sum(state(running)[1:])
        replies.append(threads.submit(running.send, path, body, X_Session_Id=name))
        eventually(lambda before=before: sum(state(running)[1:]) > before)
    return replies


def answers(replies):
    return {json.loads(reply.result().text)["choices"][0]["message"]["content"] for reply in replies}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("vllm", {"flags": {"slots": 1}}),
        ("llamacpp", {"declares": 1, "has_metrics": False}),
        ("ollama", {"flags": {"slots": 1}}),
    ],
)
def test_requests_take_their_turns_in_order_and_keep_the_slot_for_both_calls(full, threads, kind, options):
    server, running = full(kind, 1, **options)
    replies = send_in_order(threads, running, "abcd")
    assert state(running) == (1, 1, 3)
    server.interfere.end()
    assert (answers(replies), server.order) == ({"42"}, [*"aabbccdd"])
    eventually(lambda: state(running) == (1, 0, 0))


def test_sglang_says_its_slots_and_its_ranks():
    info = {"dp_size": 2, "internal_states": [{"effective_max_running_requests_per_dp": 3}] * 2}
    with full_server("sglang", 6) as server:
        server.server_info = info
        with gateway(upstream=server.url) as running:
            running.chat(thinking_budget=2)
            assert (state(running)[0], server.calls[0][2]["X-Data-Parallel-Rank"]) == (6, "0")


def test_the_slots_are_found_from_the_servers_queue(full, threads):
    server, running = full("vllm", 2)
    replies = send_in_order(threads, running, "abc")
    eventually(lambda: state(running)[0] == 2)
    replies += send_in_order(threads, running, "de")
    assert (state(running), server.queued) == ((2, 3, 2), ["c"])
    server.interfere.end()
    assert answers(replies) == {"42"}


def test_a_server_that_runs_more_than_it_says_is_not_held_back(full, threads):
    """As several behind one address do."""
    server, running = full("llamacpp", 7, declares=2, has_metrics=False)
    replies = send_in_order(threads, running, "abcdefghi")
    eventually(lambda: state(running) == (7, 7, 2))
    server.interfere.end()
    assert answers(replies) == {"42"}


def test_a_count_that_was_only_seen_is_probed_again_soon_however_long_the_server_was_full(monkeypatch):
    monkeypatch.setattr(capacity, "time", SimpleNamespace(monotonic=lambda: 0))
    seen = capacity.Capacity(None, None)
    for running in range(20, 1, -1):
        seen._observe(Load(running, waiting=1), others=0)
    assert (seen.slots, seen._next_probe) == (3, 4)


def test_others_traffic_takes_slots_from_ours_but_never_most(full, threads):
    server, running = full("vllm", 4, flags={"slots": 4})
    body = {"prompt": [1], "max_tokens": 9, "stream": True}

    def send_direct(name):
        threads.submit(type(running)(server.url, None).send, "/v1/completions", body, X_Session_Id=name)
        eventually(lambda: name in server.order + server.queued)

    send_direct("x")
    replies = send_in_order(threads, running, "ab")
    polls = lambda: sum(path == "/metrics" for path, _ in server.requests)  # noqa: E731
    seen = polls()
    eventually(lambda: polls() > seen + 2)
    replies += send_in_order(threads, running, "cdefg")
    assert (state(running), server.queued) == ((4, 3, 4), [])
    for name in "yzvw":
        send_direct(name)
    eventually(lambda: state(running) == (4, 5, 2))
    server.interfere.end()
    assert answers(replies) == {"42"}


def test_a_request_that_passes_through_takes_a_slot_too(full, threads):
    server, running = full("llamacpp", 1, declares=1)
    replies = send_in_order(threads, running, "a")
    raw = {"prompt": [1], "n_predict": 2, "logit_bias": [], "stream": True}
    [passed] = send_in_order(threads, running, "b", "/completion", **raw)
    server.interfere.end()
    assert (answers(replies), passed.result().status, server.order) == ({"42"}, 200, [*"aab"])


def test_a_client_that_leaves_the_queue_gives_up_its_place(full, threads, monkeypatch):
    monkeypatch.setattr(writer, "LONGEST_SILENCE", 0.01)
    server, running = full("vllm", 1, flags={"slots": 1})
    replies = send_in_order(threads, running, "a")
    with running.chat(stream=True):
        assert state(running) == (1, 1, 1)
    eventually(lambda: state(running) == (1, 1, 0))
    server.interfere.end()
    assert (answers(replies), server.order) == ({"42"}, [*"aa"])


@pytest.mark.parametrize(
    ("path", "fields", "event"),
    [
        (CHAT, {"messages": QUESTION}, b'"delta":{}'),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 99}, b"event: ping"),
        ("/v1/responses", {"input": "?"}, b"event: response.in_progress"),
        ("/api/chat", {"messages": QUESTION}, b'"done":false'),
    ],
)
def test_a_stream_that_waits_gets_events(full, threads, monkeypatch, path, fields, event):
    monkeypatch.setattr(writer, "LONGEST_SILENCE", 0.01)
    server, running = full("vllm", 1, flags={"slots": 1})
    send_in_order(threads, running, "a")
    with running.open(path, {"model": "toy", "stream": True, "thinking_budget": 2} | fields) as reply:
        seen = 0
        while seen < 3:
            seen += event in reply.readline()
        assert server.order == ["a"]
        server.interfere.end()
        assert b"42" in reply.read()


def test_both_calls_go_to_one_rank_and_the_ranks_are_filled_evenly(full, threads):
    server, running = full("vllm", 9, ranks=2)
    replies = send_in_order(threads, running, "abcd")
    body = {"model": "toy", "messages": QUESTION, "thinking_budget": 8}
    replies.append(threads.submit(running.send, CHAT, body, X_Session_Id="e", X_Data_Parallel_Rank="1"))
    eventually(lambda: "e" in server.order)
    server.interfere.end()
    assert answers(replies) == {"42"}
    ranks = sorted(headers["X-Session-Id"] + headers["X-Data-Parallel-Rank"] for _, _, headers in server.calls)
    assert ranks == sorted(["a0", "b1", "c0", "d1", "e1"] * 2)


def test_a_request_whose_time_ran_out_in_the_queue_answers_in_one_call(full, threads):
    server, running = full("vllm", 1, flags={"slots": 1})
    server.prompts = [prompt_ids(server.tokenizer)]
    replies = send_in_order(threads, running, "a") + send_in_order(threads, running, "b", answer_within=0.001)
    server.interfere.end()
    report = json.loads(replies[1].result().text)["thinkcap"]
    assert (answers(replies), server.order) == ({"42"}, [*"aab"])
    assert (report["closed_by"], report["reasoning_tokens"]) == ("deadline", 0)


@pytest.mark.parametrize(("seconds_left", "share"), [([90], 90), ([90, 90, 90], 30), ([-1, 90], 45)])
def test_a_worker_learns_its_share_of_the_time_of_those_who_can_be_on_time(monkeypatch, seconds_left, share):
    monkeypatch.setattr(slots, "time", SimpleNamespace(monotonic=lambda: 100))
    queues = SharedQueues(SlotServer.start([Source(f"http://127.0.0.1:{free_port()}", {"slots": 1})]), 0)

    async def main():
        lease = await queues.acquire(slots.Ticket(0))
        tickets = [slots.Ticket(place, closes_by=100 + seconds) for place, seconds in enumerate(seconds_left)]
        waiting = [asyncio.create_task(queues.acquire(ticket)) for ticket in tickets]
        await asyncio.to_thread(eventually, lambda: lease.think_seconds == share)
        assert not any(each.done() for each in waiting)
        for each in waiting:
            each.cancel()
        await asyncio.wait(waiting)
        lease.release()

    asyncio.run(main())


@pytest.mark.parametrize(("fields", "closed_by"), [({"answer_within": 3600}, "deadline"), ({}, "budget")])
def test_those_behind_shorten_only_a_thought_that_has_a_deadline_itself(full, threads, monkeypatch, fields, closed_by):
    monkeypatch.setattr(slots.Slots, "_equal_share", lambda _: 0)
    server, running = full("vllm", 1, flags={"slots": 1})
    [first] = send_in_order(threads, running, "a", **fields)
    send_in_order(threads, running, "b", answer_within=3600)
    server.interfere.end()
    assert json.loads(first.result().text)["thinkcap"]["closed_by"] == closed_by


def test_slow_cuts_in_the_past_leave_time_for_thought():
    with full_server("vllm", 1) as server, gateway(upstream=server.url) as running:
        [endpoint] = running.gateway.pool.all
        endpoint.cut_seconds = 3600
        assert running.chat(thinking_budget=4, answer_within=3600).thinkcap["closed_by"] == "budget"
        assert endpoint.cut_seconds < 3000


@pytest.mark.parametrize(("kind", "order"), [("vllm", "acb"), ("sglang", "abc"), ("llamacpp", "abc")])
def test_the_queue_follows_the_servers_own_priorities(full, threads, kind, order):
    server, running = full(kind, 1, flags={"slots": 1})
    replies = send_in_order(threads, running, "ab") + send_in_order(threads, running, "c", priority=-1)
    server.interfere.end()
    assert (answers(replies), server.order[::2]) == ({"42"}, [*order])


def test_a_queue_moves_to_the_spare_once_its_server_has_stalled(threads):
    with (
        full_server("vllm", 9) as first,
        full_server("vllm", 9) as spare,
        gateway(upstream=[first.url, spare.url], slots=1, stall_seconds=2) as running,
    ):
        first.interfere = at(0, stall)
        body = {"model": "toy", "messages": QUESTION, "thinking_budget": 8}
        assert answers([threads.submit(running.send, CHAT, body) for _ in range(3)]) == {"42"}
        assert len(first.calls) == 1


def test_a_server_that_lists_its_models_but_cannot_generate_is_not_ready():
    async def fail(request, body):
        return web.Response(status=500)

    with gateway_before("vllm") as running:
        running.upstream._completions = fail
        assert running.send(CHAT, {"messages": QUESTION}).status == 502
        eventually(lambda: running.send("/ready").status == 503)
        del running.upstream._completions
        eventually(lambda: running.send("/ready").status == 200)


def test_a_llama_server_whose_slots_run_all_our_calls_is_not_probed(full, threads):
    server, running = full("llamacpp", 2, declares=2, has_metrics=False, shows_slots=True)
    replies, before = send_in_order(threads, running, "abc"), len(server.requests)
    eventually(lambda: [path for path, _ in server.requests[before:]].count("/slots") > 3)
    assert (server.waiting, "/v1/completions" in dict(server.requests)) == (0, False)
    server.interfere.end()
    assert answers(replies) == {"42"}


def test_a_reader_may_ask_again_before_it_has_read_its_stream(monkeypatch):
    monkeypatch.setattr(stream, "_READER_SECONDS", 0.01)
    with (
        full_server("vllm", 2) as server,
        Client(server.url, slots=1, budget=4) as client,
        client.stream("Hi") as outer,
    ):
        next(outer)
        assert (client.chat("Hi").content, outer.reply().content) == ("42", "42")


def test_a_model_that_does_not_reason_waits_its_turn_too(full, threads):
    server, running = full("vllm", 9, flags={"slots": 1}, tokenizer=toy_tokenizer("plain"))
    server.chat_chunks = [{"choices": [{"delta": {"content": "42"}}]}] * 2
    replies = send_in_order(threads, running, "ab", thinking_budget=None, stream=True)
    assert (state(running), server.order) == ((1, 1, 1), ["a"])
    server.interfere.end()
    assert [reply.result().text.count("42") for reply in replies] == [2, 2]
