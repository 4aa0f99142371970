"""Plays a trace through the real tree and eviction policy, with no model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from trunkline.bench.simulate_trace import TracedPrompt
from trunkline.cache.eviction.policies import POLICIES
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import ReuseRecord
from trunkline.errors import StartupError
from trunkline.records import Namespace

_MAX_CACHE_TOKENS = 2**31 - 1
_PAGE_SIZE = 16  # has no bearing on the hit rate


@dataclass(frozen=True)
class SimulationOutcome:
    cache_tokens: int
    hit_rate: float
    cached_tokens: int
    oversized_requests: int  # longer than the cache


def parse_tokens(text: str) -> int:
    """Tokens in a count such as `1M`, `2.5m`, `500k` or `1,000,000`. The units are powers of 1000."""
    match = re.fullmatch(r"((?:\d{1,3}(?:[,_]\d{3})+|\d+)(?:\.\d+)?)\s*([kmg]?)", text.strip().lower())
    if match is None:
        raise StartupError(f"--cache-tokens takes a count such as 1M, 500k or 1,000,000, not {text!r}")
    count = Decimal(match[1].replace(",", "")) * 1000 ** " kmg".index(match[2] or " ")
    if not 1 <= count <= _MAX_CACHE_TOKENS or count % 1:
        raise StartupError(
            f"--cache-tokens must be a whole number from 1 to {_MAX_CACHE_TOKENS:,}, not {text}"
        )
    return int(count)


def replay(
    prompts: Iterable[TracedPrompt], total_tokens: int, cache_tokens: int, eviction: str
) -> SimulationOutcome:
    """Serves one request at a time. One too long for the cache is a miss: a server would refuse it."""
    # Room that the trace could never fill would only cost memory.
    room = min(cache_tokens, total_tokens)
    cache = PrefixCache(POLICIES[eviction](), lambda: 0.0, device_tokens=room, page_size=_PAGE_SIZE)
    reuse, oversized = ReuseRecord(), 0
    for prompt in prompts:
        if prompt.length > cache_tokens:
            oversized += 1
        elif prompt.length:
            path = cache.acquire(Namespace(), prompt.tokens(), reuse)
            assert path is not None
            path.advance(prompt.length)
            cache.release(path)
    return SimulationOutcome(cache_tokens, reuse.device / total_tokens, reuse.device, oversized)
