"""Leases: which replica is computing the segments that the store lacks.

Each such segment has a key that names a claim, and counts as taken while that claim's short-lived key is
renewed. A replica checks only the first segment that it lacks, and atomically takes all from there on, or
none. So a holder never waits, and prompts that diverge after a document need not know where. Losing a
lease costs only repeated work.
"""

import secrets
import time
from collections import deque
from dataclasses import dataclass

from trunkline.tier_jobs import CheckpointsWanted, Claim
from trunkline.tiers.segments import SEGMENT_TOKENS, Segment
from trunkline.tiers.shared.connection import StoreConnection, key_of, set_bits
from trunkline.tiers.shared.store import payload_key

_LEASE_MILLISECONDS = 1000
_NAME_SECONDS = 3600  # how long a segment goes on naming a claim
_STALL_SECONDS = 60.0  # a holder that publishes nothing for this long gives up
_REFUSAL_SECONDS = 10.0  # without leases, after the store has refused a write
_LEAST_SEGMENTS = 2
_MOST_WANTED_CHECKPOINTS = 16
_WAIT, _GRANTED = 1, 2
_TRY_CLAIM = f"""
local ours, prefix, start, wants_checkpoint = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
local function peer_at(key)
  local id = redis.pcall('GETRANGE', key, 0, #ours - 1)
  if type(id) ~= 'string' or id:sub(1, #ours / 2) == ours:sub(1, #ours / 2) then return false end
  local left = redis.call('PTTL', prefix .. id)
  return left > 0 and left <= {_LEASE_MILLISECONDS} and id
end
if redis.call('EXISTS', KEYS[1]) == 1 then return {_WAIT} end
local peer = peer_at(KEYS[2])
if peer and wants_checkpoint then
  local last = 2
  while KEYS[last + 1] and peer_at(KEYS[last + 1]) do last = last + 1 end
  local wishes = prefix .. peer_at(KEYS[last]) .. ':wishes'
  redis.pcall('SETBIT', wishes, start + last - 1, 1)
  redis.call('EXPIRE', wishes, {_NAME_SECONDS})
end
if peer then return {_WAIT} end
if #KEYS <= {_LEAST_SEGMENTS} then return 0 end
redis.call('SET', prefix .. ours, '', 'PX', {_LEASE_MILLISECONDS})
for i = 2, #KEYS do
  if not peer_at(KEYS[i]) then redis.call('SET', KEYS[i], ours, 'EX', {_NAME_SECONDS}) end
end
return {_GRANTED}
"""


@dataclass(slots=True)
class _Lease:
    tenant: str
    key: str  # the one that is renewed
    segments: list[Segment]  # still to be published
    advanced_at: float
    is_released: bool = False


def _name_key(tenant: str, segment: Segment) -> str:
    return key_of("lease", tenant, segment.key.hex())


class Leases:
    """Blocking, for any thread."""

    def __init__(self, connection: StoreConnection, *, wants_checkpoints: bool) -> None:
        self.wanted: deque[CheckpointsWanted] = deque()  # for the engine to take
        self._connection = connection
        self._wants_checkpoints = wants_checkpoints
        self._replica = secrets.token_hex(8)
        self._held: dict[Claim, _Lease] = {}
        self._refused_until = 0.0

    def try_claim(self, tenant: str, missing: list[Segment]) -> tuple[bool, Claim | None]:
        """Whether a peer is computing the `missing` segments, and otherwise our claim, if there is one."""
        whole = [segment for segment in missing if segment.length == SEGMENT_TOKENS]
        if not whole or time.monotonic() < self._refused_until:
            return False, None
        ours, prefix = self._replica + secrets.token_hex(8), key_of("lease", tenant)
        keys = [payload_key(tenant, whole[0]), *(_name_key(tenant, segment) for segment in whole)]
        arguments = ours, prefix, whole[0].start // SEGMENT_TOKENS, int(self._wants_checkpoints)
        outcome = self._connection.call("EVAL", _TRY_CLAIM, len(keys), *keys, *arguments)
        if outcome != _GRANTED:
            return outcome == _WAIT, None
        self._held[claim := Claim(whole[-1].end)] = _Lease(tenant, prefix + ours, whole, time.monotonic())
        return False, claim

    def published(self, claim: Claim, end: int) -> None:
        if (lease := self._held.get(claim)) and not lease.is_released:
            done = [segment for segment in lease.segments if segment.end <= end]
            lease.segments, lease.advanced_at = lease.segments[len(done) :], time.monotonic()
            self._connection.run(("UNLINK", _name_key(lease.tenant, segment)) for segment in done)
            self._renew(claim, lease)

    def refused(self) -> None:
        """The store has refused a write. Nobody should wait for KV that cannot be published."""
        self._refused_until = time.monotonic() + _REFUSAL_SECONDS

    def release(self, claim: Claim | None) -> None:
        """Uses no network: the next renewal gives the lease up."""
        if claim and (lease := self._held.get(claim)):
            lease.is_released = True

    def renew_all(self) -> None:
        for claim, lease in list(self._held.items()):
            has_stalled = time.monotonic() - lease.advanced_at > _STALL_SECONDS
            if self._connection.up and not (lease.is_released or has_stalled):
                self._renew(claim, lease)
                continue
            del self._held[claim]
            if self._connection.up:
                names = (_name_key(lease.tenant, segment) for segment in lease.segments)
                self._connection.call("UNLINK", lease.key, f"{lease.key}:wishes", *names)

    def _renew(self, claim: Claim, lease: _Lease) -> None:
        segments = claim.end // SEGMENT_TOKENS + 1
        _, bitmap = self._connection.run(
            [
                ("SET", lease.key, "", "PX", _LEASE_MILLISECONDS),
                ("GETRANGE", f"{lease.key}:wishes", 0, segments // 8),
            ]
        )
        if numbers := set_bits(bitmap)[-_MOST_WANTED_CHECKPOINTS:]:
            self.wanted.append(CheckpointsWanted(claim, [number * SEGMENT_TOKENS for number in numbers]))
