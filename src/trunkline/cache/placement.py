"""Which tier holds each node, and in which slots. Slots change owners only here.

    free <----- drop ------ DEVICE --- evict ---> HOST --- drop ---> free
         --- bring_in ---->        <-- bring_in --

The bookkeeping changes at once, and the bytes follow as a `HostCopy`. Until that copy is done, its
device slots are fenced: their next owner waits for the copy, and nobody else does.
"""

from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trunkline.cache.allocator import SlotAllocator
from trunkline.cache.erased import ErasedNodes
from trunkline.cache.eviction.interface import Ranking
from trunkline.cache.eviction.wanted import victim_sparing
from trunkline.cache.tree import Node, Tier, Tree, slots_of
from trunkline.records import Slots
from trunkline.tier_jobs import HostCopy


def host_pool_slots(host_tokens: int) -> int:
    """A host tier has a few slots more than it keeps, so that two full tiers can swap nodes."""
    return host_tokens + min(-(-host_tokens // 32), 4096)


class Placement:
    def __init__(
        self,
        ranking: Callable[[int], Ranking],
        device_tokens: int,
        host_tokens: int,
        page_size: int,
    ) -> None:
        self.device = SlotAllocator(device_tokens, page_size)
        self.host = SlotAllocator(host_pool_slots(host_tokens), page_size)
        self.host_capacity = host_tokens
        self.device_tokens = 0
        self.host_tokens = 0
        self.held_tokens = 0  # on the device
        self.idle_pinned_tokens = 0  # on the device, pinned and not held
        self.copies: list[HostCopy] = []  # for the engine to take
        self.erased = ErasedNodes()  # out of the tree, but still owning their slots
        self.wanted_end: Node | None = None  # of a prefix that the next prompts are known to have
        self._copies_made = 0
        self._fences = np.zeros(device_tokens if host_tokens else 0, np.int64)
        # Moving a little more than was asked for saves a copy, and a wait, for each page of output.
        self._least_move = min(512, device_tokens // 64) if host_tokens else 0
        self.tree = Tree()
        self._rankings = {Tier.DEVICE: ranking(device_tokens), Tier.HOST: ranking(host_tokens)}
        self._leaving: dict[Node, None] = {}  # counted on the host, but still in their device slots

    def available(self, *, with_pins: bool) -> int:
        """Device slots that are free or could be freed."""
        kept = self.held_tokens + (0 if with_pins else self.idle_pinned_tokens)
        return self.device.free + self.device_tokens - kept

    def fence(self, slots: Slots) -> int:
        """How many host copies must be finished before these device slots are used."""
        return int(self._fences[slots].max(initial=0)) if self.host_capacity else 0

    def change(self, node: Node, *, holders: int = 0, pins: int = 0) -> None:
        if node.holders and node.holders + holders:  # held before and after, so no count or rank changes
            node.holders += holders
            node.pins += pins
            return
        self._count(node, -1)
        node.holders += holders
        node.pins += pins
        self._count(node, 1)
        self._rerank(node)

    def bring_in(self, nodes: list[Node], pinned_ends: Iterable[Node]) -> None:
        """Puts held nodes on the device: restored from the host, or in new slots, unwritten."""
        restored = [node for node in nodes if node.tier is Tier.HOST]
        new = [node for node in nodes if node.tier is Tier.NOWHERE]
        self._make_room(sum(node.size for node in restored + new), pinned_ends, restored)
        for node in new:
            self._move(node, Tier.DEVICE)
        _distribute(self.device.allocate(sum(node.size for node in new)), new)

    def allocate(self, count: int, pinned_ends: Iterable[Node]) -> Slots:
        """Device slots that belong to no node yet."""
        self._make_room(count, pinned_ends, [])
        return self.device.allocate(count)

    def append(self, node: Node, token: int, slot: int) -> None:
        """Lengthens a held node on the device."""
        node.tokens.append(token)
        node.slots.append(slot)
        self.device_tokens += 1
        self.held_tokens += 1

    def assign(self, node: Node, slots: "array[int]") -> None:
        """Gives a node that is off the device these slots, which have its KV."""
        self._vacate(node)
        node.slots, node.written = slots, node.size
        self._move(node, Tier.DEVICE)

    def drop(self, top: Node) -> None:
        """Frees the slots of a subtree that nobody holds. Only its pinned nodes stay in the tree."""
        for node in reversed(top.subtree()):
            assert not node.holders
            self._vacate(node)
            if not node.pins:
                self.tree.remove(node)
        assert top.parent is not None
        self._rerank(top.parent)

    def erase(self, tenant: str, salt: str | None, in_use: Iterable[Node]) -> None:
        """Takes a tenant's nodes out of the tree, except `in_use` and their ancestors.

        The cost follows what is kept, not what is erased. `sweep` frees the slots later.
        """
        roots = self.tree.take_roots(tenant, salt)
        doomed: list[dict[Any, Node]] = [roots]
        kept: dict[Node, list[Node]] = {}  # each with its children that are kept
        for node in in_use:
            below: list[Node] = []
            while node not in kept and node.parent:
                kept[node], below, node = below, [node], node.parent
            kept.setdefault(node, []).extend(below)
        for node, children in kept.items():
            if node.parent is None:
                self.tree.roots_of(tenant)[node.namespace.salt] = roots.pop(node.namespace.salt)
            doomed.append(others := node.children)
            node.children = {child.tokens[0]: others.pop(child.tokens[0]) for child in children}
            node.device_children = sum(child.tier is Tier.DEVICE for child in children)
        self.erased.add(tenant, doomed)
        self.sweep()

    def sweep(self) -> bool:
        """Frees some of the nodes that were erased, and says whether there were any."""
        if not self.erased:
            return False
        swept: dict[Tier, list[Node]] = {Tier.DEVICE: [], Tier.HOST: []}
        for node in self.erased.take_slice():
            self._rankings[node.tier].discard(node)
            self._count(node, -1)
            swept[node.tier].append(node)
        self.device.release(slots_of(swept[Tier.DEVICE]))
        self.host.release(slots_of(swept[Tier.HOST]))
        return True

    def _make_room(self, count: int, pinned_ends: Iterable[Node], restored: list[Node]) -> None:
        """Frees `count` device slots and fills some with `restored`. Pins are evicted last, in order."""
        while count > self.device.free and self.sweep():
            pass
        missing = count - self.device.free
        while missing > 0 and (victim := self._device_victim()):
            missing -= self._evict(victim, max(missing, self._least_move))
        for end in pinned_ends if missing > 0 else ():
            node = end
            while missing > 0 and node.parent and not (node.holders or node.device_children):
                if node.tier is Tier.DEVICE:
                    missing -= self._evict(node, missing)
                node = node.parent
        assert missing <= 0
        if self._leaving or restored:
            self._trim_host(self.host_capacity + sum(node.size for node in restored))
            self._swap(list(self._leaving), restored)

    def _device_victim(self) -> Node | None:
        ranking = self._rankings[Tier.DEVICE]
        return victim_sparing(ranking, self.wanted_end) if self.wanted_end else ranking.victim()

    def _evict(self, node: Node, most: int) -> int:
        """Takes up to `most` tokens from a node's end off the device."""
        self._cut(node, most)
        if self.host_capacity:
            self._leaving[node] = None
            self._move(node, Tier.HOST)
        else:
            self.drop(node)
        return node.size

    def _trim_host(self, most: int) -> None:
        while (excess := self.host_tokens - most) > 0:
            if self.sweep():
                continue
            # With only pins left on the host, the nodes on their way there are dropped.
            victim = self._rankings[Tier.HOST].victim() or next(iter(self._leaving))
            self._cut(victim, excess)
            self.drop(victim)

    def _cut(self, node: Node, most: int) -> None:
        """Splits `node` so that it keeps at most its last `most` tokens. A checkpoint is never split."""
        if node.size > most and not node.is_checkpoint:
            head = self.tree.boundary(node, node.end - most)
            if node in self._leaving:
                self._leaving[head] = None

    def _swap(self, leaving: list[Node], restored: list[Node]) -> None:
        """Copies in each direction in turn, into the slots that the other direction has emptied."""
        outgoing, incoming = slots_of(leaving), slots_of(restored)
        host_slots, device_slots = [outgoing[:0]], [incoming[:0]]
        while len(outgoing) or len(incoming):
            if count := min(len(incoming), self.device.free):
                device_slots.append(self.device.allocate(count))
                self._copy(HostCopy(False, device_slots[-1], incoming[:count]))
                self.host.release(incoming[:count])
                incoming = incoming[count:]
            else:
                count = min(len(outgoing), self.host.free)
                assert count
                host_slots.append(self.host.allocate(count))
                self._copy(HostCopy(True, outgoing[:count], host_slots[-1]))
                self.device.release(outgoing[:count])
                outgoing = outgoing[count:]
        self._leaving.clear()
        _distribute(np.concatenate(host_slots), leaving)
        _distribute(np.concatenate(device_slots), restored)
        for node in restored:
            self._move(node, Tier.DEVICE)

    def _copy(self, copy: HostCopy) -> None:
        self.copies.append(copy)
        self._copies_made += 1
        self._fences[copy.device_slots] = self._copies_made

    def _vacate(self, node: Node) -> None:
        on_device = node.tier is Tier.DEVICE or node in self._leaving
        self._leaving.pop(node, None)
        (self.device if on_device else self.host).release(slots_of([node]))
        node.slots, node.written = array("i"), 0
        self._move(node, Tier.NOWHERE)

    def _move(self, node: Node, tier: Tier) -> None:
        assert node.parent is not None
        if node.tier is not Tier.NOWHERE:
            self._rankings[node.tier].discard(node)
        self._count(node, -1)
        node.parent.device_children += (tier is Tier.DEVICE) - (node.tier is Tier.DEVICE)
        node.tier = tier
        self._count(node, 1)
        self._rerank(node)
        self._rerank(node.parent)

    def _count(self, node: Node, sign: int) -> None:
        size = sign * len(node.tokens)
        if node.tier is Tier.DEVICE:
            self.device_tokens += size
            if node.holders:
                self.held_tokens += size
            elif node.pins:
                self.idle_pinned_tokens += size
        elif node.tier is Tier.HOST:
            self.host_tokens += size

    def _rerank(self, node: Node) -> None:
        if node.tier is Tier.NOWHERE:
            return
        has_children = node.device_children if node.tier is Tier.DEVICE else node.children
        if node.holders or node.pins or has_children:
            self._rankings[node.tier].discard(node)
        else:
            self._rankings[node.tier].add(node)


def _distribute(slots: Slots, nodes: list[Node]) -> None:
    start = 0
    for node in nodes:
        node.slots = array("i", slots[start : start + node.size].tobytes())
        start += node.size
