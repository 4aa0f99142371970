"""What a tenant's requests have lately got from the cache."""

import time
from collections import Counter, deque
from typing import Any, NamedTuple

from trunkline.frontend.generation import Generation
from trunkline.messages import EXCERPT_TOKENS
from trunkline.records import CACHE_SOURCES, CacheUsage, Tokens

PERIOD_SECONDS = 2
KEPT_SECONDS = 1800
_RECENT_REQUESTS = 40


class Entry(NamedTuple):
    time: float  # on the monotonic clock
    prompt_tokens: int
    cache: CacheUsage
    miss: dict[str, Any] | None
    first_token_ms: int
    quote: Tokens  # of what was new in the prompt, or else of its opening


class Journal:
    def __init__(self) -> None:
        self.recent: deque[Entry] = deque(maxlen=_RECENT_REQUESTS)
        # Each period in which there were requests: its start, and their sums.
        self.periods: deque[tuple[float, Counter[str]]] = deque(maxlen=KEPT_SECONDS // PERIOD_SECONDS)

    def add(self, generation: Generation, submitted_at: float) -> None:
        now, prompt, cache = time.monotonic(), generation.prompt, generation.cache
        first_token_ms = round(1000 * (now - submitted_at))
        start = 0 if cache.cached_tokens == len(prompt) - 1 else cache.cached_tokens
        quote = prompt[start : start + EXCERPT_TOKENS if generation.request.options.cache_prompt else start]
        self.recent.append(Entry(now, len(prompt), cache, generation.miss, first_token_ms, quote))
        if not self.periods or now >= self.periods[-1][0] + PERIOD_SECONDS:
            self.periods.append((now - now % PERIOD_SECONDS, Counter()))
        self.periods[-1][1].update(
            {source: getattr(cache, source) for source in CACHE_SOURCES},
            requests=1,
            computed=len(prompt) - cache.cached_tokens,
            first_token_ms=first_token_ms,
        )
