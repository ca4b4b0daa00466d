"""Carried headers, spans, the metrics of a request, and the dashboard that reads them."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from support.cases import ENDLESS
from support.faults import Pause
from support.full import full_server
from support.gateway import QUESTION, config_of, eventually, gateway, gateway_before, in_thread, listen, site

CHAT, ASK = "/v1/chat/completions", {"messages": QUESTION, "thinking_budget": 4}
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"}


def sent(running, name):
    return [headers.get(name) for _, _, headers in running.upstream.calls]


def test_a_clients_trace_and_priority_reach_every_call(before):
    running, carried = before("vllm"), TRACED | {"X-Vllm-Priority": "-2"}
    running.send(CHAT, ASK, **carried)
    assert {name: sent(running, name) for name in carried} == {name: [value] * 2 for name, value in carried.items()}
    assert running.send(CHAT, ASK, tracestate="\xff").status == 200


def test_the_priority_header_orders_the_queue_and_outranks_the_field():
    def ask(name, priority=0, **headers):
        threads.submit(running.send, CHAT, ASK | {"priority": priority}, X_Session_Id=name, **headers)

    def waiting():
        return json.loads(running.send("/ready").text)["upstreams"][0]["waiting"]

    with full_server("vllm", 9) as server, gateway(upstream=server.url, slots=1) as running:
        server.interfere = pause = Pause(1)
        with ThreadPoolExecutor(4) as threads:
            ask("a")
            eventually(lambda: server.order)
            ask("d", -9, X_Vllm_Priority="5"), ask("c", X_Vllm_Priority="soon"), ask("b", 9, X_Vllm_Priority="-2")
            eventually(lambda: waiting() == 3)
            pause.end()
    assert [*dict.fromkeys(server.order)] == [*"abcd"]


@pytest.fixture
def spans(monkeypatch):
    """What a collector has been sent."""
    received, app, (listener, url) = [], web.Application(), listen()

    async def collect(request):
        for batch in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            received.extend(span for scope in batch.scope_spans for span in scope.spans)
        return web.Response()

    app.router.add_post("/v1/traces", collect)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "test")
    with in_thread(site(app, listener)):
        yield received


@pytest.mark.parametrize(
    ("writes", "phases"),
    [(ENDLESS, ["wait", "thought", "cut", "answer"]), ("so\n</think>\n\n42<|im_end|>", ["wait", "thought", "answer"])],
    ids=["cut", "finished"],
)
def test_spans_join_the_clients_trace(spans, writes, phases):
    with gateway_before("vllm", config=config_of('[keys.search]\nkey = "sesame"')) as running:
        running.upstream.say(writes)
        running.send(CHAT, ASK | {"thinking_budget": 9}, X_Api_Key="sesame", **TRACED)
    running.gateway.tracing.provider.shutdown()
    *inner, outer = spans
    assert (outer.name, outer.trace_id.hex(), outer.parent_span_id.hex()) == ("POST /chat/completions", TRACE, PARENT)
    assert [(span.name, span.parent_span_id) for span in inner] == [(name, outer.span_id) for name in phases]
    assert set(sent(running, "traceparent")) == {f"00-{TRACE}-{outer.span_id.hex()}-01"}
    times = [time for span in inner for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [outer.start_time_unix_nano, *times, outer.end_time_unix_nano]
    assert times == sorted(times)
    attributes = {each.key: each.value.string_value for each in outer.attributes}
    assert (attributes["thinkcap.key"], attributes["gen_ai.request.model"]) == ("search", "toy")
    assert not re.search("sesame|legs", str(spans))


def test_without_the_extra_the_gateway_serves_and_says_so(spans, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with gateway_before("vllm") as running:
        running.upstream.say(ENDLESS)
        assert running.send(CHAT, ASK).status == 200
    assert "thinkcap[otel]" in caplog.text


def test_a_request_is_measured_and_the_dashboard_names_only_what_exists():
    def samples():
        families = text_string_to_metric_families(running.send("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    with gateway_before("vllm", slots=2) as running:
        running.upstream.say(ENDLESS)
        refusals = [web.Response(status=429)]
        running.upstream.intercept = lambda path, _: refusals.pop() if refusals and "completions" in path else None
        usage = running.chat(thinking_budget=4).usage
        eventually(lambda: "thinkcap_completion_tokens_total" in samples())
        found = samples()
    assert found["thinkcap_completion_tokens_total"] == usage.completion_tokens
    assert 0 < found["thinkcap_time_to_answer_seconds_sum"] < found["thinkcap_request_duration_seconds_sum"]
    dashboard = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())
    named = set(re.findall(r"thinkcap_\w+", str(dashboard)))
    assert (len(named) > 15, named - found.keys()) == (True, set())
