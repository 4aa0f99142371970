"""Keeps the named pins' segments from eviction, and counts what they take of the disk tier."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from trunkline.records import NamedPin, Tokens, with_checkpoint
from trunkline.tiers.disk.catalog import Catalog, footprint
from trunkline.tiers.disk.pins import PinChanges, PinId, PinRecord
from trunkline.tiers.segments import ID_BYTES, Segment, cut
from trunkline.tiers.stored_paths import StoredPaths

# For each tenant, since they are in memory too. Pins that share their segments take no other room.
MAX_RECORD_BYTES = 2**30
_ROW_BYTES = 320  # of the index: a name's rows, and the name again in their primary keys


@dataclass(slots=True)
class _PinnedSegment:
    segment: Segment
    size_bytes: int
    pins: int = 0


class _Protected(NamedTuple):
    keys: list[bytes]  # of its segments
    record_bytes: int


class PinProtection:
    """A change costs as much as its own pin's tokens, however many pins there are."""

    def __init__(
        self, catalog: Catalog, paths: StoredPaths, segment_bytes: int, max_bytes: int, tenants: int
    ) -> None:
        """`segment_bytes` is the footprint of one of the running model's full segments."""
        self._catalog = catalog
        self._paths = paths
        self._segment_bytes = segment_bytes
        self._max_bytes = max_bytes
        self._tenants = tenants
        self._protected: dict[PinId, _Protected] = {}
        self._segments: dict[bytes, _PinnedSegment] = {}
        self._state_bytes: Counter[str] = Counter()  # by tenant
        self._record_bytes: Counter[str] = Counter()

    @property
    def index_bytes(self) -> int:
        """Each record is in the index, and may be in its log too."""
        return 2 * self._record_bytes.total()

    def update(self, records: PinChanges) -> None:
        """Each takes the place of whatever was protected under its name."""
        for key, record in records.items():
            self._set(key, record)

    def shrink_anyway(self, records: PinChanges, limit_bytes: int) -> None:
        """For a start with too small a size. The pins that are kept on disk lose their state last."""
        for keep in ("device", "disk"):
            self.update({key: PinRecord() for key, (pin, _) in records.items() if pin and pin.keep == keep})
            self._catalog.shrink(limit_bytes)
        self.update(records)

    def clear(self) -> None:
        for key in list(self._protected):
            self._release(key)

    def why_no_room(self, key: PinId, pin: NamedPin) -> str | None:
        """None if the pin fits its tenant's share, in place of any pin with its name."""
        wanted, old = self._segments_of(key.model, pin), self._protected.get(key, _Protected([], 0))
        freed = [self._segments[each] for each in old.keys if each not in wanted]
        record_bytes = _record_bytes(pin) - old.record_bytes
        if self._record_bytes[key.tenant] + record_bytes > MAX_RECORD_BYTES:
            return f"the pins' text and token ids would pass the limit of {_in_words(MAX_RECORD_BYTES)}"
        needed = 2 * record_bytes + self._segment_bytes * sum(each not in self._segments for each in wanted)
        needed -= sum(each.size_bytes for each in freed if each.pins == 1)
        share = self._max_bytes // self._tenants
        left = share - self._state_bytes[key.tenant] - 2 * self._record_bytes[key.tenant]
        left = min(left, self._max_bytes - self._state_bytes.total() - self.index_bytes)
        if needed <= max(left, 0):
            return None
        return (
            f"it needs {_in_words(needed)} more of the disk tier, and pins have left "
            f"{_in_words(max(left, 0))} of {_in_words(share)} (--disk-cache-size)"
        )

    def _set(self, key: PinId, record: PinRecord) -> None:
        segments = self._segments_of(key.model, record.pin) if record.pin else {}
        for segment in segments.values():
            if segment.key not in self._segments:
                self._segments[segment.key] = _PinnedSegment(segment, self._size_of(key.model, segment))
                self._state_bytes[key.tenant] += self._segments[segment.key].size_bytes
                self._catalog.pin(segment)
            self._segments[segment.key].pins += 1
        self._release(key)
        if record.pin or record.stamp:
            self._protected[key] = _Protected(list(segments), _record_bytes(record.pin))
            self._record_bytes[key.tenant] += self._protected[key].record_bytes

    def _release(self, key: PinId) -> None:
        keys, record_bytes = self._protected.pop(key, _Protected([], 0))
        self._record_bytes[key.tenant] -= record_bytes
        for pinned in map(self._segments.__getitem__, keys):
            pinned.pins -= 1
            if not pinned.pins:
                del self._segments[pinned.segment.key]
                self._state_bytes[key.tenant] -= pinned.size_bytes
                self._catalog.unpin(pinned.segment)

    def _segments_of(self, model: bytes, pin: NamedPin) -> dict[bytes, Segment]:
        """The running model's state may be yet to come, checkpoints included."""
        paths: Iterable[Tokens] = [pin.tokens]
        if model != self._paths.fingerprint:
            paths = self._paths.of_pin(model, pin)
        elif size := self._paths.checkpoint_tokens:
            paths = [with_checkpoint(pin.tokens[:end], size) for end in pin.checkpoint_positions(size)]
        return {segment.key: segment for tokens in paths for segment in cut(model, pin.namespace, tokens)}

    def _size_of(self, model: bytes, segment: Segment) -> int:
        if model == self._paths.fingerprint:  # a short one counts in full, since a request will extend it
            return self._segment_bytes
        entry = self._catalog.covering(segment)
        return footprint(entry.file_bytes) if entry else 0


def _record_bytes(pin: NamedPin | None) -> int:
    return _ROW_BYTES + (ID_BYTES * len(pin.tokens) + len(pin.content) if pin else 0)


def _in_words(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"
