"""What a tenant's requests have lately got from the cache."""

import secrets
import time
from collections import Counter, deque
from typing import Any, NamedTuple

from trunkline.frontend.generation import Generation
from trunkline.messages import EXCERPT_TOKENS
from trunkline.records import CACHE_SOURCES, CacheUsage, Tokens

PERIOD_SECONDS = 2
KEPT_SECONDS = 1800
RECENT_REQUESTS = 40


class JournalEntry(NamedTuple):
    number: int  # counts the tenant's requests
    time: float  # on the monotonic clock
    prompt_tokens: int
    cache: CacheUsage
    miss: dict[str, Any] | None
    first_token_ms: int
    quote: Tokens  # of what was new in the prompt, or else of its opening
    before: Tokens  # what leads up to the quote, whose first character may begin there
    goes_on: bool  # whether the prompt does, after the quote


class Journal:
    def __init__(self) -> None:
        self.recent: deque[JournalEntry] = deque(maxlen=RECENT_REQUESTS)
        # Each period in which there were requests: its start, and their sums.
        self.periods: deque[tuple[float, Counter[str]]] = deque(maxlen=KEPT_SECONDS // PERIOD_SECONDS)
        self.epoch = secrets.token_hex(8)  # changes at each flush, so that the dashboard drops its text
        self._requests = 0

    def erase_text(self) -> None:
        self.recent.clear()
        self.epoch = secrets.token_hex(8)

    def add(self, generation: Generation) -> None:
        now, prompt, cache = time.monotonic(), generation.prompt, generation.cache
        first_token_ms = round(1000 * (now - generation.submitted_at))
        start = 0 if cache.cached_tokens == len(prompt) - 1 else cache.cached_tokens
        end = start + EXCERPT_TOKENS
        kept = prompt if generation.request.options.cache_prompt else prompt[:0]
        self._requests += 1
        self.recent.append(
            JournalEntry(
                number=self._requests,
                time=now,
                prompt_tokens=len(prompt),
                cache=cache,
                miss=generation.miss,
                first_token_ms=first_token_ms,
                quote=kept[start:end],
                before=kept[max(0, start - EXCERPT_TOKENS) : start],
                goes_on=end < len(kept),
            )
        )
        if not self.periods or now >= self.periods[-1][0] + PERIOD_SECONDS:
            self.periods.append((now - now % PERIOD_SECONDS, Counter()))
        self.periods[-1][1].update(
            {source: getattr(cache, source) for source in CACHE_SOURCES},
            requests=1,
            computed=len(prompt) - cache.cached_tokens,
            first_token_ms=first_token_ms,
        )
