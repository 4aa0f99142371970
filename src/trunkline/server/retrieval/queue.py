"""Bounds the embedding and rerank requests that each tenant has open, and the text that they hold."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from trunkline.retrieval.slicing import Job
from trunkline.server.http.body import MAX_HELD_BYTES

_RETRY_SOON = {"Retry-After": "1"}


class RetrievalQueue:
    """A request counts once, however many texts it has: clients send a thousand at a time."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._requests: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        tenant, size_bytes = job.tenant, sum(len(item.text) for item in job.items)
        if self._requests[tenant] >= self._max_requests:
            raise HTTPException(
                429, f"the queue of {self._max_requests} waiting requests is full", _RETRY_SOON
            )
        if self._bytes[tenant] + size_bytes > MAX_HELD_BYTES:
            raise HTTPException(429, f"over {MAX_HELD_BYTES >> 20} MiB of texts are waiting", _RETRY_SOON)
        self._requests[tenant] += 1
        self._bytes[tenant] += size_bytes
        try:
            yield
        finally:
            self._requests[tenant] -= 1
            self._bytes[tenant] -= size_bytes
