"""The named pins of every model that has used the disk tier's folder, as they are kept in memory."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.records import NamedPin
from trunkline.tier_jobs import ChangePin, PinKey, PinOffer, hash_of_name, key_of_pin


class StampKey(NamedTuple):
    model: bytes
    tenant: str
    name_hash: bytes


def stamp_key(model: bytes, key: PinKey) -> StampKey:
    return StampKey(model, key[0], hash_of_name(key[1]))


@dataclass(frozen=True, slots=True)
class PinTable:
    """Never changed in place, so any thread may read one, and a change that the disk refuses is dropped.

    A name that other folders may have too has the stamp of its last change, and keeps it once it is removed.
    """

    _by_model: dict[bytes, dict[PinKey, NamedPin]] = field(default_factory=dict)
    stamps: dict[StampKey, int] = field(default_factory=dict)

    @classmethod
    def read(cls, pins: Mapping[bytes, list[NamedPin]], stamps: dict[StampKey, int]) -> "PinTable":
        return cls({model: {key_of_pin(pin): pin for pin in its} for model, its in pins.items()}, stamps)

    def __iter__(self) -> Iterator[tuple[bytes, NamedPin]]:
        return ((model, pin) for model, pins in self._by_model.items() for pin in pins.values())

    def of(self, fingerprint: bytes) -> list[NamedPin]:
        return list(self._by_model.get(fingerprint, {}).values())

    def lists(self) -> dict[bytes, list[NamedPin]]:
        return {model: self.of(model) for model in self._by_model}

    def stamp(self, fingerprint: bytes, key: PinKey) -> int:
        return self.stamps.get(stamp_key(fingerprint, key), 0)

    def offers(self, fingerprint: bytes) -> list[PinOffer]:
        pins = self._by_stamp_key()
        keys = [key for key in pins | self.stamps if key.model == fingerprint]
        return [PinOffer(key.tenant, key.name_hash, self.stamps.get(key, 0), pins.get(key)) for key in keys]

    def merged(self, other: "PinTable") -> "PinTable":
        """For each name, the later of the two tables' changes. Ours wins a tie."""
        pins, stamps, theirs = self._by_stamp_key(), dict(self.stamps), other._by_stamp_key()
        for key in theirs | other.stamps:
            stamp = other.stamps.get(key, 0)
            if stamp > stamps.get(key, 0 if key in pins else -1):
                stamps[key] = stamp
                if key in theirs:
                    pins[key] = theirs[key]
                else:
                    pins.pop(key, None)
        lists: dict[bytes, list[NamedPin]] = {model: [] for model in self._by_model | other._by_model}
        for key, pin in pins.items():
            lists[key.model].append(pin)
        return PinTable.read(lists, {key: stamp for key, stamp in stamps.items() if stamp})

    def without_unstamped(self) -> "PinTable":
        """What other folders may have. Removing an unstamped pin leaves no word for a copy to hear."""
        pins = {model: its.items() for model, its in self._by_model.items()}
        kept = {
            model: {key: pin for key, pin in its if self.stamp(model, key)} for model, its in pins.items()
        }
        return PinTable(kept, self.stamps)

    def stamped(self, stamp: int) -> "PinTable":
        """Gives it to the pins that have none."""
        return PinTable(self._by_model, dict.fromkeys(self._by_stamp_key(), stamp) | self.stamps)

    def with_changes(
        self, fingerprint: bytes, changes: Mapping[PinKey, NamedPin | None], stamps: Mapping[PinKey, int]
    ) -> "PinTable":
        pins = {**self._by_model.get(fingerprint, {}), **changes}
        all_stamps = self.stamps | {stamp_key(fingerprint, key): stamp for key, stamp in stamps.items()}
        return PinTable(
            self._by_model | {fingerprint: {key: pin for key, pin in pins.items() if pin}},
            {key: stamp for key, stamp in all_stamps.items() if stamp},
        )

    def after(self, job: ChangePin, fingerprint: bytes) -> "PinTable":
        table = self
        for model in self._by_model if job.all_models and not job.pin else [fingerprint]:
            keys = [key_of_pin(job.pin)] if job.pin else filter(job.covers, self._by_model.get(model, ()))
            known = {key: self.stamp(model, key) for key in keys}
            now = job.stamp or time.time_ns()
            stamps = {key: max(now, stamp + 1) for key, stamp in known.items() if stamp or job.stamp}
            table = table.with_changes(model, dict.fromkeys(known, job.pin), stamps)
        return table

    def _by_stamp_key(self) -> dict[StampKey, NamedPin]:
        return {stamp_key(model, key_of_pin(pin)): pin for model, pin in self}
