"""Segments in the shared store. Any key may be gone or damaged at any moment, which is a miss.

Beside each payload, its parent has a sorted list of its children's ids, so that a match can end inside a
segment, and a bitmap of the offsets at which a child begins a checkpoint. Both are only hints.
"""

import io
import random
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress

from torch import Tensor

from trunkline.records import CHECKPOINT, NamedPin, with_checkpoint
from trunkline.tier_jobs import KeptPrefix
from trunkline.tiers.interface import KvAccess
from trunkline.tiers.segments import (
    ID_BYTES,
    MOST_HEADER_BYTES,
    SEGMENT_TOKENS,
    DamagedPayloadError,
    Segment,
    decode,
    encode,
    trim,
)
from trunkline.tiers.shared.connection import Command, StoreConnection, key_of, set_bits
from trunkline.tiers.stored_paths import SegmentMatch, StoredPaths

_TTL_SECONDS = 24 * 3600  # after a segment's last use
_MOST_CHILDREN = 4096  # listed; the others are still found whole
_STALE_HINTS = 4  # dropped by one look-up, before it gives up
# The first ARGV[2] children from the ids ARGV[1] on, and the one before them. Damaged ones are cut short.
_NEIGHBOURS = f"""
local found = redis.call('ZRANGEBYLEX', KEYS[1], '[' .. ARGV[1], '+', 'LIMIT', 0, ARGV[2])
found[#found + 1] = redis.call('ZREVRANGEBYLEX', KEYS[1], '(' .. ARGV[1], '-', 'LIMIT', 0, 1)[1]
for i, ids in ipairs(found) do found[i] = ids:sub(1, {SEGMENT_TOKENS * ID_BYTES}) end
return found
"""
# Each of these is atomic, and begins with a deletion, after which even a full store lets a script finish.
_REPLACE_PAYLOAD = f"""
redis.call('ZREM', KEYS[1], ARGV[1])
redis.call('ZADD', KEYS[1], 0, ARGV[2])
redis.call('SET', KEYS[3], ARGV[3], 'EX', {_TTL_SECONDS})
redis.call('UNLINK', KEYS[2])
"""
_REPLACE_CHILDREN = f"""
redis.call('UNLINK', KEYS[1])
for _, ids in ipairs(ARGV) do redis.call('ZADD', KEYS[1], 0, ids) end
redis.call('EXPIRE', KEYS[1], {_TTL_SECONDS})
"""
_PINS_KEY = re.compile(rb".*:([0-9a-f]{32}):pins")


def payload_key(tenant: str, segment: Segment) -> str:
    return key_of("state", tenant, segment.key.hex())


def pins_key(tenant: str, fingerprint: bytes) -> str:
    return key_of("state", tenant, f"{fingerprint.hex()}:pins")


def _children_key(tenant: str, parent: bytes) -> str:
    return key_of("state", tenant, f"{parent.hex()}:children")


def _offsets_key(tenant: str, segment: Segment) -> str:
    return key_of("state", tenant, f"{segment.parent.hex()}:checkpoints")


def _keys(tenant: str, segment: Segment) -> list[str]:
    children = _children_key(tenant, segment.parent)
    return [payload_key(tenant, segment), children, _offsets_key(tenant, segment)]


class SharedStore:
    """Blocking, for any thread. Implements `SegmentStore`."""

    def __init__(
        self, connection: StoreConnection, fingerprint: bytes, kv: KvAccess, checkpoint_tokens: int
    ) -> None:
        self.paths = StoredPaths(self, fingerprint, checkpoint_tokens)
        self.connection = connection
        self.kv = kv

    def match(self, tenant: str, wanted: Iterable[Segment]) -> list[SegmentMatch]:
        wanted = list(wanted)
        whole = [*self._present(tenant, wanted), False].index(False)
        path = [SegmentMatch(segment, segment.length) for segment in wanted[:whole]]
        if whole < len(wanted) and (closest := self._closest(tenant, wanted[whole])):
            path.append(SegmentMatch(closest, closest.common_length(wanted[whole])))
        return path

    def children_of(self, tenant: str, parent: bytes, opening: bytes) -> list[bytes]:
        listed = self._listed_near(tenant, Segment.under(parent, 0, opening), 4)
        children = [child for child in listed if child.ids.startswith(opening)]
        return [child.ids for child in compress(children, self._present(tenant, children))]

    def checkpoint_hints(self, tenant: str, segments: list[Segment], size: int) -> list[int]:
        last_byte = SEGMENT_TOKENS // 8 - 1
        bitmaps = self.connection.run(("GETRANGE", _offsets_key(tenant, s), 0, last_byte) for s in segments)
        openings = {}  # each checkpoint's first segment, by position
        for segment, bitmap in zip(segments, bitmaps, strict=True):
            for offset in [offset for offset in set_bits(bitmap) if offset < segment.length]:
                ids = with_checkpoint(array("i", segment.ids)[:offset], min(size, SEGMENT_TOKENS - offset))
                openings[segment.start + offset] = Segment.under(segment.parent, segment.start, ids.tobytes())
        return sorted(compress(openings, self._present(tenant, list(openings.values()))), reverse=True)

    def read(self, tenant: str, segment: Segment) -> list[Tensor] | None:
        state = self.kv.empty(segment.length)
        most_bytes = MOST_HEADER_BYTES + sum(pool.nbytes for pool in state)
        payload = self.connection.call("GETRANGE", payload_key(tenant, segment), 0, most_bytes)
        try:
            decode(io.BytesIO(payload), segment, state)
        except DamagedPayloadError as error:
            if payload:
                self.connection.log.report("dropping a damaged segment", error)
            return None
        return state

    def lacks(self, tenant: str, segments: list[Segment]) -> list[Segment]:
        """Counts as a use of the others."""
        found = self.connection.run(
            ("EXPIRE", key, _TTL_SECONDS) for s in segments for key in _keys(tenant, s)
        )
        return [segment for segment, present in zip(segments, found[::3], strict=True) if not present]

    def put(self, tenant: str, segment: Segment, state: list[Tensor]) -> None:
        payload, children, offsets = _keys(tenant, segment)
        commands: list[Command] = [
            ("ZCARD", children),
            ("SET", payload, b"".join(encode(segment, state)), "EX", _TTL_SECONDS),
            ("ZADD", children, 0, segment.ids),
            ("EXPIRE", children, _TTL_SECONDS),
        ]
        if CHECKPOINT in (ids := array("i", segment.ids)):
            commands += [("SETBIT", offsets, ids.index(CHECKPOINT), 1), ("EXPIRE", offsets, _TTL_SECONDS)]
        if self.connection.run(commands)[0] >= _MOST_CHILDREN:
            rank = random.randrange(_MOST_CHILDREN)
            self.connection.call("ZREMRANGEBYRANK", children, rank, rank)

    def remove(self, tenant: str, segments: Iterable[Segment]) -> None:
        for segment in segments:
            payload, children, _ = _keys(tenant, segment)
            self.connection.run([("UNLINK", payload), ("ZREM", children, segment.ids)])

    def models_with_pins(self, tenant: str) -> set[bytes]:
        """Their fingerprints."""
        names = (_PINS_KEY.fullmatch(key) for keys in self._scan(tenant, "*:pins") for key in keys)
        return {bytes.fromhex(name[1].decode()) for name in names if name}

    def erase(self, tenant: str, keep: Iterable[KeptPrefix], pins: list[tuple[bytes, NamedPin]]) -> None:
        """Leaves no token in any payload or list, except those of `keep` and of each fingerprint's `pins`.

        What stays is never out of the store, so a connection that breaks half-way loses none of it.
        """
        lengths = self.paths.kept_lengths(keep, pins)
        kept: set[bytes] = set()
        children = defaultdict(list)
        for segment, length in lengths.items():
            if length == segment.length or self._trim(tenant, segment, length):
                head = segment.head(length)
                kept |= {key.encode() for key in _keys(tenant, head)}
                children[_children_key(tenant, head.parent)].append(head.ids)
        for keys in self._scan(tenant, "*"):
            if doomed := [key for key in keys if key not in kept and not _PINS_KEY.fullmatch(key)]:
                self.connection.call("UNLINK", *doomed)
        for key, listed in children.items():
            self.connection.call("EVAL", _REPLACE_CHILDREN, 1, key, *listed)

    def _trim(self, tenant: str, segment: Segment, length: int) -> bool:
        """Replaces a segment with its head. False if it has gone, or is damaged."""
        payload, children, _ = _keys(tenant, segment)
        try:
            trimmed = b"".join(trim(self.connection.call("GET", payload) or b"", segment, length))
        except DamagedPayloadError:
            return False
        head = segment.head(length)
        keys = children, payload, payload_key(tenant, head)
        self.connection.call("EVAL", _REPLACE_PAYLOAD, len(keys), *keys, segment.ids, head.ids, trimmed)
        return True

    def _scan(self, tenant: str, pattern: str) -> Iterator[list[bytes]]:
        cursor, pattern = None, key_of("state", tenant, pattern)
        while cursor != 0:
            cursor, keys = self.connection.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
            yield keys

    def _present(self, tenant: str, segments: list[Segment]) -> list[bool]:
        return [bool(n) for n in self.connection.run(("EXISTS", payload_key(tenant, s)) for s in segments)]

    def _listed_near(self, tenant: str, wanted: Segment, count: int) -> list[Segment]:
        """Siblings whose ids sort next to its own. They are hints, which count only with their payloads."""
        key = _children_key(tenant, wanted.parent)
        listed = self.connection.call("EVAL", _NEIGHBOURS, 1, key, wanted.ids, count)
        return [Segment.under(wanted.parent, wanted.start, ids) for ids in listed if not len(ids) % ID_BYTES]

    def _closest(self, tenant: str, wanted: Segment) -> Segment | None:
        for _ in range(_STALE_HINTS):
            closest = max(self._listed_near(tenant, wanted, 1), key=wanted.common_length, default=None)
            if closest is None or not closest.common_length(wanted):
                break
            if all(self._present(tenant, [closest])):
                return closest
            self.remove(tenant, [closest])
        return None
