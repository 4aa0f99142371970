"""Prometheus metrics."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline.frontend.generation import Generation
from trunkline.frontend.startup import Frontend
from trunkline.messages import MissReason
from trunkline.records import CACHE_SOURCES
from trunkline.server.http.request_log import new_request_counter

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._registry = CollectorRegistry()
        self._registry.register(self)
        counter = partial(Counter, namespace="trunkline", registry=self._registry)
        timer = partial(Histogram, namespace="trunkline", registry=self._registry, buckets=_SECONDS)
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, once for each request.")
        cached = counter("cached_tokens", "Prompt tokens that were reused.", ["source"])
        self._cached_tokens = {source: cached.labels(source) for source in CACHE_SOURCES}
        misses = counter("misses", "Prompts that did not simply extend what was cached.", ["reason"])
        self._misses = {reason: misses.labels(reason) for reason in get_args(MissReason)}
        self.requests = new_request_counter()
        self._registry.register(self.requests)
        self.output_tokens = counter("generation_tokens", "Tokens generated.")
        self.first_token = timer(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.between_tokens = timer("time_between_tokens_seconds", "From one token of a choice to the next.")

    def count_prompt(self, generation: Generation) -> None:
        self._prompt_tokens.inc(len(generation.prompt))
        for source, counter in self._cached_tokens.items():
            counter.inc(getattr(generation.cache, source))
        if generation.miss and generation.job.reports_miss:
            self._misses[generation.miss["reason"]].inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Reads the engine's latest report when scraped, so that a step pays nothing for it."""
        dispatcher, info = self._frontend.dispatcher, self._frontend.info
        stats = dispatcher.stats
        for name, meaning, value in (
            ("prefill_tokens", "Prompt tokens that went through the model.", stats.prefill_tokens),
            ("preemptions", "Times that a request gave way to an older or a shorter one.", stats.preemptions),
            ("speculation_steps", "Drafts verified.", stats.speculation.steps),
            ("speculation_tokens", "Tokens that those steps produced.", stats.speculation.tokens),
        ):
            yield CounterMetricFamily(f"trunkline_{name}", meaning, value)
        for name, meaning, value in (
            ("requests_running", "Requests being computed.", stats.running),
            ("requests_waiting", "Requests in the queue.", stats.waiting),
            ("cache_locked_tokens", "Tokens held by live requests.", stats.locked_tokens),
            ("cache_pinned_tokens", "Tokens held by pins.", stats.pinned_tokens),
        ):
            yield GaugeMetricFamily(f"trunkline_{name}", meaning, value)
        for name, meaning, device, host in (
            ("cache_used_tokens", "Tokens in each tier.", stats.device_tokens, stats.host_tokens),
            ("cache_capacity_tokens", "Room in each tier.", info.cache_tokens, info.host_cache_tokens),
        ):
            family = GaugeMetricFamily(f"trunkline_{name}", meaning, labels=["tier"])
            family.add_metric(["device"], device)
            family.add_metric(["host"], host)
            yield family
