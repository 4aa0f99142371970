"""Notices: the fields of a hash in the shared store, each with a stamp and a checksum.

The later stamp wins. Each replica remembers the latest that it knows and writes it again wherever the store
has less, so a notice outlives eviction, damage, a restart and a lost connection.
"""

import secrets
import time
from collections.abc import Iterable

import redis
import xxhash

from trunkline.tiers.shared.connection import StoreConnection

_TTL_SECONDS = 30 * 86400  # after the last replica has left
_ALWAYS_READ_FIELDS = 2**11  # a larger hash is read only when its version or its size has changed
_SEAL_BYTES = 16
_STAMPS = f"""
redis.call('EXPIRE', KEYS[1], {_TTL_SECONDS})
local size = redis.call('HLEN', KEYS[1])
local version = size .. ':' .. (redis.call('HGET', KEYS[1], 'version') or ''):sub(1, 32)
if version == ARGV[1] and size > tonumber(ARGV[2]) then return nil end
local found = {{version}}
for _, name in ipairs(redis.call('HKEYS', KEYS[1])) do
  if #name <= 32 and redis.call('HSTRLEN', KEYS[1], name) == {_SEAL_BYTES} then
    found[#found + 1] = name
    found[#found + 1] = redis.call('HGET', KEYS[1], name)
  end
end
return found
"""
_READ = "return (redis.call('HGET', KEYS[1], ARGV[1]) or ''):sub(1, tonumber(ARGV[2]))"
# A full store lets a script finish once it has begun with a deletion, even of nothing.
_WRITE = f"""
redis.call('HDEL', KEYS[1], '')
for i = 1, #ARGV, 2 do redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end
redis.call('EXPIRE', KEYS[1], {_TTL_SECONDS})
"""


def stamp_after(known: int) -> int:
    return max(time.time_ns(), known + 1)


def age_seconds(stamp: int) -> float:
    return (time.time_ns() - stamp) / 1e9


class Notices:
    """One hash. Blocking, for any thread. What is missing or damaged has the stamp 0."""

    def __init__(self, connection: StoreConnection, key: str) -> None:
        self.key = key
        self.version = b""  # of the hash, when its stamps were last read
        self._connection = connection
        self._stamps: dict[bytes, int] = {}

    def stamp(self, name: bytes) -> int:
        return self._unseal(name, self._connection.call("EVAL", _READ, 1, self.key, name, _SEAL_BYTES))

    def body(self, name: bytes, most_bytes: int) -> tuple[int, bytes]:
        """With its own stamp, since the notice may have been replaced meanwhile."""
        value = self._connection.call("EVAL", _READ, 1, self.key, b"body:" + name, _SEAL_BYTES + most_bytes)
        return self._unseal(name, value), value[_SEAL_BYTES:]

    def write(self, name: bytes, stamp: int, body: bytes = b"") -> bool:
        try:
            self.write_all({name: (stamp, body)})
        except redis.ResponseError as error:  # the store may still be read, and erased
            self._connection.log.report("cannot tell the other replicas yet", type(error).__name__)
            return False
        return True

    def write_all(self, notices: dict[bytes, tuple[int, bytes]]) -> None:
        """Stamps and bodies by name, in one atomic step."""
        fields = []
        for name, (stamp, body) in notices.items():
            fields += [name, self._seal(name, stamp, b"")]
            fields += [b"body:" + name, self._seal(name, stamp, body)] if body else []
        if fields:
            self._connection.call("EVAL", _WRITE, 1, self.key, *fields, "version", secrets.token_hex(16))

    def remove(self, name: bytes) -> None:
        self._connection.call("HDEL", self.key, name, b"body:" + name)

    def stamps_in(self, answer: list[bytes] | None) -> dict[bytes, int]:
        """The same object as last time, if the store has answered that nothing has changed."""
        if answer is not None:
            self.version, *flat = answer
            pairs = zip(flat[::2], flat[1::2], strict=True)
            self._stamps = {name: self._unseal(name, value) for name, value in pairs}
        return self._stamps

    def _seal(self, name: bytes, stamp: int, body: bytes) -> bytes:
        content = stamp.to_bytes(8, "little") + body
        return xxhash.xxh3_64_digest(self.key.encode() + name + content) + content

    def _unseal(self, name: bytes, value: bytes) -> int:
        is_intact = value[:8] == xxhash.xxh3_64_digest(self.key.encode() + name + value[8:])
        return int.from_bytes(value[8:_SEAL_BYTES], "little", signed=True) if is_intact else 0


def read_stamps(connection: StoreConnection, hashes: Iterable[Notices]) -> dict[Notices, dict[bytes, int]]:
    """In one round trip, and in the order given."""
    hashes = list(hashes)
    answers = connection.run(
        ("EVAL", _STAMPS, 1, each.key, each.version, _ALWAYS_READ_FIELDS) for each in hashes
    )
    return {notices: notices.stamps_in(answer) for notices, answer in zip(hashes, answers, strict=True)}
