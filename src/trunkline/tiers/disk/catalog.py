"""Which segments the disk holds, and which goes next. In memory, so that a look-up never waits for I/O."""

import bisect
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trunkline.records import CHECKPOINT
from trunkline.tiers.segments import ID_BYTES, Segment, owner_of
from trunkline.tiers.stored_paths import SegmentMatch

_BLOCK_BYTES = 4096
_CHECKPOINT_ID = array("i", [CHECKPOINT]).tobytes()
_INDEX_ROW_BYTES = 1024
_COMPARED_SIBLINGS = 64  # in finding the most recent of those that begin alike


def footprint(file_bytes: int) -> int:
    """What a segment is charged: its file in whole blocks, and its row in the index."""
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES + _INDEX_ROW_BYTES


@dataclass(slots=True, eq=False)
class CatalogEntry:
    segment: Segment
    owner: bytes  # stands for the tenant
    file_bytes: int
    used: int = 0  # a logical clock


class Stray(NamedTuple):
    """A payload that the index does not list. Its parent is known only once a prompt arrives at its key."""

    ids: bytes  # empty if the file could not be read
    file_bytes: int


def _ids(entry: CatalogEntry) -> bytes:
    return entry.segment.ids


class Catalog:
    """A forest of segments, for any thread. Implements `SegmentStore`.

    Every entry's parent is listed too, and no entry is a prefix of its sibling.
    """

    def __init__(self) -> None:
        self.used_bytes = 0
        self.lock = threading.RLock()
        self._entries: dict[bytes, CatalogEntry] = {}
        # Least recently used first. One that serves a pin leaves when its turn comes, until it is unpinned.
        self._eviction_order: OrderedDict[bytes, CatalogEntry] = OrderedDict()
        self._children: dict[bytes, list[CatalogEntry]] = {}  # sorted by ids: the best match is a neighbour
        self._pinned: dict[bytes, set[bytes]] = {}  # the ids of the pins' segments, stored or not, by parent
        self._strays: dict[bytes, dict[bytes, Stray]] = {}  # by first id, and then by key
        self._changed: set[bytes] = set()
        self._clock = 0

    def restore(self, entries: list[CatalogEntry]) -> None:
        """Starts again from an index's rows, leaving out those whose ancestors are missing."""
        reachable: dict[bytes, CatalogEntry] = {}
        for entry in sorted(entries, key=lambda entry: entry.segment.start):
            if entry.segment.start == 0 or entry.segment.parent in reachable:
                reachable[entry.segment.key] = entry
        for entry in reversed(reachable.values()):  # the index records a use only at the path's end
            if parent := reachable.get(entry.segment.parent):
                parent.used = max(parent.used, entry.used)
        with self.lock:
            self._entries.clear()
            self._eviction_order.clear()
            self._children.clear()
            self._strays.clear()
            self.used_bytes = 0
            for entry in sorted(reachable.values(), key=lambda entry: (entry.used, -entry.segment.start)):
                self._link(entry)
                self._clock = entry.used

    def get(self, segment: Segment) -> CatalogEntry | None:
        return self._entries.get(segment.key)

    def covering(self, segment: Segment) -> CatalogEntry | None:
        """The entry of that segment, or of a longer one that begins with it."""
        with self.lock:
            return self._first_beginning_with(segment.parent, segment.ids)

    def entries(self) -> list[CatalogEntry]:
        with self.lock:
            return list(self._entries.values())

    def keys(self) -> set[bytes]:
        """The keys of all files that are to stay, listed or stray."""
        with self.lock:
            return set(self._entries).union(*self._strays.values())

    def add_stray(self, key: bytes, stray: Stray) -> None:
        with self.lock:
            self._strays.setdefault(stray.ids[:ID_BYTES], {})[key] = stray
            self.used_bytes += footprint(stray.file_bytes)

    def drop_strays(self) -> None:
        with self.lock:
            while self._strays:
                self._evict_stray()

    def take_changes(self) -> dict[bytes, CatalogEntry | None]:
        """The keys added, used or removed since the last call."""
        with self.lock:
            changed, self._changed = self._changed, set()
            return {key: self._entries.get(key) for key in changed}

    def match(self, tenant: str, wanted: Iterable[Segment]) -> list[SegmentMatch]:
        """Strays on the path are adopted."""
        path = []
        with self.lock:
            for segment in wanted:
                if self._strays:
                    self._adopt_siblings(segment, owner_of(tenant))
                if (match := self._closest(segment)) is None:
                    break
                path.append(match)
                if match.segment.key != segment.key:
                    break
        return path

    def children_of(self, tenant: str, parent: bytes, opening: bytes) -> list[bytes]:
        """Most recently used first."""
        with self.lock:
            siblings = self._children.get(parent, [])
            index = bisect.bisect_left(siblings, opening, key=_ids)
            near = siblings[index : index + _COMPARED_SIBLINGS]
        near.sort(key=lambda entry: -entry.used)
        return [_ids(entry) for entry in near if _ids(entry).startswith(opening)]

    def checkpoint_hints(self, tenant: str, segments: list[Segment], size: int) -> Iterator[int]:
        for segment in reversed(segments):
            with self.lock:
                siblings = self._children.get(segment.parent, [])
                if len(siblings) == 1 and _CHECKPOINT_ID not in _ids(siblings[0]):
                    continue
                lengths = [
                    length
                    for length in reversed(range(segment.length))
                    if self._first_beginning_with(
                        segment.parent, segment.ids[: length * ID_BYTES] + _CHECKPOINT_ID
                    )
                ]
            yield from (segment.start + length for length in lengths)

    def touch(self, key: bytes) -> None:
        """Counts a use of a segment and its ancestors, which are left the more recent."""
        with self.lock:
            self._clock += 1
            self._changed.add(key)
            while entry := self._entries.get(key):
                entry.used = self._clock
                if key in self._eviction_order:
                    self._eviction_order.move_to_end(key)
                key = entry.segment.parent

    def add(self, entry: CatalogEntry) -> bool:
        """Replaces the sibling that `entry` extends, if any. False if its parent has gone meanwhile."""
        with self.lock:
            segment = entry.segment
            self._changed.add(segment.key)
            self._take_stray(segment.ids[:ID_BYTES], segment.key)
            self._take_stray(b"", segment.key)
            if segment.start and segment.parent not in self._entries:
                return False
            match = self._closest(segment)
            if match and match.length == segment.length:  # a sibling has all of its tokens
                return True
            if match and match.length == match.segment.length:
                self._unlink(self._entries[match.segment.key])
            self._clock += 1
            entry.used = self._clock
            self._link(entry)
            return True

    def discard(self, entry: CatalogEntry) -> bool:
        """Removes an entry and all below it. False if it had gone already."""
        with self.lock:
            if self._entries.get(entry.segment.key) is not entry:
                return False
            doomed = [entry]
            while doomed:
                entry = doomed.pop()
                doomed += self._children.get(entry.segment.key, ())
                self._unlink(entry)
            return True

    def pin(self, segment: Segment) -> None:
        """Keeps a segment from eviction, or a longer one that begins with it. It may be yet to come."""
        with self.lock:
            self._pinned.setdefault(segment.parent, set()).add(segment.ids)

    def unpin(self, segment: Segment) -> None:
        with self.lock:
            self._pinned[segment.parent].remove(segment.ids)
            if not self._pinned[segment.parent]:
                del self._pinned[segment.parent]
            if entry := self.covering(segment):
                self._eviction_order.setdefault(entry.segment.key, entry)

    def shrink(self, limit_bytes: int, *, keep: bytes = b"") -> bool:
        """Evicts strays, then the least recently used leaves except `keep`. True if that was enough."""
        with self.lock:
            while self.used_bytes > limit_bytes and self._strays:
                self._evict_stray()
            passed_over, order = 0, self._eviction_order
            while self.used_bytes > limit_bytes and passed_over < len(order):
                key, entry = next(iter(order.items()))
                if self._serves_pin(entry):
                    del order[key]
                elif key == keep or key in self._children:
                    order.move_to_end(key)  # or every later eviction would pass over it again
                    passed_over += 1
                else:
                    self._unlink(entry)
                    passed_over = 0
            return self.used_bytes <= limit_bytes

    def _adopt_siblings(self, wanted: Segment, owner: bytes) -> None:
        if wanted.key in self._entries:
            return
        alike = self._strays.get(wanted.ids[:ID_BYTES], {})
        for key in [wanted.key] if wanted.key in alike else list(alike):
            ids, file_bytes = alike[key]
            if (segment := Segment.under(wanted.parent, wanted.start, ids)).key == key:
                self.add(CatalogEntry(segment, owner, file_bytes))

    def _evict_stray(self) -> None:
        first_id, alike = next(reversed(self._strays.items()))
        self._take_stray(first_id, next(reversed(alike)))

    def _take_stray(self, first_id: bytes, key: bytes) -> None:
        if stray := self._strays.get(first_id, {}).pop(key, None):
            self.used_bytes -= footprint(stray.file_bytes)
            self._changed.add(key)
            if not self._strays[first_id]:
                del self._strays[first_id]

    def _serves_pin(self, entry: CatalogEntry) -> bool:
        parent, ids = entry.segment.parent, entry.segment.ids
        if not (pinned := self._pinned.get(parent)):
            return False
        # Many siblings may begin with a pin's last tokens. One of them is enough.
        heads = (ids[:size] for size in range(len(ids), 0, -ID_BYTES))
        return any(head in pinned and self._first_beginning_with(parent, head) is entry for head in heads)

    def _first_beginning_with(self, parent: bytes, ids: bytes) -> CatalogEntry | None:
        siblings = self._children.get(parent, [])
        index = bisect.bisect_left(siblings, ids, key=_ids)
        return siblings[index] if index < len(siblings) and _ids(siblings[index]).startswith(ids) else None

    def _closest(self, segment: Segment) -> SegmentMatch | None:
        if entry := self._entries.get(segment.key):
            return SegmentMatch(entry.segment, segment.length)
        siblings = self._children.get(segment.parent, [])
        index = bisect.bisect(siblings, segment.ids, key=_ids)
        neighbours = siblings[max(index - 1, 0) : index + 1]
        matches = [SegmentMatch(entry.segment, segment.common_length(entry.segment)) for entry in neighbours]
        return max((match for match in matches if match.length), key=lambda match: match.length, default=None)

    def _link(self, entry: CatalogEntry) -> None:
        siblings = self._children.setdefault(entry.segment.parent, [])
        index = bisect.bisect(siblings, entry.segment.ids, key=_ids)
        for following in siblings[index : index + 1]:  # the new one may take over a pin that it served
            self._eviction_order.setdefault(following.segment.key, following)
        siblings.insert(index, entry)
        self._entries[entry.segment.key] = self._eviction_order[entry.segment.key] = entry
        self.used_bytes += footprint(entry.file_bytes)

    def _unlink(self, entry: CatalogEntry) -> None:
        segment = entry.segment
        siblings = self._children[segment.parent]
        del siblings[bisect.bisect_left(siblings, segment.ids, key=_ids)]
        if not siblings:
            del self._children[segment.parent]
        del self._entries[segment.key]
        self._eviction_order.pop(segment.key, None)
        self._changed.add(segment.key)
        self.used_bytes -= footprint(entry.file_bytes)
