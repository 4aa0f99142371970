"""Pins: prefixes that eviction passes over, within a budget for each tenant."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, takewhile

from trunkline.cache.eviction.ordering import LowestFirst
from trunkline.cache.placement import Placement
from trunkline.cache.tree import Node, Tier, Tree
from trunkline.messages import MAX_PIN_NAMES
from trunkline.records import NamedPin, Namespace, PinRequest, Tokens, with_checkpoint
from trunkline.tier_jobs import PinKey


@dataclass(slots=True, eq=False)
class _Pin:
    end: Node
    name: str | None
    ttl: float
    last_used: float

    def named(self) -> NamedPin:
        ttl = None if self.ttl == math.inf else self.ttl
        length = self.end.start if self.end.is_checkpoint else self.end.end
        return NamedPin(self.end.namespace, self.name or "", self.end.prefix()[:length], ttl)


class PinAccounting:
    """A pin keeps its nodes in the tree, and its charge, even while its rows have had to yield.

    Where the model needs checkpoints, a pin runs on through the one at its end, and is of use only whole.

    A named pin is first *staged*: it holds its nodes, beside any pin that it is to replace, until it is
    confirmed or withdrawn. Either outcome fits the budget.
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
        self.staged: dict[PinKey, _Pin] = {}
        self.lapsed: list[NamedPin] = []  # those that have expired, for the engine to take
        self._tree = tree
        self._placement = placement
        self._clock = clock
        self._by_end: dict[Node, list[_Pin]] = {}
        self._by_name: dict[PinKey, _Pin] = {}
        # A use does not move a pin here, so the first may turn out to have longer to live.
        self._expiries = LowestFirst[_Pin](lambda pin: pin.last_used + pin.ttl)

    def room(self, namespace: Namespace, tokens: Tokens, name: str | None) -> int:
        """How many leading `tokens` a new pin could hold, in place of any pin with its name."""
        tenant = namespace.tenant
        match = self._tree.match(namespace, with_checkpoint(tokens, self._checkpoint_tokens))
        shared = {node: match.overlap(node) for node in match.nodes if node.pins}
        left = self.budget - self.charged[tenant]
        for key, new in self.staged.items():
            if key[0] == tenant and (old := self._by_name.get(key)):  # one of the two is about to go
                own_nodes = [_own_nodes(old), _own_nodes(new)]
                left += min(sum(node.size for node in nodes) for nodes in own_nodes)
                shared = {node: size for node, size in shared.items() if node not in chain(*own_nodes)}
        if name is not None and (old := self._by_name.get((tenant, name))):
            left += sum(node.size - shared.get(node, 0) for node in _own_nodes(old))
        elif name is not None and self.names(tenant) >= MAX_PIN_NAMES:
            return 0
        room = sum(shared.values()) + max(0, left)
        if self._checkpoint_tokens and room < len(tokens) + self._checkpoint_tokens:
            return 0
        return min(len(tokens), room)

    def add(self, tip: Node, request: PinRequest) -> bool:
        """Pins the way to `tip`, which is written. A named pin is staged; False if it does not fit."""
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
        pin = _Pin(end, request.name, ttl, self._clock())
        if request.name is not None:
            assert (tip.namespace.tenant, request.name) not in self.staged
            self.staged[tip.namespace.tenant, request.name] = pin
        else:
            if old := next((other for other in self._by_end.get(end, ()) if other.name is None), None):
                pin.ttl = max(ttl, old.ttl)
                self._remove(old)
            self._expiries.add(pin)
        self._hold(pin)
        return True

    def confirm(self, key: PinKey) -> None:
        """The staged pin takes its name, and its ttl starts."""
        if old := self._by_name.get(key):
            self._remove(old)
        pin = self._by_name[key] = self.staged.pop(key)
        pin.last_used = self._clock()
        self._expiries.add(pin)

    def withdraw(self, key: PinKey) -> None:
        self._let_go(self.staged.pop(key))

    def remove(self, tenant: str, name: str | None) -> list[NamedPin]:
        """Removes one pin, or without a name all of the tenant's but the staged. Returns those with names."""
        if name is None:
            pins = [
                pin for pin in self._all() if pin.end.namespace.tenant == tenant and pin in self._expiries
            ]
        else:
            pins = [self._by_name[tenant, name]] if self.has(tenant, name) else []
        removed = [pin.named() for pin in pins if pin.name is not None]
        for pin in pins:
            self._remove(pin)
        return removed

    def names(self, tenant: str) -> int:
        return sum(owner == tenant for owner, _ in self._by_name.keys() | self.staged.keys())

    def touch(self, nodes: list[Node]) -> None:
        pinned = takewhile(lambda node: node.pins, nodes)
        passed = [pins for node in pinned if (pins := self._by_end.get(node.checkpoint or node))]
        for pins in passed:
            for pin in pins:
                # An agent moves its pin on at each turn, and each one left behind costs a checkpoint.
                if pins is passed[-1] or pin.name is not None or not self._checkpoint_tokens:
                    pin.last_used = self._clock()

    def expire(self) -> None:
        while (first := self._expiries.lowest()) and first[0] <= (now := self._clock()):
            pin = first[1]
            if pin.last_used + pin.ttl <= now:
                if pin.name is not None:
                    self.lapsed.append(pin.named())
                self._remove(pin)
            else:
                self._expiries.remove(pin)
                self._expiries.add(pin)

    def has(self, tenant: str, name: str) -> bool:
        return (tenant, name) in self._by_name

    def named(self, tenant: str) -> list[NamedPin]:
        return [pin.named() for (owner, _), pin in self._by_name.items() if owner == tenant]

    def namespaces(self, tenant: str) -> set[Namespace]:
        return {end.namespace for end in self._by_end if end.namespace.tenant == tenant}

    def prefixes(self, tenant: str) -> list[tuple[Namespace, Tokens]]:
        return [(end.namespace, end.prefix()) for end in self._by_end if end.namespace.tenant == tenant]

    def ends(self) -> Iterator[Node]:
        """Where each pin ends, least recently used first. Sorted only if iterated."""
        for pin in sorted(self._all(), key=lambda pin: pin.last_used):
            yield pin.end

    def _all(self) -> Iterator[_Pin]:
        return (pin for pins in self._by_end.values() for pin in pins)

    def _hold(self, pin: _Pin) -> None:
        self._by_end.setdefault(pin.end, []).append(pin)
        for node in pin.end.upwards():
            if not node.pins:
                self.charged[node.namespace.tenant] += node.size
            self._placement.change(node, pins=1)

    def _remove(self, pin: _Pin) -> None:
        self._expiries.remove(pin)
        if pin.name is not None:
            del self._by_name[pin.end.namespace.tenant, pin.name]
        self._let_go(pin)

    def _let_go(self, pin: _Pin) -> None:
        tenant = pin.end.namespace.tenant
        self._by_end[pin.end].remove(pin)
        if not self._by_end[pin.end]:
            del self._by_end[pin.end]
        for node in list(pin.end.upwards()):
            self._placement.change(node, pins=-1)
            if not node.pins:
                self.charged[tenant] -= node.size
                if node.tier is Tier.NOWHERE:
                    self._placement.drop(node)


def _own_nodes(pin: _Pin) -> list[Node]:
    """Those that no other pin passes through."""
    return [node for node in pin.end.upwards() if node.pins == 1]
