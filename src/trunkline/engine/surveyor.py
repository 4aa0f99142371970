"""Draws tenants' trees for the dashboard, in a small share of the time between steps."""

import time
from collections import defaultdict

from trunkline.cache.outline import Drawing, draw
from trunkline.cache.tree import Node
from trunkline.messages import Peek, Peeked, Survey, Surveyed
from trunkline.scheduler.scheduler import Scheduler

_SHARE = 0.05  # of the time since the last slice
_SLICE_SECONDS = (0.0005, 0.01)  # the least and the most


class Surveyor:
    """One tenant's tree is drawn at a time, and one drawing answers everybody who waits for it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._askers: defaultdict[str, list[int]] = defaultdict(list)  # the first tenant's is being drawn
        self._drawing: Drawing | None = None
        self._ends: dict[str, dict[int, Node]] = {}  # of the blocks in each tenant's latest outline
        self._paused_at = 0.0

    def ask(self, survey: Survey) -> None:
        self._askers[survey.tenant].append(survey.request_id)

    def peek(self, peek: Peek) -> Peeked:
        node = self._ends.get(peek.tenant, {}).get(peek.block)
        return Peeked(peek.request_id, (node.namespace, node.prefix()) if node else None)

    def flush(self, tenant: str) -> None:
        self._ends.pop(tenant, None)
        if tenant == next(iter(self._askers), None):
            self._drawing = None

    def advance(self) -> bool:
        """Draws a slice, and says whether there was one."""
        if not self._askers:
            return False
        tenant, now = next(iter(self._askers)), time.perf_counter()
        least, most = _SLICE_SECONDS
        deadline = now + max(least, min(_SHARE * (now - self._paused_at), most))
        self._drawing = self._drawing or draw(self._roots(tenant))
        try:
            next(self._drawing)
            while time.perf_counter() < deadline:
                next(self._drawing)
        except StopIteration as finished:
            outline, self._ends[tenant] = finished.value
            askers = self._askers.pop(tenant)
            self._scheduler.events += [Surveyed(request_id, outline) for request_id in askers]
            self._drawing = None
        self._paused_at = time.perf_counter()
        return True

    def _roots(self, tenant: str) -> list[Node]:
        requests = self._scheduler.requests.values()
        unkept = {request.namespace for request in requests if not request.submit.use_cache}
        return [root for root in self._scheduler.cache.tree.roots_of(tenant) if root.namespace not in unkept]
