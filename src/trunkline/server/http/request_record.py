"""What is known of one HTTP request, for its log line. It holds no key, and no prompt's or reply's text."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from trunkline.records import CACHE_SOURCES, CacheUsage

_KEY = "trunkline.record"


@dataclass(slots=True)
class RequestRecord:
    """A route adds what it knows, as in `call.record.prompt_tokens = 12`. What stays None is not logged."""

    arrival_time: float = field(default_factory=time.monotonic)
    model: str | None = None
    prompt_tokens: int | None = None
    cached_by_source: Counter[str] | None = None
    output_tokens: int | None = None
    first_token_time: float | None = None
    end_time: float = 0.0
    miss: str | None = None  # its reason
    miss_at_token: int | None = None
    miss_in: str | None = None  # a path in the body, such as messages[2]
    error: str | None = None  # its kind, and never its message, which may quote the request
    param: str | None = None  # the field at fault
    is_server_fault: bool = False

    def add_generation(self, prompt_tokens: int, cache: CacheUsage, output_tokens: int) -> None:
        self.prompt_tokens = (self.prompt_tokens or 0) + prompt_tokens
        self.output_tokens = (self.output_tokens or 0) + output_tokens
        self.cached_by_source = self.cached_by_source or Counter()
        for source in CACHE_SOURCES:
            if tokens := getattr(cache, source):
                self.cached_by_source[source] += tokens

    def fields(self) -> dict[str, Any]:
        cached = self.cached_by_source
        return {
            "model": self.model,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": None if cached is None else cached.total(),
            **{f"cached_{source}": tokens for source, tokens in (cached or {}).items()},
            "output_tokens": self.output_tokens,
            "first_token_ms": self.first_token_time and self._milliseconds_until(self.first_token_time),
            "duration_ms": self._milliseconds_until(self.end_time),
            "miss": self.miss,
            "miss_at_token": self.miss_at_token,
            "miss_in": self.miss_in,
            "error": self.error,
            "param": self.param,
        }

    def _milliseconds_until(self, moment: float) -> float:
        return round(1000 * (moment - self.arrival_time), 1)


def record_of(scope: Scope) -> RequestRecord:
    if _KEY not in scope:
        scope[_KEY] = RequestRecord()
    record: RequestRecord = scope[_KEY]
    return record
