"""What the engine asks of the tiers, and what they answer. These cross threads, so all are immutable."""

import hashlib
import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from trunkline.records import NamedPin, Namespace, PinKey, Slots, Tokens


def hash_of_name(name: str) -> bytes:
    """What is kept of a pin's name once the pin has been removed."""
    return hashlib.sha256(json.dumps(name).encode()).hexdigest()[:32].encode()


class Divergence(NamedTuple):
    """Where a prompt diverges from the stored sequences."""

    known: int = 0  # leading tokens that are the same as in one of them
    instead: Tokens = array("i")  # that sequence's next tokens, if it has any


@dataclass(frozen=True, slots=True)
class HostCopy:
    """Move KV between the device and host tiers. These never fail, and take effect in order."""

    to_host: bool
    device_slots: Slots
    host_slots: Slots


@dataclass(frozen=True, slots=True, eq=False)
class Claim:
    """This replica is to compute a prompt up to `end`, and others wait for it. See `Storage.release`."""

    end: int


@dataclass(frozen=True, slots=True, eq=False)
class Load:
    """Fill as many leading `slots` as storage can, with the KV of tokens[start:]."""

    namespace: Namespace
    tokens: Tokens
    start: int
    slots: Slots
    may_claim: bool = False  # whether to ask which replica is to compute the rest


@dataclass(frozen=True, slots=True, eq=False)
class Locate:
    """Find the deepest position within `tokens` at which a load would let a request start."""

    namespace: Namespace
    tokens: Tokens
    start: int = 0  # the request can start here without storage
    may_claim: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Save:
    """Store the KV of `tokens`: the first lie in `device_slots`, the rest in `host_slots`."""

    namespace: Namespace
    tokens: Tokens
    device_slots: Slots
    host_slots: Slots
    in_progress: bool = False  # the prefill goes on, so no logits have yet shown that the KV is finite
    claim: Claim | None = None  # if it is saved for the replicas that wait. Then the disk does not get it.


class KeptPrefix(NamedTuple):
    """Prefixes share their pieces, so listing many pins on one long document copies it only once."""

    namespace: Namespace
    pieces: Sequence[Tokens]

    @property
    def tokens(self) -> Tokens:
        return array("i", b"".join(self.pieces))


@dataclass(frozen=True, slots=True, eq=False)
class Erase:
    """Remove what storage holds for a tenant, earlier saves included, except what is pinned.

    Pinned are the `keep` prefixes, and every named pin that storage has, under any fingerprint.
    """

    tenant: str
    keep: Sequence[KeptPrefix]
    relayed: bool = False  # from another replica, which erases the shared store itself


@dataclass(frozen=True, slots=True, eq=False)
class ChangePin:
    """Store a named pin, or remove some, durably or not at all."""

    tenant: str
    name: str | None  # None stands for all of the tenant's
    pin: NamedPin | None = None  # None removes
    all_models: bool = False  # whether a removal reaches the pins of other fingerprints
    known_names: Sequence[str] = ()  # the engine's pins that this covers
    stamp: int = 0  # orders it among all replicas' changes; 0 without a shared tier
    state: Save | None = None  # of a pin that is kept on disk, which is stored whole or not at all

    def covers(self, key: PinKey) -> bool:
        return key[0] == self.tenant and self.name in (None, key[1])


@dataclass(frozen=True, slots=True, eq=False)
class CheckRoom:
    """Would the disk take this pin now? Asked before its state is computed."""

    pin: NamedPin


@dataclass(frozen=True, slots=True, eq=False)
class RecordPins:
    """Changes that the engine has made already, as when a pin expires. The disk writes them when it can."""

    pins: Mapping[PinKey, NamedPin | None]
    stamps: Mapping[PinKey, int] = field(default_factory=dict)  # the other keys keep theirs


class ReadResult(NamedTuple):
    job: Load | Locate
    end: int  # a load has filled the slots up to this position, or would do so for a `Locate`
    shared: int = 0  # how many of the tokens just before `end` come from the shared store
    divergence: Divergence = Divergence()
    peer_is_computing: bool = False  # what follows, so ask again
    claim: Claim | None = None


class WriteResult(NamedTuple):
    job: "Save | Erase | PinJob"
    refusal: str | None = None  # why an `Erase`, a `ChangePin` or a `CheckRoom` failed
    is_full: bool = False  # whether that is for lack of room, and not a fault
    removed: Sequence[NamedPin] = ()  # by a `ChangePin`, from any tier and under any fingerprint
    undo: RecordPins | None = None  # takes a `ChangePin` back, on the disk


class CheckpointsWanted(NamedTuple):
    """The replicas that wait on a claim would like checkpoints at these positions."""

    claim: Claim
    positions: Sequence[int]


PinJob: TypeAlias = ChangePin | CheckRoom | RecordPins
StorageJob: TypeAlias = Load | Locate | Save | Erase | PinJob
StorageResult: TypeAlias = ReadResult | WriteResult | CheckpointsWanted


class FlushNotice(NamedTuple):
    tenant: str


class PinNotice(NamedTuple):
    tenant: str
    name: str
    pin: NamedPin | None  # None removes it
    lapsed_ttl: float | None = None  # set if nobody removed it, but it was made longer ago than its ttl
    stamp: int = 0


class StoredPin(NamedTuple):
    """The last change to one name that a disk has recorded."""

    tenant: str
    name_hash: bytes
    stamp: int  # 0 if the pin was made without a shared tier
    pin: NamedPin | None  # None if it was removed


Notice: TypeAlias = FlushNotice | PinNotice
