"""Pins: prefixes that eviction passes over, within a budget for each tenant."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from trunkline.cache.ordering import LowestFirst
from trunkline.cache.placement import Placement
from trunkline.cache.tree import Node, Tier, Tree
from trunkline.messages import MAX_PIN_NAMES
from trunkline.records import NamedPin, Namespace, PinRequest, Tokens, with_checkpoint


@dataclass(slots=True, eq=False)
class _Pin:
    end: Node
    name: str | None
    ttl: float
    last_used: float
    stored: bool

    def named(self) -> NamedPin:
        ttl = None if self.ttl == math.inf else self.ttl
        length = self.end.start if self.end.is_checkpoint else self.end.end
        return NamedPin(self.end.namespace, self.name or "", self.end.prefix()[:length], ttl)


class PinBook:
    """A pin keeps its nodes in the tree, and its charge, even while its rows have had to yield.

    Where the model needs checkpoints, a pin runs on through the one at its end, and is of use only whole.
    """

    def __init__(
        self,
        tree: Tree,
        placement: Placement,
        budget: int,
        clock: Callable[[], float],
        checkpoint_tokens: int = 0,
    ) -> None:
        self._checkpoint_tokens = checkpoint_tokens
        self.budget = budget  # tokens, for each tenant
        self.charged: Counter[str] = Counter()
        self.revision = 0  # counts changes to named pins
        self._tree = tree
        self._placement = placement
        self._clock = clock
        self._by_end: dict[Node, dict[str | None, _Pin]] = {}
        self._by_name: dict[tuple[str, str], _Pin] = {}
        # A use does not move a pin here, so the first may turn out to have longer to live.
        self._expiries = LowestFirst[_Pin](lambda pin: pin.last_used + pin.ttl)

    def room(self, namespace: Namespace, tokens: Tokens, name: str | None) -> int:
        """How many leading `tokens` a new pin could hold, in place of any pin with its name."""
        match = self._tree.match(namespace, with_checkpoint(tokens, self._checkpoint_tokens))
        shared = {node: match.overlap(node) for node in match.nodes if node.pins}
        left = self.budget - self.charged[namespace.tenant]
        if name is not None and (old := self._by_name.get((namespace.tenant, name))):
            left += sum(node.size - shared.get(node, 0) for node in old.end.upwards() if node.pins == 1)
        elif name is not None and self.names(namespace.tenant) >= MAX_PIN_NAMES:
            return 0
        room = sum(shared.values()) + left
        if self._checkpoint_tokens and room < len(tokens) + self._checkpoint_tokens:
            return 0
        return min(len(tokens), room)

    def add(self, tip: Node, request: PinRequest) -> bool:
        """Pins the way to `tip`, which is written. False if a named pin does not fit."""
        tokens = tip.prefix()[: request.length]
        length = self.room(tip.namespace, tokens, request.name)
        if request.name is not None and length < len(tokens):
            return False
        if not length:
            return True
        last = self._tree.boundary(tip, length)
        if (end := last.checkpoint if self._checkpoint_tokens else last) is None:
            return request.name is None
        ttl = math.inf if request.ttl is None else request.ttl
        pin = _Pin(end, request.name, ttl, self._clock(), request.stored)
        if request.name is None:
            if old := self._by_end.get(pin.end, {}).get(None):
                pin.ttl = max(ttl, old.ttl)
        else:
            old = self._by_name.get((tip.namespace.tenant, request.name))
        if old:
            self._remove(old)
        self._insert(pin)
        return True

    def remove(self, tenant: str, name: str | None) -> list[NamedPin]:
        """Removes one pin, or without a name all of the tenant's. Returns those that had names."""
        if name is None:
            pins = [pin for pin in self._all() if pin.end.namespace.tenant == tenant]
        else:
            pins = [self._by_name[tenant, name]] if self.has(tenant, name) else []
        removed = [pin.named() for pin in pins if pin.name is not None]
        for pin in pins:
            self._remove(pin)
        return removed

    def names(self, tenant: str) -> int:
        return sum(owner == tenant for owner, _ in self._by_name)

    def touch(self, nodes: list[Node]) -> None:
        pinned = takewhile(lambda node: node.pins, nodes)
        passed = [pins for node in pinned if (pins := self._by_end.get(node.checkpoint or node))]
        for pins in passed:
            for pin in pins.values():
                # An agent moves its pin on at each turn, and each one left behind costs a checkpoint.
                if pins is passed[-1] or pin.name is not None or not self._checkpoint_tokens:
                    pin.last_used = self._clock()

    def expire(self) -> None:
        while (first := self._expiries.lowest()) and first[0] <= (now := self._clock()):
            pin = first[1]
            if pin.last_used + pin.ttl <= now:
                self._remove(pin)
            else:
                self._expiries.remove(pin)
                self._expiries.add(pin)

    def has(self, tenant: str, name: str) -> bool:
        return (tenant, name) in self._by_name

    def named(self, tenant: str) -> list[NamedPin]:
        return [pin.named() for (owner, _), pin in self._by_name.items() if owner == tenant]

    def stored(self) -> list[NamedPin]:
        """Every tenant's named pins that are to come back after a restart."""
        return [pin.named() for pin in self._by_name.values() if pin.stored]

    def prefixes(self, tenant: str) -> list[tuple[Namespace, Tokens]]:
        return [(end.namespace, end.prefix()) for end in self._by_end if end.namespace.tenant == tenant]

    def ends(self) -> Iterator[Node]:
        """Where each pin ends, least recently used first. Sorted only if iterated."""
        for pin in sorted(self._all(), key=lambda pin: pin.last_used):
            yield pin.end

    def _all(self) -> Iterator[_Pin]:
        return (pin for pins in self._by_end.values() for pin in pins.values())

    def _insert(self, pin: _Pin) -> None:
        tenant = pin.end.namespace.tenant
        self._by_end.setdefault(pin.end, {})[pin.name] = pin
        if pin.name is not None:
            self._by_name[tenant, pin.name] = pin
            self.revision += 1
        self._expiries.add(pin)
        for node in pin.end.upwards():
            if not node.pins:
                self.charged[tenant] += node.size
            self._placement.change(node, pins=1)

    def _remove(self, pin: _Pin) -> None:
        tenant = pin.end.namespace.tenant
        self._expiries.remove(pin)
        del self._by_end[pin.end][pin.name]
        if not self._by_end[pin.end]:
            del self._by_end[pin.end]
        if pin.name is not None:
            del self._by_name[tenant, pin.name]
            self.revision += 1
        for node in list(pin.end.upwards()):
            self._placement.change(node, pins=-1)
            if not node.pins:
                self.charged[tenant] -= node.size
                if node.tier is Tier.NOWHERE:
                    self._placement.drop(node)
