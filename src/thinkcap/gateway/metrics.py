"""What the gateway counts, for Prometheus."""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from thinkcap.session.events import Finish

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_TOKEN_BUCKETS = (0, *(4**power for power in range(2, 9)))
_SECOND_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self.requests = Counter("thinkcap_requests", "Requests, by outcome.", ["route", "status"], registry=registry)
        self.open_requests = Gauge(
            "thinkcap_open_requests", "Requests being served.", registry=registry, multiprocess_mode="livesum"
        )
        self.added_latency = Histogram(
            "thinkcap_added_latency_seconds",
            "From a request's arrival to its first generating call.",
            buckets=_SECOND_BUCKETS,
            registry=registry,
        )
        self._reasoning_tokens = Histogram(
            "thinkcap_reasoning_tokens", "Reasoning tokens in a choice.", buckets=_TOKEN_BUCKETS, registry=registry
        )
        self._closes = Counter("thinkcap_closes", "Thoughts closed, by cause.", ["cause"], registry=registry)
        self._empty_answers = Counter("thinkcap_empty_answers", "Choices with no text or call.", registry=registry)

    def count(self, finish: Finish, answered: bool) -> None:
        self._reasoning_tokens.observe(finish.report.reasoning_tokens)
        if cause := finish.report.closed_by:
            self._closes.labels(cause).inc()
        if not answered:
            self._empty_answers.inc()

    def page(self) -> bytes:
        if SHARED_FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        of_all_workers = CollectorRegistry()
        multiprocess.MultiProcessCollector(of_all_workers)  # type: ignore[no-untyped-call]
        return generate_latest(of_all_workers)
