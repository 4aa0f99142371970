"""The named pins of every model that has used the disk tier's folder, as they are kept in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trunkline.records import NamedPin
from trunkline.tier_jobs import ChangePin, PinKey, key_of_pin


@dataclass(frozen=True, slots=True)
class PinTable:
    """Never changed in place, so any thread may read one, and a change that the disk refuses is dropped."""

    _by_model: dict[bytes, dict[PinKey, NamedPin]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[tuple[bytes, NamedPin]]:
        return ((model, pin) for model, pins in self._by_model.items() for pin in pins.values())

    def of(self, fingerprint: bytes) -> list[NamedPin]:
        return list(self._by_model.get(fingerprint, {}).values())

    def lists(self) -> dict[bytes, list[NamedPin]]:
        return {model: self.of(model) for model in self._by_model}

    def with_found(self, found: Mapping[bytes, list[NamedPin]]) -> "PinTable":
        """Of two pins with one name, the one that is here already stays."""
        merged = {model: {key_of_pin(pin): pin for pin in pins} for model, pins in found.items()}
        for model, pins in self._by_model.items():
            merged[model] = merged.get(model, {}) | pins
        return PinTable(merged)

    def with_changes(self, fingerprint: bytes, changes: Mapping[PinKey, NamedPin | None]) -> "PinTable":
        pins = {**self._by_model.get(fingerprint, {}), **changes}
        return PinTable(self._by_model | {fingerprint: {key: pin for key, pin in pins.items() if pin}})

    def after(self, job: ChangePin, fingerprint: bytes) -> "PinTable":
        if job.pin:
            return self.with_changes(fingerprint, {key_of_pin(job.pin): job.pin})
        table = self
        for model, pins in self._by_model.items():
            if model == fingerprint or job.all_models:
                table = table.with_changes(model, {key: None for key in pins if job.covers(key)})
        return table
