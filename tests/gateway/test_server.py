"""Keys, limits, other routes, metrics and the log."""

import json
import logging

import openai
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from thinkcap.gateway.limits.body import LARGEST_BODY
from thinkcap.gateway.limits.json_size import DEEPEST_NESTING

from support.cases import ENDLESS
from support.faults import at, report_an_error, stall
from support.gateway import QUESTION, eventually, gateway_before

CHAT = "/v1/chat/completions"


def fetch(running, *arguments, **headers):
    reply = running.send(*arguments, **headers)
    return reply.status, reply.text


def test_keys_are_checked_and_never_shown(caplog):
    async def quote_the_key(request):
        return web.json_response({"error": f"bad {request.headers['Authorization']}"}, status=400)

    caplog.set_level(logging.INFO, "thinkcap")
    with gateway_before("vllm", api_key="key", upstream_key="upstream-secret") as running:
        running.upstream.say(ENDLESS)
        offers = [{}, {"Authorization": "Bearer kéy"}, {"Authorization": "Bearer key"}, {"X_Api_Key": "key"}]
        assert [fetch(running, "/v1/models", **offer)[0] for offer in offers] == [401, 401, 200, 200]
        assert [fetch(running, path)[0] for path in ("/health", "/metrics")] == [200, 401]

        running.chat(thinking_budget=5)
        assert running.upstream.calls[0][2]["Authorization"] == "Bearer upstream-secret"
        running.upstream.interfere = at(0, quote_the_key)
        with pytest.raises(openai.BadRequestError, match=r"bad Bearer \[key\]"):
            running.chat()

    lines = [json.loads(record.message) for record in caplog.records if record.message.startswith("{")]
    assert [line["status"] for line in lines] == [401, 401, 200, 200, 401, 200, 400]
    assert {"path": CHAT, "model": "toy", "reasoning_tokens": 5, "closed_by": "budget"}.items() <= lines[5].items()
    assert "secret" not in caplog.text
    assert QUESTION[0]["content"] not in caplog.text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"a": ' + b"[" * DEEPEST_NESTING + b"]" * DEEPEST_NESTING + b"}", "nested over the limit"),
        (b'{"a": ' + b"[" * 100_000, "nested over the limit"),
        ({f"field{n}": n for n in range(2000)}, "limit of 256 fields"),
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [5]}]}, "content[0]"),
        ({"messages": QUESTION, "n": 129}, "128 choices"),
        ({"messages": QUESTION, "n": 0}, "$.n"),
        ({"messages": QUESTION, "max_tokens": -5}, "max_tokens"),
        ({"messages": QUESTION, "stop": ["x"] * 1025}, "1024 strings"),
        ({"messages": QUESTION, "tools": [{"type": "function", "function": {"name": "f"}}] * 10_001}, "10,000 at most"),
        ({"messages": QUESTION, "thinking_message": "</think>"}, "holds a marker"),
        ({"messages": QUESTION, "thinking_message": 5}, "must be text"),
        ({"messages": QUESTION, "thinking_message": "so " * 9000}, "thinking_message"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_body_gets_400_with_the_cause(before, body, cause):
    status, text = fetch(before(), CHAT, body)
    assert status == 400
    assert cause in json.loads(text)["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_read(before):
    assert fetch(before(), CHAT, b"{}", Content_Length=str(LARGEST_BODY + 1))[0] == 413


def test_concurrency_limit():
    with gateway_before("vllm", max_concurrency=1) as running:
        running.upstream.say(ENDLESS)
        running.upstream.interfere = at(2, stall)
        with running.chat(stream=True), pytest.raises(openai.RateLimitError, match="limit of 1 requests"):
            running.chat()
        eventually(lambda: running.gateway.open_requests == 0)
        assert fetch(running, "/v1/models")[0] == 200


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/chat/completions/", "/v1//chat/completions?x=1"])
def test_no_spelling_of_the_route_skips_the_budget(before, path):
    _, text = fetch(before(), path, {"messages": QUESTION, "thinking_budget": 3})
    assert json.loads(text)["thinkcap"]["reasoning_tokens"] == 3


def test_other_routes_pass_through(before):
    running = before()
    assert [card.owned_by for card in running.client.models.list()] == ["vllm"]
    assert json.loads(fetch(running, "/tokenize", {"prompt": "so we"})[1])["tokens"]
    assert fetch(running, "/no/such/route")[0] == 404


def test_metrics():
    with gateway_before("ollama") as running:
        running.upstream.say(ENDLESS)
        running.chat(thinking_budget=5)
        running.upstream.say(" so<|im_end|>", "<|im_end|>")
        running.chat()
        families = text_string_to_metric_families(fetch(running, "/metrics")[1])
    values = {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}
    assert values["thinkcap_reasoning_tokens_sum", "toy"] == 6
    assert values["thinkcap_closes_total", "budget", "toy"] == values["thinkcap_closes_total", "eos", "toy"] == 1
    assert values["thinkcap_empty_answers_total", "toy"] == 1
    assert values["thinkcap_added_latency_seconds_count", "toy"] == 2
    assert values["thinkcap_cut_pause_seconds_count", "toy"] == 2
    assert values["thinkcap_upstream_calls_total", "toy"] == len(running.upstream.calls)
    assert values["thinkcap_requests_total", "toy", "/chat/completions", "200"] == 2
    assert values["thinkcap_truncated_answers_total", "toy"] == 1  # A reply with no answer ends in "length".


def test_a_request_can_be_found_in_the_log_by_either_id(before, caplog):
    caplog.set_level(logging.INFO, "thinkcap.requests")
    running, ask = before(), {"messages": QUESTION, "thinking_budget": 3}
    named = running.send(CHAT, ask, X_Request_Id="trace-1")
    streamed = running.send(CHAT, ask | {"stream": True}, X_Request_Id='not "safe"')
    running.upstream.interfere = at(1, report_an_error)
    failed = running.send(CHAT, ask | {"thinking_budget": 30, "stream": True})
    eventually(lambda: len(caplog.messages) == 3)

    lines = [*map(json.loads, caplog.messages)]
    assert [line["request_id"] for line in lines] == [
        each.headers["X-Request-Id"] for each in (named, streamed, failed)
    ]
    assert (lines[0]["request_id"], lines[1]["request_id"].isalnum()) == ("trace-1", True)
    assert all(line["response_id"] in reply.text for line, reply in zip(lines, (named, streamed, failed), strict=True))
    assert {"model": "toy", "finish_reason": "stop", "empty": False, "upstream_calls": 2}.items() <= lines[0].items()
    assert (lines[2]["status"], lines[2]["error"]) == (502, "the upstream answered 500")
