"""What the gateway counts, for Prometheus."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from thinkcap.chat.request import Json
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.writer import ResponseWriter

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
MOST_MODELS = 256  # Further names share one label, since some servers answer to any.

_TOKEN_BUCKETS = (0, *(4**power for power in range(2, 9)))
_SECOND_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_QUEUE_BUCKETS = (0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_REPLY_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_UPSTREAM_GAUGES = {
    "ready": "Whether it is answering.",
    "slots": "Requests that it runs at once, where that is known.",
    "running": "Choices that hold one of its slots.",
    "waiting": "Choices that wait for one.",
}


class _UpstreamStates(Collector):
    def __init__(self, upstreams: Sequence[Json]) -> None:
        self._upstreams = upstreams

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning in _UPSTREAM_GAUGES.items():
            gauge = GaugeMetricFamily(f"thinkcap_upstream_{name}", meaning, labels=["upstream"])
            for state in (state for state in self._upstreams if state[name] is not None):
                gauge.add_metric([state["upstream"]], state[name])
            yield gauge


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self._models: set[str] = set()
        self._series = cache(lambda metric, *labels: metric.labels(*labels))  # `labels` costs more than counting.
        self.open_requests = Gauge(
            "thinkcap_open_requests", "Requests being served.", registry=registry, multiprocess_mode="livesum"
        )
        counter = partial(Counter, labelnames=["key", "model"], namespace="thinkcap", registry=registry)
        histogram = partial(Histogram, labelnames=["key", "model"], namespace="thinkcap", registry=registry)
        self._requests = counter("requests", "Requests, by outcome.", labelnames=["route", "status", "key", "model"])
        self._closes = counter("closes", "Thoughts closed, by cause.", labelnames=["cause", "key", "model"])
        self._empty_answers = counter("empty_answers", "Choices with no text or call.")
        self._truncated_answers = counter("truncated_answers", "Choices that ran out of tokens.")
        self._upstream_calls = counter("upstream_calls", "Generating calls to an upstream.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished choices.")
        self._cached_tokens = counter("cached_tokens", "Those that the upstream found in its prefix cache.")
        self._completion_tokens = counter(
            "completion_tokens", "Tokens that finished choices generated, thought included."
        )
        self._trials = counter("trials", "Trial answers asked for.")
        self._trial_tokens = counter("trial_tokens", "Tokens spent on trial answers.")
        self._resumes = counter("resumes", "Times that a choice went on after an upstream's fault.")
        self._faults = counter("upstream_faults", "Faults that requests met.", labelnames=["upstream", "kind"])
        self._queue_seconds = histogram("queue_seconds", "The wait for an upstream's slot.", buckets=_QUEUE_BUCKETS)
        self._reasoning_tokens = histogram("reasoning_tokens", "Reasoning tokens in a choice.", buckets=_TOKEN_BUCKETS)
        self._duration = histogram(
            "request_duration_seconds", "From a generating request's arrival to its end.", buckets=_REPLY_BUCKETS
        )
        self._time_to_answer = histogram(
            "time_to_answer_seconds", "From a request's arrival to its answer's first token.", buckets=_REPLY_BUCKETS
        )
        self._added_latency = histogram(
            "added_latency_seconds", "From a request's arrival until it is ready for a slot.", buckets=_SECOND_BUCKETS
        )
        self._cut_pause = histogram(
            "cut_pause_seconds", "From a thought's last token to the first after its cut.", buckets=_SECOND_BUCKETS
        )

    def count(self, context: RequestContext) -> None:
        labels = context.key.name, self._label(context)
        self._series(self._requests, context.route if context.generates else "other", context.status, *labels).inc()
        for upstream, kind in context.handle.faults:
            self._series(self._faults, upstream, kind.name.lower()).inc()
        if context.handle.leases:
            self._series(self._duration, *labels).observe(context.ended - context.handle.arrived)
            self._series(self._queue_seconds, *labels).observe(context.handle.queued)
        if context.reply and context.reply.began:
            self._series(self._added_latency, *labels).observe(context.reply.began - context.handle.arrived)
            self._series(self._upstream_calls, *labels).inc(context.handle.calls)
            if context.reply.answer_began:
                self._series(self._time_to_answer, *labels).observe(context.reply.answer_began - context.handle.arrived)
            for seconds in context.handle.pauses:
                self._series(self._cut_pause, *labels).observe(seconds)
            self._count_choices(context.reply, labels)

    def page(self, upstreams: Sequence[Json]) -> bytes:
        """`upstreams` are their states now, as /ready gives them."""
        counted, now = self._registry, CollectorRegistry()
        if SHARED_FOLDER_VARIABLE in os.environ:
            multiprocess.MultiProcessCollector(counted := CollectorRegistry())  # type: ignore[no-untyped-call]
        now.register(_UpstreamStates(upstreams))
        # To Prometheus an empty label is no label, so it is left out for the reader's sake.
        return generate_latest(counted).replace(b'key="",', b"") + generate_latest(now)

    def _label(self, context: RequestContext) -> str:
        """A name counts as a model's once it has been served."""
        if context.model and context.reply and context.reply.finishes and len(self._models) < MOST_MODELS:
            self._models.add(context.model)
        return context.model if context.model and context.model in self._models else "other"

    def _count_choices(self, reply: ResponseWriter, labels: tuple[str, str]) -> None:
        for finish in reply.finishes:
            self._series(self._reasoning_tokens, *labels).observe(finish.report.reasoning_tokens)
            if cause := finish.report.closed_by:
                self._series(self._closes, cause, *labels).inc()
            counts = (
                (self._empty_answers, finish.choice not in reply.answered),
                (self._truncated_answers, finish.reason == "length"),
                (self._prompt_tokens, finish.prompt_tokens),
                (self._cached_tokens, finish.cached_tokens),
                (self._completion_tokens, finish.completion_tokens),
                (self._trials, finish.report.trials),
                (self._trial_tokens, finish.report.trial_tokens),
                (self._resumes, finish.report.resumes),
            )
            for counter, count in counts:
                series = self._series(counter, *labels)  # It is listed even while it is 0.
                if count:
                    series.inc(count)
