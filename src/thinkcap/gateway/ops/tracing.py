"""OpenTelemetry spans for a request, and for its wait, thought, cut and answer. They hold what the log holds."""

import os
import time
from collections.abc import Iterator

from thinkcap.chat.request import Json
from thinkcap.core import OWN_ENDINGS
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.ops.logs import log

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
# The log's fields that OpenTelemetry's conventions have a name for. The others get the prefix `thinkcap.`.
_CONVENTIONAL = {
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "response_id": "gen_ai.response.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


def tracing_from_environment() -> "Tracing | None":
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        return Tracing()
    except ImportError:  # A cluster may set the variable for every program.
        log.warning("no spans are sent, since OpenTelemetry is missing; pip install 'thinkcap[otel]'")
        return None


class Tracing:
    def __init__(self) -> None:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
            os.environ.setdefault("OTEL_SERVICE_NAME", "thinkcap")
        self.provider = TracerProvider()  # It sends what is left when the process ends.
        self.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._api, self._headers = trace, TraceContextTextMapPropagator()
        self._tracer = self.provider.get_tracer("thinkcap")
        self._spans: dict[RequestContext, tuple[trace.Span, float]] = {}  # With the monotonic clock's zero.

    def begin(self, context: RequestContext) -> None:
        """The upstream's calls then name this span as their parent."""
        carried, sent = context.handle.headers, dict[str, str]()
        parent = self._headers.extract({name.lower(): value for name, value in carried.items()})
        name, zero = f"POST {context.route}", time.time() - time.monotonic()
        span = self._tracer.start_span(
            name, parent, self._api.SpanKind.SERVER, start_time=_nanoseconds(zero + context.handle.arrived)
        )
        self._headers.inject(sent, self._api.set_span_in_context(span))
        carried |= {name.title(): value for name, value in sent.items()}
        self._spans[context] = span, zero

    def end(self, context: RequestContext, facts: Json) -> None:
        """The inner spans are made only now, from the times that were noted, so that they cost a token nothing."""
        span, zero = self._spans.pop(context)
        parent = self._api.set_span_in_context(span)
        for name, began, ended in _phases(context):
            self._tracer.start_span(name, parent, start_time=_nanoseconds(zero + began)).end(_nanoseconds(zero + ended))
        plain = {name: value for name, value in facts.items() if isinstance(value, str | int | float)}
        span.set_attributes({_CONVENTIONAL.get(name, f"thinkcap.{name}"): value for name, value in plain.items()})
        if context.status >= 500:
            span.set_status(self._api.StatusCode.ERROR, facts.get("error"))
        span.end(_nanoseconds(zero + context.ended))


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


def _phases(context: RequestContext) -> Iterator[tuple[str, float, float]]:
    handle, reply = context.handle, context.reply
    if handle.leases or (reply and reply.began):
        yield "wait", handle.arrived, handle.leases[0].granted_at if handle.leases else context.ended
    if reply and reply.thought_began:
        yield "thought", reply.thought_began, reply.thought_ended
        was_cut = any(finish.report.closed_by not in (None, *OWN_ENDINGS) for finish in reply.finishes)
        if was_cut and reply.answer_began >= reply.thought_ended:
            yield "cut", reply.thought_ended, reply.answer_began
    if reply and reply.answer_began:
        yield "answer", reply.answer_began, context.ended
