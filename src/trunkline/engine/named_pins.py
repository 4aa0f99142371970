"""Keeps storage's list of named pins, and the other replicas', in step with the cache's."""

import time

from trunkline.cache.pins import PinBook
from trunkline.records import NamedPin
from trunkline.tier_jobs import PinNotice
from trunkline.tiers.interface import Peers, Storage


class NamedPins:
    def __init__(self, book: PinBook, storage: Storage | None, peers: Peers | None = None) -> None:
        self._book = book
        self._storage = storage
        self._peers = peers
        self._stored_revision: int | None = book.revision
        # Stored pins that this run does not hold (its cache is smaller, say). They stay for a later one.
        stored = storage.named_pins() if storage else []
        self.dormant = {(pin.namespace.tenant, pin.name): pin for pin in stored}
        self._known = dict(self.dormant)  # as last stored or heard of, and so no news to the others
        self._lapses_at: dict[tuple[str, str], float] = {}  # for dormant pins that came with a ttl
        for key, pin in self.dormant.items():
            if peers and pin.ttl is None:
                peers.announce(PinNotice(*key, pin), is_old=True)

    def of(self, tenant: str) -> list[NamedPin]:
        return self._book.named(tenant) + [pin for (owner, _), pin in self.dormant.items() if owner == tenant]

    def remove(self, tenant: str, name: str | None) -> list[NamedPin]:
        self.store_if_changed()
        removed = self._drop(tenant, name)
        for pin in removed:
            if self._known.pop((tenant, pin.name), None) and self._peers:
                self._peers.announce(PinNotice(tenant, pin.name, None))
        return removed

    def hear(self, notice: PinNotice) -> None:
        """A new pin is dormant until a request has brought its state."""
        key = notice.tenant, notice.name
        self._drop(*key)
        self._known.pop(key, None)
        self._lapses_at.pop(key, None)
        if notice.pin:
            self.dormant[key] = self._known[key] = notice.pin
            self._stored_revision = None
            if notice.pin.ttl is not None:
                self._lapses_at[key] = time.monotonic() + notice.pin.ttl

    def renew(self, pin: NamedPin) -> None:
        """A pin that is made again is news too: elsewhere it may have lapsed, or be about to."""
        key = pin.namespace.tenant, pin.name
        if self._peers and self._known.get(key) == pin:
            self._peers.announce(PinNotice(*key, pin))

    def store_if_changed(self) -> None:
        if self._lapses_at:
            self._drop_lapsed()
        if not self._storage or self._stored_revision == self._book.revision:
            return
        self._stored_revision = self._book.revision
        self.dormant = {key: pin for key, pin in self.dormant.items() if not self._book.has(*key)}
        pins = {(pin.namespace.tenant, pin.name): pin for pin in self._book.stored()} | self.dormant
        self._storage.remember_pins(list(pins.values()))
        for key, pin in pins.items():  # one that has expired here may be in use elsewhere, so that is no news
            if self._peers and self._known.get(key) != pin:
                self._peers.announce(PinNotice(*key, pin))
        self._known = pins

    def _drop_lapsed(self) -> None:
        self._lapses_at = {key: at for key, at in self._lapses_at.items() if key in self.dormant}
        for key, lapses_at in self._lapses_at.items():
            if lapses_at < time.monotonic():
                del self.dormant[key]
                self._stored_revision = None

    def _drop(self, tenant: str, name: str | None) -> list[NamedPin]:
        dormant = [key for key in self.dormant if key[0] == tenant and name in (None, key[1])]
        if dormant:
            self._stored_revision = None
        return self._book.remove(tenant, name) + [self.dormant.pop(key) for key in dormant]
