"""What the engine needs from the tiers, and what storage needs from the pools."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from trunkline.records import Slots
from trunkline.tier_jobs import Claim, HostCopy, Save, StorageJob, StorageResult, StoredPin

SAVE_DEADLINE_SECONDS = 0.25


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
    """A tier that outlives the process. Only `close` waits for I/O, and any failure is a logged miss."""

    compute_rate: float  # the engine's measured prefill tokens a second; 0 until it knows
    paced: bool  # whether the model is using the cores that saves would use

    def submit(self, job: StorageJob) -> None:
        """A load may overtake saves, but never an erase. Pin jobs overtake both, and keep their own order.

        Only one `ChangePin` may be open at a time.
        """

    def collect(self) -> list[StorageResult]:
        """One result for each job that has ended since the last call, and what peers want of our claims."""

    def release(self, claim: Claim) -> None:
        """Nothing more will be saved for it, so the other replicas should stop waiting."""

    def expedite_saves(self) -> None:
        """A request needs slots that saves hold: end them in `SAVE_DEADLINE_SECONDS`, written or not."""

    def found_pins(self) -> list[StoredPin]:
        """This model's pins and removals, once after they are read: at start-up, or after a fault."""

    def close(self, last: Iterable[Save] = ()) -> None:
        """Finishes every job and then `last`, one at a time and at full speed, and lets go of the store."""
