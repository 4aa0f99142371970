"""Prometheus metrics."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline.frontend.generation import Generation
from trunkline.messages import MissReason
from trunkline.records import CACHE_SOURCES
from trunkline.server.http.request_log import new_request_counter
from trunkline.server.models.served import ServedModels

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# Each has its name, its meaning and its field of `Stats`.
_ENGINE_COUNTERS = (
    ("prefill_tokens", "Prompt tokens that went through the model.", "prefill_tokens"),
    ("preemptions", "Times that a request gave way to an older or a shorter one.", "preemptions"),
    ("speculation_steps", "Drafts verified.", "verified_steps"),
    ("speculation_tokens", "Tokens that those steps produced.", "verified_tokens"),
)
_ENGINE_GAUGES = (
    ("requests_running", "Requests being computed.", "running"),
    ("requests_waiting", "Requests in the queue.", "waiting"),
    ("cache_locked_tokens", "Tokens held by live requests.", "locked_tokens"),
    ("cache_pinned_tokens", "Tokens held by pins.", "pinned_tokens"),
)


class Metrics(Collector):
    def __init__(self, models: ServedModels) -> None:
        self._models = models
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
        """Reads the engines' latest reports when scraped, so that a step pays nothing for it."""
        models, engines = self._models.language_models, self._models.engines
        for name, meaning, stat in _ENGINE_COUNTERS:
            yield CounterMetricFamily(
                f"trunkline_{name}", meaning, sum(model.total(stat) for model in models)
            )
        stats, infos = [each.dispatcher.stats for each in engines], [each.info for each in engines]
        for name, meaning, stat in _ENGINE_GAUGES:
            yield GaugeMetricFamily(f"trunkline_{name}", meaning, _sum_of(stat, stats))
        for name, meaning, records, device, host in (
            ("cache_used_tokens", "Tokens in each tier.", stats, "device_tokens", "host_tokens"),
            ("cache_capacity_tokens", "Room in each tier.", infos, "cache_tokens", "host_cache_tokens"),
        ):
            family = GaugeMetricFamily(f"trunkline_{name}", meaning, labels=["tier"])
            family.add_metric(["device"], _sum_of(device, records))
            family.add_metric(["host"], _sum_of(host, records))
            yield family
        yield from self._collect_loads()

    def _collect_loads(self) -> Iterator[Metric]:
        loaded = GaugeMetricFamily(
            "trunkline_model_loaded", "1 while a model is in memory.", labels=["model"]
        )
        loads = CounterMetricFamily("trunkline_model_loads", "Times that it was loaded.", labels=["model"])
        for name, model in self._models.by_name().items():
            loaded.add_metric([name], bool(model and model.is_running))
            loads.add_metric([name], self._models.pool.loads[name])
        yield from (loaded, loads)


def _sum_of(field: str, records: Iterable[object]) -> int:
    return sum(getattr(record, field) for record in records)
