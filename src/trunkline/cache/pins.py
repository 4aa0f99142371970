"""Pins: prefixes that eviction passes over, within a budget for each tenant."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from trunkline.cache.eviction.ordering import LowestFirst
from trunkline.cache.placement import Placement
from trunkline.cache.tree import Node, Tier
from trunkline.messages import MAX_PIN_NAMES
from trunkline.records import NamedPin, Namespace, PinKey, PinRequest, Tokens, key_of_pin, with_checkpoint
from trunkline.tier_jobs import KeptPrefix


@dataclass(slots=True, eq=False)
class _Pin:
    end: Node
    named: NamedPin | None
    ttl: float
    last_used: float


class PinAccounting:
    """Holds pinned nodes, and charges them to their tenant. `engine.named_pins` decides about names.

    A pin keeps its nodes in the tree, and its charge, even if their KV has had to be evicted. Where the
    model needs checkpoints, a pin includes the one at its end, and is useless without it.

    A named pin is first *staged*: it holds its nodes, beside any pin that it is to replace, until it is
    confirmed or withdrawn. Either outcome fits the budget.
    """

    def __init__(
        self,
        placement: Placement,
        budget: int,
        clock: Callable[[], float],
        checkpoint_tokens: int,
    ) -> None:
        self._checkpoint_tokens = checkpoint_tokens
        self.budget = budget  # tokens, for each tenant
        self.charged: Counter[str] = Counter()
        self.staged: dict[PinKey, _Pin] = {}
        self.lapsed: list[NamedPin] = []  # those that have expired, for the engine to take
        self._tree = placement.tree
        self._placement = placement
        self.clock = clock
        self._by_end: dict[Node, list[_Pin]] = {}
        self._by_name: dict[PinKey, _Pin] = {}
        # A use does not reorder these, so `expire` checks the first one again.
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
                for node in own_nodes[0] + own_nodes[1]:
                    shared.pop(node, None)
        if name is not None and (old := self._by_name.get((tenant, name))):
            left += sum(node.size - shared.get(node, 0) for node in _own_nodes(old))
        elif name is not None and self.names(tenant) >= MAX_PIN_NAMES:
            return 0
        room = sum(shared.values()) + max(0, left)
        if self._checkpoint_tokens and room < len(tokens) + self._checkpoint_tokens:
            return 0
        return min(len(tokens), room)

    def add(self, tip: Node, request: PinRequest) -> bool:
        """Pins a prefix of the written path to `tip`. A named pin is staged; False if it does not fit."""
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
        pin = _Pin(end, None, ttl, self.clock())
        self._hold(pin)  # before any older one goes, which would take an evicted end out of the tree
        if request.name is not None:
            assert (tip.namespace.tenant, request.name) not in self.staged
            pin.named = request.named_pin(tip.namespace, tokens)
            self.staged[tip.namespace.tenant, request.name] = pin
        else:
            if old := next((other for other in self._by_end[end][:-1] if not other.named), None):
                pin.ttl = max(ttl, old.ttl)
                self._remove(old)
            self._expiries.add(pin)
        return True

    def confirm(self, key: PinKey) -> None:
        """The staged pin takes its name, and its ttl starts."""
        if old := self._by_name.get(key):
            self._remove(old)
        pin = self._by_name[key] = self.staged.pop(key)
        pin.last_used = self.clock()
        self._expiries.add(pin)

    def withdraw(self, key: PinKey) -> None:
        self._release(self.staged.pop(key))

    def remove(self, tenant: str, name: str | None) -> list[NamedPin]:
        """Removes one pin, or without a name all of the tenant's that are not staged. Returns the named."""
        if name is None:
            pins = [pin for end in self.ends_of(tenant) for pin in self._by_end[end] if pin in self._expiries]
        else:
            pins = [self._by_name[tenant, name]] if self.has(tenant, name) else []
        for pin in pins:
            self._remove(pin)
        return [pin.named for pin in pins if pin.named]

    def names(self, tenant: str) -> int:
        return sum(owner == tenant for owner, _ in self._by_name.keys() | self.staged.keys())

    def touch(self, nodes: list[Node]) -> None:
        pinned = takewhile(lambda node: node.pins, nodes)
        passed = [pins for node in pinned if (pins := self._by_end.get(node.checkpoint or node))]
        for pins in passed:
            for pin in pins:
                # An agent moves its pin on at each turn, and each one left behind costs a checkpoint.
                if pins is passed[-1] or pin.named or not self._checkpoint_tokens:
                    pin.last_used = self.clock()

    def expire(self) -> None:
        while (first := self._expiries.lowest()) and first[0] <= (now := self.clock()):
            pin = first[1]
            if pin.last_used + pin.ttl <= now:
                if pin.named:
                    self.lapsed.append(pin.named)
                self._remove(pin)
            else:
                self._expiries.remove(pin)
                self._expiries.add(pin)

    def has(self, tenant: str, name: str) -> bool:
        return (tenant, name) in self._by_name

    def get(self, key: PinKey) -> NamedPin | None:
        return self._by_name[key].named if key in self._by_name else None

    def named(self) -> dict[PinKey, NamedPin]:
        return {key: pin.named for key, pin in self._by_name.items() if pin.named}

    def ends_of(self, tenant: str) -> list[Node]:
        return [end for end in self._by_end if end.namespace.tenant == tenant]

    def prefixes(self, tenant: str) -> list[KeptPrefix]:
        """A copy of the pinned tokens, for other threads. Pins inside longer ones are left out."""
        ends = [end for end in self.ends_of(tenant) if end.pins == len(self._by_end[end])]
        lineages = {end: end.lineage() for end in ends}
        copies = {node: node.tokens[:] for node in set().union(*lineages.values())}
        return [KeptPrefix(end.namespace, [copies[node] for node in lineages[end]]) for end in ends]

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
        if pin.named:
            del self._by_name[key_of_pin(pin.named)]
        self._release(pin)

    def _release(self, pin: _Pin) -> None:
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
    """The nodes that no other pin passes through."""
    return [node for node in pin.end.upwards() if node.pins == 1]
