"""What /metrics shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from launcher.engine.loop import Loop

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.open_requests = Gauge("ggufrun_open_requests", "Requests with a place in the queue", registry=registry)
        self.prompt_tokens = Counter("ggufrun_prompt_tokens", "Prompt tokens, for each choice", registry=registry)
        self.generated_tokens = Counter("ggufrun_generated_tokens", "Tokens generated", registry=registry)
        self.first_token = Histogram(
            "ggufrun_first_token_seconds", "From a request to its first token", registry=registry, buckets=_SECONDS
        )
        self._requests = Counter("ggufrun_requests", "Requests ended", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "ggufrun_request_seconds", "From a request to its end", ["route"], registry=registry, buckets=_SECONDS
        )

    def watch(self, loop: Loop) -> None:
        self.registry.register(_Engine(loop))

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)


class _Engine(Collector):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def collect(self) -> Iterator[Metric]:
        counts = self._loop.counts()
        yield GaugeMetricFamily("ggufrun_cache_pages", "Pages of the KV cache", counts.pages)
        yield GaugeMetricFamily("ggufrun_cache_pages_used", "Pages that running sequences hold", counts.pages_used)
        yield GaugeMetricFamily("ggufrun_running_sequences", "Sequences in the batch", counts.running)
        yield GaugeMetricFamily("ggufrun_waiting_sequences", "Sequences that wait to be scheduled", counts.waiting)
        yield CounterMetricFamily(
            "ggufrun_cached_tokens", "Prompt tokens found in the prefix cache", counts.cached_tokens
        )
        yield CounterMetricFamily("ggufrun_drafted_tokens", "Draft tokens of speculative decoding", counts.drafted)
        yield CounterMetricFamily("ggufrun_accepted_tokens", "Draft tokens that were accepted", counts.accepted)
