"""What keeps one client from stalling or outranking the others."""

import gzip
import json
import random
import socket
import zlib
from contextlib import suppress
from itertools import repeat

import pytest

from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.limits import body, json_size

from support.cases import ENDLESS
from support.gateway import QUESTION, eventually, gateway_before

CHAT = "/v1/chat/completions"
ASK = {"model": "toy", "messages": QUESTION, "thinking_budget": 3}


@pytest.fixture(scope="module")
def strict():
    with gateway_before("vllm", max_concurrency=1, client_seconds=0.4) as running:
        running.upstream.say(ENDLESS)
        yield running


def connect(running, data):
    connection = socket.create_connection(("127.0.0.1", int(running.url.rpartition(":")[2])), timeout=20)
    connection.sendall(data)
    return connection


def post(length):
    return f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/comp", b"GET /health HTTP/1.1\r\nHost: x\r\n"])
def test_unfinished_headers_are_hung_up_on(strict, sent):
    with connect(strict, sent) as connection, suppress(ConnectionResetError):
        assert connection.recv(100) == b""


def test_an_unfinished_body_holds_no_place_and_times_out(strict):
    with connect(strict, post(100) + b"{") as connection:
        assert strict.chat(thinking_budget=3).choices[0].message.content == "42"
        assert connection.recv(1000).startswith(b"HTTP/1.1 408")


def test_a_body_that_trickles_times_out(strict):
    with connect(strict, post(1000)) as connection:
        connection.settimeout(0.05)
        for _ in range(999):
            connection.sendall(b" ")
            with suppress(TimeoutError):
                assert connection.recv(1000).startswith(b"HTTP/1.1 408")
                return
    pytest.fail("it was let trickle to its end")


def test_a_client_that_stops_reading_is_hung_up_on(strict):
    strict.upstream.chat_chunks = repeat({"choices": [{"delta": {"content": "so " * 20_000}}]})
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    data = json.dumps({"messages": picture, "stream": True}).encode()
    with connect(strict, post(len(data)) + data) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: strict.gateway.open_requests == strict.upstream.generating == 0)


def test_large_bodies_that_are_still_arriving_are_limited_together(before, monkeypatch):
    monkeypatch.setattr(body, "MOST_ARRIVING", 3 << 20)
    running, large = before(), json.dumps(ASK).encode() + b" " * (2 << 20)
    with connect(running, post(len(large) + 1) + large):
        eventually(lambda: running.gateway._bodies._arriving == len(large))
        assert running.send(CHAT, large).status == 429
        assert running.send(CHAT, ASK).status == 200
    eventually(lambda: running.send(CHAT, large).status == 200)


def deflate_without_header(data):
    return zlib.compress(data)[2:-4]


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("deflate", deflate_without_header)]
)
def test_a_compressed_body_is_served_up_to_the_limit(before, monkeypatch, encoding, compress):
    monkeypatch.setattr(body, "LARGEST_BODY", 1 << 20)
    noise = random.Random(0).randbytes(50_000).hex()  # So that it is inflated in many steps.
    running, data = before(), json.dumps(ASK | {"metadata": {"noise": noise}}).encode()
    sent = [compress(data.ljust(1 << 20)), compress(data.ljust((1 << 20) + 1)), b"\x78 broken"]
    assert [running.send(CHAT, each, Content_Encoding=encoding).status for each in sent] == [200, 413, 400]


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"metadata": [[]] * json_size.MOST_CONTAINERS}, "arrays and objects"),
        ({"metadata": [0] * (json_size.MOST_VALUES + 1)}, "values"),
        ({"messages": [calling("[" + "[]," * 70_000 + "0]")] * 3}, "arguments of all tool calls"),
        ({"messages": [calling("兔" * 1_400_000)]}, "arguments of one tool call"),
        ({"messages": [calling({"text": "x" * (4 << 20)})]}, "arguments of one tool call"),
        ({"metadata": "x" * (3 << 20), "n": 128}, "fewer at once"),
    ],
)
def test_a_body_that_would_cost_too_much_is_refused(before, fields, cause):
    reply = before().send(CHAT, ASK | fields)
    assert (reply.status, cause in reply.text) == (413, True)


def test_text_that_no_context_holds_is_refused_before_it_is_tokenised(before):
    running, text = before(), "why " * (9 << 18)
    assert running.send(CHAT, ASK).status == 200
    running.upstream.requests.clear()
    reply = running.send(CHAT, ASK | {"messages": [{"role": "user", "content": text}]})
    assert (reply.status, "prompt is too long" in reply.text) == (400, True)
    assert not any("messages" in (body or {}) for _, body in running.upstream.requests)


def test_only_brackets_outside_strings_count(monkeypatch):
    chance = random.Random(0)
    for _ in range(200):
        texts = ["".join(chance.choices('[]{}:,"\\x', k=chance.randrange(8))) for _ in range(6)]
        data = json.dumps({texts[0]: [texts[1], {texts[2]: [texts[3]]}, [], texts[4]]}).encode()
        monkeypatch.setattr(json_size, "MOST_KEYS", 2)  # So that even this body is large enough to be measured.
        for limit, exactly in (("MOST_CONTAINERS", 5), ("MOST_KEYS", 2), ("MOST_VALUES", 3), ("DEEPEST_NESTING", 4)):
            monkeypatch.setattr(json_size, limit, exactly - 1)
            with pytest.raises(HttpError):
                json_size.decode(data)
            monkeypatch.setattr(json_size, limit, exactly)
        assert json_size.decode(data) == json.loads(data)
