"""The eviction policies, by the names that `--eviction` takes."""

from collections.abc import Callable

from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.eviction.interface import Lru, Policy

POLICIES: dict[str, Callable[[], Policy]] = {"adaptive": Adaptive, "lru": Lru}
