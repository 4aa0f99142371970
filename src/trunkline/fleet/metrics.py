"""The replicas' metrics, summed under the same names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from trunkline.server.http.request_log import new_request_counter

_Series: TypeAlias = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels


class FleetMetrics(Collector):
    """Counters never fall: a replica's counts stay in the sums when it stops or restarts.

    The router counts requests itself. It refuses some, tries some on two replicas, and sends pins to all.
    """

    def __init__(self) -> None:
        self.requests = new_request_counter()
        self._families: dict[str, Metric] = {}
        self._counts: defaultdict[_Series, float] = defaultdict(float)
        self._last_counts: dict[str, dict[_Series, float]] = {}
        self._gauges: dict[_Series, float] = {}

    def render(self, pages: Sequence[tuple[str, str]]) -> bytes:
        """`pages` has the URL and the metrics of each replica that answered."""
        self._gauges = {}
        for url, page in pages:
            self._add(url, page)
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self.requests.collect()
        values = {**self._counts, **self._gauges}
        for family in self._families.values():
            summed = Metric(family.name, family.documentation, family.type)
            for sample in family.samples:
                series = sample.name, tuple(sample.labels.items())
                summed.add_sample(sample.name, sample.labels, values.get(series, 0))
            yield summed

    def _add(self, url: str, page: str) -> None:
        counts: dict[_Series, float] = {}
        own_names = {
            name for each in self.requests.describe() for name in (each.name, f"{each.name}_created")
        }
        for family in text_string_to_metric_families(page):
            if family.name in own_names:
                continue
            self._families[family.name] = family
            for sample in family.samples:
                series = sample.name, tuple(sample.labels.items())
                if family.type != "gauge":
                    counts[series] = sample.value
                elif sample.name.endswith("_created"):  # a time
                    self._gauges[series] = min(self._gauges.get(series, sample.value), sample.value)
                else:
                    self._gauges[series] = self._gauges.get(series, 0) + sample.value
        last = self._last_counts.get(url, {})
        has_restarted = any(value < last.get(series, 0) for series, value in counts.items())
        for series, value in counts.items():
            self._counts[series] += value - (0 if has_restarted else last.get(series, 0))
        self._last_counts[url] = counts
