"""The `cache` object that every protocol's reply carries."""

from collections.abc import Sequence

from trunkline.frontend.generation import Generation
from trunkline.server.metrics import CACHE_SOURCES


def cache_body(generations: Sequence[Generation]) -> dict[str, int]:
    return {
        name: sum(getattr(generation.cache, name) for generation in generations)
        for name in (*CACHE_SOURCES, "pinned_tokens")
    }
