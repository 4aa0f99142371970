"""The objects that every protocol's reply carries beside its `usage`."""

from collections.abc import Sequence
from typing import Any

from trunkline.frontend.generation import Generation
from trunkline.records import Speculation
from trunkline.server.metrics import CACHE_SOURCES


def beside_usage(generations: Sequence[Generation]) -> dict[str, Any]:
    speculation = sum((generation.speculation for generation in generations), Speculation())
    return {
        "cache": {
            name: sum(getattr(generation.cache, name) for generation in generations)
            for name in (*CACHE_SOURCES, "pinned_tokens")
        },
        "speculation": {"steps": speculation.steps, "acceptance_length": speculation.acceptance_length},
    }
