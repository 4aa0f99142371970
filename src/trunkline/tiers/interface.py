"""What the engine needs from the tiers, and what storage needs from the pools."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from trunkline.records import NamedPin, Namespace, Slots, Tokens
from trunkline.tier_jobs import Divergence, HostCopy, Notice, PinOffer, Save, StorageJob

HURRY_SECONDS = 0.25


class KvAccess(Protocol):
    """Blocking access to tokens' state, from any thread.

    State is one CPU tensor for each pool, [tokens, planes, dim]. Nobody else writes to the slots in the
    meantime, since the cache holds them until the job that names them is collected.
    """

    def empty(self, tokens: int) -> list[Tensor]:
        """Uninitialized state of the right shapes and dtypes."""

    def read(self, device_slots: Slots, host_slots: Slots) -> list[Tensor]:
        """The tokens in `device_slots`, then those in `host_slots`."""

    def write(self, device_slots: Slots, state: list[Tensor]) -> None: ...


class HostCopier(Protocol):
    """Runs copies between the device and host tiers beside the compute."""

    def submit(self, copy: HostCopy) -> None: ...

    def finished(self) -> int:
        """How many copies, counted in the order submitted, are complete."""


class Storage(Protocol):
    """A tier that outlives the process. It works in the background, and any failure is a logged miss."""

    compute_rate: float  # the engine's measured prefill tokens a second; 0 until it knows
    paced: bool  # whether the model is using the cores that saves would use

    def submit(self, job: StorageJob) -> None:
        """A load may overtake saves, but never an erase. Pin jobs overtake both, and keep their own order.

        Only one `ChangePin` may be open at a time.
        """

    def collect(self) -> list[tuple[StorageJob, int]]:
        """The jobs that have ended since the last call, with the tokens filled, 0 or ERASE_REFUSED."""

    def stored_length(self, namespace: Namespace, tokens: Tokens) -> int:
        """The deepest position before the last token at which a load could let a request start."""

    def divergence(self, namespace: Namespace, tokens: Tokens) -> Divergence:
        """As far as is known without I/O."""

    def hurry(self) -> None:
        """A request is waiting for slots that saves hold: end them in `HURRY_SECONDS`, written or not."""

    def found_pins(self) -> list[NamedPin]:
        """All of this model's, once after each time that they are read: at start-up, or after a fault."""

    def found_offers(self) -> list[PinOffer]:
        """Likewise, with their stamps and with the removals, for the other replicas."""

    def close(self, last: Iterable[Save] = ()) -> None:
        """Finishes every job and then `last`, one at a time and at full speed, and lets go of the store."""


class Peers(Protocol):
    """The other replicas. No call waits for them."""

    def news(self) -> list[Notice]:
        """What they have done since the last call. Each flush must be followed by a relayed `Erase`."""

    def offer(self, offer: PinOffer) -> None:
        """Tells them of a change from an earlier run. Of it and their word on its name, the later holds."""

    def hurry(self) -> None:
        """Starts the next exchange of notices at once."""

    def has_exchanged(self, tenant: str, since: float) -> bool | None:
        """Whether all notices up to that monotonic time have passed, both ways. None while they yet may."""
