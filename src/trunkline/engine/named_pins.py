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
        return [
            pin for pin in (*self._book.named(), *self.dormant.values()) if pin.namespace.tenant == tenant
        ]

    def remove(self, tenant: str, name: str) -> list[NamedPin]:
        dormant = self.dormant.pop((tenant, name), None)
        self._stored_revision = None
        return self._book.remove(tenant, name) or ([dormant] if dormant else [])

    def store_if_changed(self) -> None:
        if self._storage and self._stored_revision != self._book.revision:
            self._stored_revision = self._book.revision
            live = self._book.named()
            for pin in live:
                self.dormant.pop((pin.namespace.tenant, pin.name), None)
            self._storage.remember_pins([*live, *self.dormant.values()])
