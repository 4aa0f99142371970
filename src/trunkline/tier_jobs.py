"""What the scheduler asks of the tiers, and what they answer."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from trunkline.records import NamedPin, Namespace, Slots, Tokens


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
    wishes: list[int] = field(default_factory=list)  # where they would like checkpoints; replaced at any time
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
    """Remove what storage holds for a tenant, earlier saves included, but for the `keep` prefixes."""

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


StorageJob: TypeAlias = Load | Save | Erase | Locate
ERASE_REFUSED = -1


class FlushNotice(NamedTuple):
    tenant: str


class PinNotice(NamedTuple):
    tenant: str
    name: str
    pin: NamedPin | None  # None removes it


Notice: TypeAlias = FlushNotice | PinNotice
