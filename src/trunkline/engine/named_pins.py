"""Keeps storage's list of named pins in step with the cache's."""

from trunkline.cache.pins import PinBook
from trunkline.records import NamedPin
from trunkline.tiers.interface import Storage


class NamedPins:
    def __init__(self, book: PinBook, storage: Storage | None) -> None:
        self._book = book
        self._storage = storage
        self._stored_revision: int | None = book.revision
        # Stored pins that this run does not hold (its cache is smaller, say). They stay for a later one.
        stored = storage.named_pins() if storage else []
        self.dormant = {(pin.namespace.tenant, pin.name): pin for pin in stored}

    def of(self, tenant: str) -> list[NamedPin]:
        return self._book.named(tenant) + [pin for (owner, _), pin in self.dormant.items() if owner == tenant]

    def remove(self, tenant: str, name: str | None) -> list[NamedPin]:
        dormant = [key for key in self.dormant if key[0] == tenant and name in (None, key[1])]
        if dormant:
            self._stored_revision = None
        return self._book.remove(tenant, name) + [self.dormant.pop(key) for key in dormant]

    def store_if_changed(self) -> None:
        if self._storage and self._stored_revision != self._book.revision:
            self._stored_revision = self._book.revision
            self.dormant = {key: pin for key, pin in self.dormant.items() if not self._book.has(*key)}
            self._storage.remember_pins([*self._book.stored(), *self.dormant.values()])
