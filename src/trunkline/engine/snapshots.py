"""Draws tenants' trees for the dashboard, in a small share of the time between steps."""

import time
from collections import Counter, defaultdict

from trunkline.cache.snapshot import SnapshotIndex, SnapshotInProgress, take_snapshot
from trunkline.cache.tree import Node
from trunkline.messages import LookUpPrefix, PrefixFound, SnapshotTaken, TakeSnapshot
from trunkline.records import Namespace, Tokens
from trunkline.scheduler.scheduler import Scheduler

_SHARE = 0.05  # of the time since the last slice
_SLICE_SECONDS = (0.0005, 0.01)  # the least and the most
_KEPT_PREFIXES = 16  # for each tenant


class TreeSnapshots:
    """One tenant's tree is drawn at a time, and one drawing answers everybody who waits for it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._askers: defaultdict[str, list[int]] = defaultdict(list)  # the first tenant's is being drawn
        self._drawing: SnapshotInProgress | None = None
        self._pictures: dict[str, SnapshotIndex] = {}  # each tenant's latest
        # By digest, the least recent first. A selected block may drop out of a crowded picture.
        self._peeked: defaultdict[str, dict[int, tuple[Namespace, Tokens]]] = defaultdict(dict)
        self._paused_at = 0.0

    def ask(self, survey: TakeSnapshot) -> None:
        self._askers[survey.tenant].append(survey.request_id)

    def peek(self, peek: LookUpPrefix) -> PrefixFound:
        picture, peeked = self._pictures.get(peek.tenant, SnapshotIndex([])), self._peeked[peek.tenant]
        block, prefix = picture.find(peek.digest, peek.length), peeked.pop(peek.digest, None)
        if block and not prefix:
            prefix = picture.prefix(block, peek.length)
        if not prefix or self._scheduler.cache.tree.match(*prefix).length != peek.length:
            return PrefixFound(peek.request_id, None)
        peeked[peek.digest] = prefix
        if len(peeked) > _KEPT_PREFIXES:
            del peeked[next(iter(peeked))]
        return PrefixFound(peek.request_id, prefix, block.id if block else None)

    def flush(self, tenant: str) -> None:
        self._pictures.pop(tenant, None)
        self._peeked.pop(tenant, None)
        if tenant == next(iter(self._askers), None):
            self._drawing = None

    def advance(self) -> bool:
        """Draws a slice, and says whether there was one."""
        if not self._askers:
            return False
        tenant, now = next(iter(self._askers)), time.perf_counter()
        least, most = _SLICE_SECONDS
        deadline = now + max(least, min(_SHARE * (now - self._paused_at), most))
        self._drawing = self._drawing or take_snapshot(self._roots(tenant), self._flushed_nodes())
        try:
            next(self._drawing)
            while time.perf_counter() < deadline:
                next(self._drawing)
        except StopIteration as finished:
            outline, self._pictures[tenant] = finished.value
            askers = self._askers.pop(tenant)
            self._scheduler.events += [SnapshotTaken(request_id, outline) for request_id in askers]
            self._drawing = None
        self._paused_at = time.perf_counter()
        return True

    def _roots(self, tenant: str) -> list[Node]:
        requests = self._scheduler.requests.values()
        unkept = {request.namespace for request in requests if not request.submit.use_cache}
        return [root for root in self._scheduler.cache.tree.roots_of(tenant) if root.namespace not in unkept]

    def _flushed_nodes(self) -> set[Node]:
        """Those that are in the tree only until the requests that a flush found running have ended."""
        paths = self._scheduler.cache.paths
        holders = Counter(node for path in paths if not path.keep for node in path.tip.upwards())
        return {node for node, count in holders.items() if count == node.holders and not node.pins}
