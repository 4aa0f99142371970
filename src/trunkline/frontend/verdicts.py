"""Remembers which grammars have passed their rehearsal, which can take a process of its own."""

import hashlib
import threading

from cachetools import LRUCache

from trunkline.records import Namespace
from trunkline.text.grammar.dry_run import find_problem

_KEPT = 256


class Verdicts:
    """Safe from any thread. By namespace, or a quick answer would show that another has sent the schema."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passed: LRUCache[tuple[Namespace | None, bytes], bool] = LRUCache(_KEPT)

    def find_problem(self, grammar: str, namespace: Namespace | None) -> str:
        """Empty if there is none. Without a namespace, nothing is remembered; nor is a refusal."""
        key = namespace, hashlib.sha256(grammar.encode()).digest()
        with self._lock:
            if self._passed.get(key):
                return ""
        problem = find_problem(grammar)
        if namespace is not None and not problem:
            with self._lock:
                self._passed[key] = True
        return problem

    def forget(self, tenant: str) -> None:
        with self._lock:
            for key in [key for key in self._passed if key[0] and key[0].tenant == tenant]:
                del self._passed[key]
