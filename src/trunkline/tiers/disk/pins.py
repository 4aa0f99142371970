"""The named pins of every model that has used the disk tier's folder, as they are kept in memory."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.records import NamedPin
from trunkline.tier_jobs import ChangePin, PinKey, StoredPin, hash_of_name, key_of_pin


class StampKey(NamedTuple):
    model: bytes
    tenant: str
    name_hash: bytes


def stamp_key(model: bytes, key: PinKey) -> StampKey:
    return StampKey(model, key[0], hash_of_name(key[1]))


@dataclass(frozen=True, slots=True)
class PinTable:
    """Never changed once read, so any thread may read one, and a change that the disk refuses is dropped.

    A name that other folders may have too has the stamp of its last change, and keeps it once it is removed.
    """

    by_model: dict[bytes, dict[PinKey, NamedPin]] = field(default_factory=dict)
    stamps: dict[StampKey, int] = field(default_factory=dict)

    def __iter__(self) -> Iterator[tuple[bytes, NamedPin]]:
        return ((model, pin) for model, pins in self.by_model.items() for pin in pins.values())

    def stamp(self, fingerprint: bytes, key: PinKey) -> int:
        return self.stamps.get(stamp_key(fingerprint, key), 0)

    def stored_pins(self, fingerprint: bytes) -> list[StoredPin]:
        pins = self.by_stamp_key()
        keys = [key for key in pins | self.stamps if key.model == fingerprint]
        return [StoredPin(key.tenant, key.name_hash, self.stamps.get(key, 0), pins.get(key)) for key in keys]

    def merged(self, other: "PinTable") -> "PinTable":
        """For each name, the later of the two tables' changes. Ours wins a tie."""
        pins, stamps, theirs = self.by_stamp_key(), dict(self.stamps), other.by_stamp_key()
        for key in theirs | other.stamps:
            stamp = other.stamps.get(key, 0)
            if stamp > stamps.get(key, 0 if key in pins else -1):
                stamps[key] = stamp
                if key in theirs:
                    pins[key] = theirs[key]
                else:
                    pins.pop(key, None)
        by_model: dict[bytes, dict[PinKey, NamedPin]] = {
            model: {} for model in self.by_model | other.by_model
        }
        for key, pin in pins.items():
            by_model[key.model][key_of_pin(pin)] = pin
        return PinTable(by_model, {key: stamp for key, stamp in stamps.items() if stamp})

    def without_unstamped(self) -> "PinTable":
        """The pins that other folders may copy. Removing an unstamped one leaves no record to tell them."""
        kept = {
            model: {key: pin for key, pin in pins.items() if self.stamp(model, key)}
            for model, pins in self.by_model.items()
        }
        return PinTable(kept, self.stamps)

    def stamped(self, stamp: int) -> "PinTable":
        """Gives `stamp` to the pins that have none."""
        return PinTable(self.by_model, dict.fromkeys(self.by_stamp_key(), stamp) | self.stamps)

    def with_changes(
        self, fingerprint: bytes, changes: Mapping[PinKey, NamedPin | None], stamps: Mapping[PinKey, int]
    ) -> "PinTable":
        pins = {**self.by_model.get(fingerprint, {}), **changes}
        all_stamps = self.stamps | {stamp_key(fingerprint, key): stamp for key, stamp in stamps.items()}
        return PinTable(
            self.by_model | {fingerprint: {key: pin for key, pin in pins.items() if pin}},
            {key: stamp for key, stamp in all_stamps.items() if stamp},
        )

    def after(self, job: ChangePin, fingerprint: bytes) -> "PinTable":
        table = self
        for model in self.by_model if job.all_models and not job.pin else [fingerprint]:
            keys = [key_of_pin(job.pin)] if job.pin else filter(job.covers, self.by_model.get(model, ()))
            known = {key: self.stamp(model, key) for key in keys}
            now = job.stamp or time.time_ns()
            stamps = {key: max(now, stamp + 1) for key, stamp in known.items() if stamp or job.stamp}
            table = table.with_changes(model, dict.fromkeys(known, job.pin), stamps)
        return table

    def by_stamp_key(self) -> dict[StampKey, NamedPin]:
        return {stamp_key(model, key_of_pin(pin)): pin for model, pin in self}
