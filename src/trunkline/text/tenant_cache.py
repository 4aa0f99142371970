"""A bounded cache for work on a tenant's text, which a flush erases."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from trunkline.records import Namespace

_V = TypeVar("_V")
_MAX_ENTRIES = 2**16  # a flush scans them all, while streams wait


class TenantCache(Generic[_V]):
    """A thread-safe LRU. Namespaces share no entries, or a fast reply would reveal what another has sent."""

    def __init__(self, max_size: int, size_of: Callable[[_V], int] = lambda _: 1) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[tuple[Namespace, Hashable], _V] = LRUCache(max_size, size_of)

    def get(self, namespace: Namespace, key: Hashable) -> _V | None:
        with self._lock:
            return self._entries.get((namespace, key))

    def put(self, namespace: Namespace, key: Hashable, value: _V) -> None:
        with self._lock:
            if self._entries.getsizeof(value) <= self._entries.maxsize:
                self._entries[namespace, key] = value
            if len(self._entries) > _MAX_ENTRIES:
                self._entries.popitem()

    def forget(self, tenant: str) -> None:
        with self._lock:
            for key in [key for key in self._entries if key[0].tenant == tenant]:
                del self._entries[key]
