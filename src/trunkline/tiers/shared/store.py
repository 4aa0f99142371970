"""Segments in the shared store. Any key may be gone or damaged at any moment, which is a miss.

Beside each payload, its parent has a sorted list of its children's ids, so that a match can end inside a
segment, and a bitmap of the offsets at which a child begins a checkpoint. Both are only hints.
"""

import io
import random
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress

from torch import Tensor

from trunkline.records import CHECKPOINT, NamedPin, Namespace, Tokens, with_checkpoint
from trunkline.tier_jobs import Divergence
from trunkline.tiers.interface import KvAccess
from trunkline.tiers.segments import (
    ID_BYTES,
    MOST_HEADER_BYTES,
    SEGMENT_TOKENS,
    DamagedPayloadError,
    Segment,
    cut,
    decode,
    encode,
    trim,
)
from trunkline.tiers.shared.connection import Command, StoreConnection, key_of, set_bits
from trunkline.tiers.stored_paths import diverge, paths_of_pin

_TTL_SECONDS = 24 * 3600  # after a segment's last use
_MOST_CHILDREN = 4096  # listed; the others are still found whole
_STALE_HINTS = 4  # dropped by one look-up, before it gives up
_NEIGHBOURS = f"""
local found = redis.call('ZRANGEBYLEX', KEYS[1], '[' .. ARGV[1], '+', 'LIMIT', 0, 1)
found[#found + 1] = redis.call('ZREVRANGEBYLEX', KEYS[1], '(' .. ARGV[1], '-', 'LIMIT', 0, 1)[1]
for i, ids in ipairs(found) do found[i] = ids:sub(1, {SEGMENT_TOKENS * ID_BYTES}) end
return found
"""
_CHILDREN = f"""
local found = redis.call('ZRANGEBYLEX', KEYS[1], '[' .. ARGV[1], '+', 'LIMIT', 0, 4)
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


def _children_key(tenant: str, segment: Segment) -> str:
    return key_of("state", tenant, f"{segment.parent.hex()}:children")


def _offsets_key(tenant: str, segment: Segment) -> str:
    return key_of("state", tenant, f"{segment.parent.hex()}:checkpoints")


def _keys(tenant: str, segment: Segment) -> list[str]:
    return [key(tenant, segment) for key in (payload_key, _children_key, _offsets_key)]


class SharedStore:
    """Blocking, for any thread."""

    def __init__(self, connection: StoreConnection, fingerprint: bytes, rows: KvAccess) -> None:
        self._connection = connection
        self._fingerprint = fingerprint
        self._rows = rows

    def cut(self, namespace: Namespace, tokens: Tokens, start: int = 0) -> list[Segment]:
        """From the segment that holds position `start`."""
        return list(cut(self._fingerprint, namespace, tokens))[start // SEGMENT_TOKENS :]

    def match(self, tenant: str, wanted: list[Segment]) -> list[tuple[Segment, int]]:
        """The stored segments that cover the most of `wanted`, each with the position where it parts."""
        whole = [*self._present(tenant, wanted), False].index(False)
        path = [(segment, segment.end) for segment in wanted[:whole]]
        if whole < len(wanted) and (closest := self._closest(tenant, wanted[whole])):
            path.append((closest, closest.start + closest.common_length(wanted[whole])))
        return path

    def divergence(self, tenant: str, last: Segment, known: int) -> Divergence:
        """After a match that ended in `last`, at position `known`."""

        def children_of(parent: bytes, opening: bytes) -> list[bytes]:
            key = _children_key(tenant, last._replace(parent=parent))
            listed = self._connection.call("EVAL", _CHILDREN, 1, key, opening)
            sound = [ids for ids in listed if ids.startswith(opening) and not len(ids) % ID_BYTES]
            children = [Segment.under(parent, 0, ids) for ids in sound]  # only a payload vouches for a hint
            return [child.ids for child in compress(children, self._present(tenant, children))]

        return diverge(last, known, children_of)

    def deepest_checkpoint(self, namespace: Namespace, tokens: Tokens, start: int, size: int) -> int:
        """Its position, past `start` and within `tokens`, or 0."""
        tenant, segments = namespace.tenant, self.cut(namespace, with_checkpoint(tokens, 1), start)
        last_byte = SEGMENT_TOKENS // 8 - 1
        bitmaps = self._connection.run(("GETRANGE", _offsets_key(tenant, s), 0, last_byte) for s in segments)
        openings = []
        for segment, bitmap in zip(segments, bitmaps, strict=True):
            for offset in set_bits(bitmap):
                if start < (at := segment.start + offset) < segment.end:
                    ids = with_checkpoint(tokens[segment.start : at], min(size, SEGMENT_TOKENS - offset))
                    openings.append((at, Segment.under(segment.parent, segment.start, ids.tobytes())))
        present = self._present(tenant, [opening for _, opening in openings])
        for at in reversed([at for (at, _), found in zip(openings, present, strict=True) if found]):
            if all(self._present(tenant, self.cut(namespace, with_checkpoint(tokens[:at], size), at))):
                return at
        return 0

    def read(self, tenant: str, segment: Segment) -> list[Tensor] | None:
        state = self._rows.empty(segment.length)
        most_bytes = MOST_HEADER_BYTES + sum(pool.nbytes for pool in state)
        payload = self._connection.call("GETRANGE", payload_key(tenant, segment), 0, most_bytes)
        try:
            decode(io.BytesIO(payload), segment, state)
        except DamagedPayloadError as error:
            if payload:
                self._connection.log.report("dropping a damaged segment", error)
            return None
        return state

    def lacks(self, tenant: str, segments: list[Segment]) -> list[Segment]:
        """Counts as a use of the others."""
        found = self._connection.run(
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
        if self._connection.run(commands)[0] >= _MOST_CHILDREN:
            rank = random.randrange(_MOST_CHILDREN)
            self._connection.call("ZREMRANGEBYRANK", children, rank, rank)

    def remove(self, tenant: str, segments: Iterable[Segment]) -> None:
        for segment in segments:
            payload, children, _ = _keys(tenant, segment)
            self._connection.run([("UNLINK", payload), ("ZREM", children, segment.ids)])

    def models_with_pins(self, tenant: str, progress: Callable[[], None]) -> set[bytes]:
        """Their fingerprints."""
        names = (_PINS_KEY.fullmatch(key) for keys in self._scan(tenant, "*:pins", progress) for key in keys)
        return {bytes.fromhex(name[1].decode()) for name in names if name}

    def erase(
        self,
        tenant: str,
        keep: list[tuple[Namespace, Tokens]],
        pins: list[tuple[bytes, NamedPin]],
        progress: Callable[[], None],
    ) -> None:
        """Leaves no token, in a payload or in a list, but those of `keep` and of each fingerprint's `pins`.

        What stays is never out of the store, so a connection that breaks half-way loses none of it.
        """
        paths = [(self._fingerprint, *prefix) for prefix in keep]
        for model, pin in pins:
            matched_length = partial(self._matched_length, model, pin.namespace)
            paths += [(model, pin.namespace, tokens) for tokens in paths_of_pin(pin.tokens, matched_length)]
            progress()
        lengths: dict[Segment, int] = {}
        for path in paths:
            for segment, end in self.match(tenant, list(cut(*path))):
                lengths[segment] = max(end - segment.start, lengths.get(segment, 0))
            progress()
        spared: set[bytes] = set()
        children = defaultdict(list)
        for segment, length in lengths.items():
            if length == segment.length or self._trim(tenant, segment, length):
                head = segment.head(length)
                spared |= {key.encode() for key in _keys(tenant, head)}
                children[_children_key(tenant, head)].append(head.ids)
            progress()
        for keys in self._scan(tenant, "*", progress):
            if doomed := [key for key in keys if key not in spared and not _PINS_KEY.fullmatch(key)]:
                self._connection.call("UNLINK", *doomed)
        for key, listed in children.items():
            self._connection.call("EVAL", _REPLACE_CHILDREN, 1, key, *listed)
            progress()

    def _matched_length(self, model: bytes, namespace: Namespace, tokens: Tokens) -> int:
        path = self.match(namespace.tenant, list(cut(model, namespace, tokens)))
        return path[-1][1] if path else 0

    def _trim(self, tenant: str, segment: Segment, length: int) -> bool:
        """Replaces a segment with its head. False if it has gone, or is damaged."""
        payload, children, _ = _keys(tenant, segment)
        try:
            trimmed = b"".join(trim(self._connection.call("GET", payload) or b"", segment, length))
        except DamagedPayloadError:
            return False
        head = segment.head(length)
        keys = children, payload, payload_key(tenant, head)
        self._connection.call("EVAL", _REPLACE_PAYLOAD, len(keys), *keys, segment.ids, head.ids, trimmed)
        return True

    def _scan(self, tenant: str, pattern: str, progress: Callable[[], None]) -> Iterator[list[bytes]]:
        cursor, pattern = None, key_of("state", tenant, pattern)
        while cursor != 0:
            cursor, keys = self._connection.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
            yield keys
            progress()

    def _present(self, tenant: str, segments: list[Segment]) -> list[bool]:
        return [bool(n) for n in self._connection.run(("EXISTS", payload_key(tenant, s)) for s in segments)]

    def _closest(self, tenant: str, wanted: Segment) -> Segment | None:
        for _ in range(_STALE_HINTS):
            listed = self._connection.call("EVAL", _NEIGHBOURS, 1, _children_key(tenant, wanted), wanted.ids)
            siblings = [
                Segment.under(wanted.parent, wanted.start, ids) for ids in listed if not len(ids) % ID_BYTES
            ]
            closest = max(siblings, key=wanted.common_length, default=None)
            if closest is None or not closest.common_length(wanted):
                break
            if all(self._present(tenant, [closest])):
                return closest
            self.remove(tenant, [closest])
        return None
