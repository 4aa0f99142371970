"""What the scheduler asks of the tiers, and what they answer."""

import hashlib
import json
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from trunkline.records import NamedPin, Namespace, Slots, Tokens

PinKey: TypeAlias = tuple[str, str]  # the tenant and the name


def key_of_pin(pin: NamedPin) -> PinKey:
    return pin.namespace.tenant, pin.name


def hash_of_name(name: str) -> bytes:
    """What is kept of a pin's name once the pin has been removed."""
    return hashlib.sha256(json.dumps(name).encode()).hexdigest()[:32].encode()


class Divergence(NamedTuple):
    """Where a prompt leaves the sequences that storage has."""

    known: int = 0  # leading tokens that are the same as in one of them
    instead: Tokens = array("i")  # how that one goes on, if it does


@dataclass(frozen=True, slots=True)
class HostCopy:
    """Move rows between the device and host tiers. These never fail, and take effect in order."""

    to_host: bool
    device_slots: Slots
    host_slots: Slots


@dataclass(slots=True, eq=False)
class Claim:
    """Goes with a look-up, and asks who is to compute what storage lacks. Storage fills in the answer."""

    waiting: bool = False  # another engine is at it: ask again
    end: int = 0  # or others may wait for us, up to this position
    wanted_checkpoints: list[int] = field(
        default_factory=list
    )  # where they would like checkpoints; replaced at any time
    closed: bool = False  # set by the scheduler: nothing more will be saved for it


@dataclass(slots=True, eq=False)
class Load:
    """Fill as many leading `slots` as storage can, with the rows of tokens[start:]."""

    namespace: Namespace
    tokens: Tokens
    start: int
    slots: Slots
    claim: Claim | None = None
    shared: int = 0  # set by storage: how many, at the end of those filled, came from other engines
    divergence: Divergence = field(default_factory=Divergence)  # set by storage


@dataclass(frozen=True, slots=True, eq=False)
class Save:
    """Store the rows of `tokens`: the first lie in `device_slots`, the rest in `host_slots`."""

    namespace: Namespace
    tokens: Tokens
    device_slots: Slots
    host_slots: Slots
    claim: Claim | None = None  # for work in progress, whose rows no draw has yet shown to be finite


@dataclass(frozen=True, slots=True, eq=False)
class Erase:
    """Remove what storage holds for a tenant, earlier saves included, but for what is pinned.

    That is the `keep` prefixes, and every named pin that storage has, under any fingerprint.
    """

    tenant: str
    keep: list[tuple[Namespace, Tokens]]
    relayed: bool = False  # from another engine, which sees to what they share


@dataclass(slots=True, eq=False)
class Locate:
    """Find the deepest stored checkpoint within `tokens`. Storage fills in the answer."""

    namespace: Namespace
    tokens: Tokens
    checkpoint: int = 0  # its position, or 0
    matched: int = 0  # how many leading tokens storage knows, with or without one
    start: int = 0  # the asker can begin here without help
    claim: Claim | None = None
    divergence: Divergence = field(default_factory=Divergence)


@dataclass(slots=True, eq=False)
class ChangePin:
    """Store a named pin, or remove some, durably or not at all. Storage fills in the answer."""

    tenant: str
    name: str | None  # None stands for all of the tenant's
    pin: NamedPin | None = None  # None removes
    all_models: bool = False  # whether a removal reaches the pins of other fingerprints
    known_names: list[str] = field(default_factory=list)  # those covered that the asker has
    stamp: int = 0  # its place among all replicas' changes; set by a shared tier
    refusal: str | None = None  # the cause, if it was not stored
    replaced: list[NamedPin] = field(default_factory=list)  # what the disk had for this fingerprint
    replaced_stamps: dict[PinKey, int] = field(default_factory=dict)
    removed: list[NamedPin] = field(default_factory=list)  # from any tier, under any fingerprint

    def covers(self, key: PinKey) -> bool:
        return key[0] == self.tenant and self.name in (None, key[1])


@dataclass(frozen=True, slots=True, eq=False)
class RecordPins:
    """Changes that hold already, as when a pin lapses. The disk writes them as soon as it can."""

    pins: dict[PinKey, NamedPin | None]
    stamps: dict[PinKey, int] = field(default_factory=dict)  # the other keys keep theirs


PinJob: TypeAlias = ChangePin | RecordPins
StorageJob: TypeAlias = Load | Save | Erase | Locate | PinJob
ERASE_REFUSED = -1


class FlushNotice(NamedTuple):
    tenant: str


class PinNotice(NamedTuple):
    tenant: str
    name: str
    pin: NamedPin | None  # None removes it
    lapsed_ttl: float | None = None  # set if nobody removed it, but it was made longer ago than its ttl
    stamp: int = 0


class PinOffer(NamedTuple):
    """The last change to one name that a disk has been through."""

    tenant: str
    name_hash: bytes
    stamp: int  # 0 if the pin was made without a shared tier
    pin: NamedPin | None  # None if it was removed


Notice: TypeAlias = FlushNotice | PinNotice
