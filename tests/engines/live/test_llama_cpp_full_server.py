"""The gateway in front of real llama-servers that are full, or that die."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.gateway import add_up, eventually
from support.live_gateway import GREEDY, chat_at_once, direct, gateway_before_server, metric, readiness
from support.served import STORY
from support.servers import kill, llama_server

CLIENTS, SLOTS, PROBES = 8, 2, 2  # The gateway asks for more room with two calls at a time.


@pytest.fixture(scope="module")
def url():
    with llama_server("--parallel", SLOTS, model="thinker.gguf") as url:
        yield url


def longest_queue(url, work):
    """The most calls that waited at the server while `work` ran, and its result."""
    with ThreadPoolExecutor() as threads:
        job, longest = threads.submit(work), 0
        while wait([job], timeout=0.05).not_done:
            longest = max(longest, metric(url, "llamacpp:requests_deferred"))
    return longest, job.result()


def test_the_bare_server_queues_these_clients(url):
    def ask_all():
        with ThreadPoolExecutor(CLIENTS) as threads:
            return list(threads.map(lambda _: direct(url, max_tokens=12, temperature=0), range(CLIENTS)))

    assert longest_queue(url, ask_all)[0] > PROBES


@pytest.mark.parametrize(("flags", "most_queued"), [({}, PROBES), ({"slots": SLOTS}, 0)], ids=["read", "told"])
def test_requests_wait_in_the_gateway_and_take_two_calls(url, flags, most_queued):
    with gateway_before_server(url, **flags) as running:
        longest, replies = longest_queue(url, lambda: chat_at_once(running, CLIENTS, thinking_budget=12, max_tokens=36))
        eventually(lambda: running.gateway.open_requests == 0)
        calls, (_, [upstream]) = metric(running.url, "thinkcap_upstream_calls_total"), readiness(running)
    assert {(each.thinkcap["closed_by"], each.thinkcap["reasoning_tokens"]) for each in replies} == {("budget", 12)}
    assert all(each.choices[0].message.content.strip() for each in replies)
    assert calls == 2 * CLIENTS
    assert longest <= most_queued
    assert (upstream["slots"], upstream["running"], upstream["waiting"]) == (SLOTS, 0, 0)


def test_another_server_finishes_the_thoughts_of_one_that_is_killed():
    fields = {"stream": True, "stream_options": {"include_usage": True}, "thinking_budget": 40, "max_tokens": 92}
    streams = [[] for _ in range(2 * SLOTS)]

    def read(chunks):
        for chunk in running.chat(STORY, **fields, **GREEDY):
            chunks.append(chunk)

    def ready():
        status, upstreams = readiness(running)
        return status, [each["ready"] for each in upstreams]

    with llama_server() as first, llama_server() as second, gateway_before_server(first, second) as running:
        read(unbroken := [])
        assert ready() == (200, [True, True])
        with ThreadPoolExecutor(len(streams)) as threads:
            readers = [threads.submit(read, chunks) for chunks in streams]
            eventually(lambda: sum(len(chunks) > 4 for chunks in streams) >= SLOTS, seconds=120)
            kill(first)
        assert [reader.exception() for reader in readers] == [None] * len(streams)
        assert [add_up(chunks) for chunks in streams] == [add_up(unbroken)] * len(streams)
        # The requests that were waiting had no thought to resume.
        assert sorted(chunks[-1].thinkcap["resumes"] for chunks in streams) == [0, 0, 1, 1]
        assert ready() == (200, [False, True])

        kill(second)
        eventually(lambda: ready() == (503, [False, False]))
