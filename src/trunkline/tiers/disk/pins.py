"""The named pins of every model that has used the disk tier's folder, as they are kept in memory."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from trunkline.records import NamedPin, PinKey, key_of_pin
from trunkline.tier_jobs import ChangePin, RecordPins, StoredPin, hash_of_name


class PinId(NamedTuple):
    model: bytes  # its fingerprint
    tenant: str
    name_hash: bytes


def pin_id(model: bytes, key: PinKey) -> PinId:
    return PinId(model, key[0], hash_of_name(key[1]))


class PinRecord(NamedTuple):
    """A name that other folders may have too has the stamp of its last change, and keeps it once removed."""

    pin: NamedPin | None = None
    stamp: int = 0


PinChanges: TypeAlias = Mapping[PinId, PinRecord]


@dataclass(slots=True)
class PinTable:
    models: set[bytes] = field(default_factory=set)  # with those that have no pins
    records: dict[PinId, PinRecord] = field(default_factory=dict)  # oldest first

    def __iter__(self) -> Iterator[tuple[bytes, NamedPin]]:
        return ((key.model, pin) for key, (pin, _) in self.records.items() if pin)

    def __getitem__(self, key: PinId) -> PinRecord:
        return self.records.get(key, PinRecord())

    def stored_pins(self, model: bytes) -> list[StoredPin]:
        """Any thread may call this."""
        records = self.records.copy().items()
        return [
            StoredPin(key.tenant, key.name_hash, at, pin) for key, (pin, at) in records if key.model == model
        ]

    def update(self, changes: PinChanges) -> None:
        for key, record in changes.items():
            if record.pin or record.stamp:
                self.records[key] = record
            else:
                self.records.pop(key, None)

    def updated(self, changes: PinChanges) -> "PinTable":
        table = PinTable(set(self.models), dict(self.records))
        table.update(changes)
        return table

    def merged(self, other: "PinTable") -> "PinTable":
        """For each name, the later of the two tables' changes. Ours wins a tie."""
        later = {
            key: record
            for key, record in other.records.items()
            if key not in self.records or record.stamp > self[key].stamp
        }
        return PinTable(self.models | other.models, self.records | later)

    def without_unstamped(self) -> "PinTable":
        """The pins that other folders may copy. Removing an unstamped one leaves no record to tell them."""
        return PinTable(set(self.models), {key: each for key, each in self.records.items() if each.stamp})

    def stamped(self, stamp: int) -> "PinTable":
        """Gives `stamp` to the pins that have none."""
        return self.updated({key: PinRecord(pin, own or stamp) for key, (pin, own) in self.records.items()})

    def changes_for(self, job: ChangePin, model: bytes) -> dict[PinId, PinRecord]:
        models = self.models if job.all_models and not job.pin else {model}
        if job.name is None:
            keys = [key for key in self.records if key.tenant == job.tenant and key.model in models]
        else:
            keys = [pin_id(each, (job.tenant, job.name)) for each in models]
        now = job.stamp or time.time_ns()
        return {
            key: PinRecord(job.pin, max(now, self[key].stamp + 1) if self[key].stamp or job.stamp else 0)
            for key in keys
            if job.pin or self[key].pin
        }


def undoing(job: ChangePin, before: PinChanges, model: bytes) -> RecordPins:
    """Gives one model back the records that it had `before` the job."""
    ours = {
        key_of_pin(named): record
        for key, record in before.items()
        if key.model == model and (named := record.pin or job.pin)
    }
    pins = {key: record.pin for key, record in ours.items()}
    return RecordPins(pins, {key: record.stamp for key, record in ours.items()})
