"""Takes snapshots of tenants' trees for the dashboard, in a small share of the time between steps."""

import time
from collections import Counter, defaultdict

from cachetools import LRUCache

from trunkline.cache.snapshot import SnapshotIndex, SnapshotInProgress, take_snapshot
from trunkline.cache.tree import Node
from trunkline.messages import LookUpPrefix, PrefixFound, SnapshotTaken, TakeSnapshot
from trunkline.records import Namespace, Tokens
from trunkline.scheduler.scheduler import Scheduler

_SHARE = 0.05  # of the time since the last slice
_SLICE_SECONDS = (0.0005, 0.01)  # the least and the most
_KEPT_PREFIXES = 16  # for each tenant


class TreeSnapshots:
    """One tenant's snapshot is taken at a time, and it answers everybody who waits for it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._askers: defaultdict[str, list[int]] = defaultdict(list)  # the first tenant's is in progress
        self._hidden: set[Node] = set()  # from that snapshot
        self._in_progress: SnapshotInProgress | None = None
        self._latest: dict[str, SnapshotIndex] = {}  # each tenant's latest
        # By digest, since a block that the user has selected may be missing from the next snapshot.
        self._looked_up: dict[str, LRUCache[int, tuple[Namespace, Tokens]]] = {}
        self._paused_at = 0.0

    def ask(self, command: TakeSnapshot) -> None:
        self._askers[command.tenant].append(command.request_id)

    def look_up(self, command: LookUpPrefix) -> PrefixFound:
        index = self._latest.get(command.tenant, SnapshotIndex([]))
        known = self._looked_up.setdefault(command.tenant, LRUCache(_KEPT_PREFIXES))
        block, prefix = index.find(command.digest, command.length), known.pop(command.digest, None)
        if block and not prefix:
            prefix = index.prefix(block, command.length)
        if not prefix or self._scheduler.cache.tree.match(*prefix).length != command.length:
            return PrefixFound(command.request_id, None)
        known[command.digest] = prefix
        return PrefixFound(command.request_id, prefix, block.id if block else None)

    def forget(self, tenant: str) -> None:
        self._latest.pop(tenant, None)
        self._looked_up.pop(tenant, None)
        if tenant == next(iter(self._askers), None):
            self._in_progress, self._hidden = None, set()

    def advance(self) -> bool:
        """Works on a snapshot for one slice of time, and says whether there was one."""
        if not self._askers:
            return False
        tenant, now = next(iter(self._askers)), time.perf_counter()
        least, most = _SLICE_SECONDS
        deadline = now + max(least, min(_SHARE * (now - self._paused_at), most))
        self._hidden |= self._flushed_nodes()  # at each slice, since a flushed request may be admitted late
        self._in_progress = self._in_progress or take_snapshot(self._roots(tenant), self._hidden)
        try:
            next(self._in_progress)
            while time.perf_counter() < deadline:
                next(self._in_progress)
        except StopIteration as finished:
            snapshot, self._latest[tenant] = finished.value
            askers = self._askers.pop(tenant)
            self._scheduler.events += [SnapshotTaken(request_id, snapshot) for request_id in askers]
            self._in_progress, self._hidden = None, set()
        self._paused_at = time.perf_counter()
        return True

    def _roots(self, tenant: str) -> list[Node]:
        requests = self._scheduler.requests.values()
        private = {request.namespace for request in requests if not request.submit.use_cache}
        roots = self._scheduler.cache.tree.roots_of(tenant).values()
        return [root for root in roots if root.namespace not in private]

    def _flushed_nodes(self) -> set[Node]:
        """The nodes that are in the tree only until requests from before a flush have ended."""
        cache = self._scheduler.cache
        flushed = (path for path in cache.paths if not cache.epochs.is_current(path))
        holders = Counter(node for path in flushed for node in path.tip.upwards())
        return {node for node, count in holders.items() if count == node.holders and not node.pins}
