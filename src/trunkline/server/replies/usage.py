"""The `cache` and `speculation` objects that every protocol's reply has beside its `usage`."""

from collections.abc import Sequence
from typing import Any

from trunkline.frontend.generation import Generation
from trunkline.records import CACHE_SOURCES, CacheUsage, SpeculationCounts


def cache_and_speculation(generations: Sequence[Generation]) -> dict[str, Any]:
    speculation = sum((generation.speculation for generation in generations), SpeculationCounts())
    miss = next((generation.miss for generation in generations if generation.miss), None)
    return {
        "cache": cache_summary([generation.cache for generation in generations], miss),
        "speculation": {"steps": speculation.steps, "acceptance_length": speculation.acceptance_length},
    }


def cache_summary(usages: Sequence[CacheUsage], miss: dict[str, Any] | None) -> dict[str, Any]:
    sums = {name: sum(getattr(usage, name) for usage in usages) for name in (*CACHE_SOURCES, "pinned_tokens")}
    return {**sums, "miss": miss}
