"""The prefix cache, as the scheduler uses it.

`resumable_length` and `stored` change nothing. `acquire` and `share` open a path; `reserve` and `extend`
lengthen it; `release` closes it; `forget` erases. See also `pins` and `checkpoints`.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from trunkline.cache.checkpoints import Checkpoints, checkpoints_above
from trunkline.cache.eviction.interface import Policy, Ranking
from trunkline.cache.eviction.superseded import SupersededFirst
from trunkline.cache.path import DISCARD, Path
from trunkline.cache.pins import PinAccounting
from trunkline.cache.placement import Placement
from trunkline.cache.tree import Node, PrefixMatch, ReuseRecord, Tier, slots_of
from trunkline.records import FlushEpochs, Namespace, Tokens
from trunkline.tier_jobs import Save


class PrefixCache:
    def __init__(
        self,
        policy: Policy,
        clock: Callable[[], float],
        *,
        device_tokens: int,
        host_tokens: int = 0,
        page_size: int = 1,
        pin_tokens: int = 0,
        checkpoint_tokens: int = 0,
    ) -> None:
        self.checkpoint_tokens = checkpoint_tokens
        self._policy = policy
        self.histories = policy.histories
        self.page_size = page_size
        self.placement = Placement(self._ranking, device_tokens, host_tokens, page_size)
        self.tree = self.placement.tree
        self.pins = PinAccounting(self.placement, pin_tokens, clock, checkpoint_tokens)
        self.checkpoints = Checkpoints(self.placement, self.pins, checkpoint_tokens)
        self.paths: set[Path] = set()
        self.epochs = FlushEpochs()

    def resumable_length(self, namespace: Namespace, tokens: Tokens) -> int:
        """The deepest position before the last token at which a request could start, from memory."""
        match, last = self.tree.match(namespace, tokens), len(tokens) - 1
        if not self.checkpoint_tokens:
            return min(last, sum(min(node.promised, match.overlap(node)) for node in match.nodes))
        checkpoint = _deepest_checkpoint(match, last)
        return checkpoint.start if checkpoint else 0

    def acquire(
        self,
        namespace: Namespace,
        tokens: Tokens,
        reuse: ReuseRecord,
        headroom: int = 0,
        *,
        epoch: int | None = None,
        resumed: bool = False,
        read_ahead: bool = False,
        prefix_length: int | None = None,
        resume_by: int = 0,
        checkpoints_at: Iterable[int] = (),
        forks: tuple[int, ...] | None = None,
    ) -> Path | None:
        """Enters `tokens` in the tree with a device slot for each, or changes nothing if they do not fit.

        For a model with checkpoints, the path holds the deepest one up to `resume_by`. More are asked for
        beyond it: at `checkpoints_at`, and where the tokens diverge from the tree, unless the caller
        knows the prompt's `forks` (see `Submit`).

        A `resumed` request finds its own KV, which is not counted as a hit. The eviction policy is told of
        neither it nor a `read_ahead`, which also gets no checkpoint where it diverges, and evicts no pin.
        """
        match = self.tree.match(namespace, tokens)
        checkpoint = _deepest_checkpoint(match, resume_by) if resume_by else None
        alone = not (self.paths or read_ahead)  # only then may pins be evicted for it
        if not self._fits(match, len(tokens) + headroom, checkpoint, with_pins=alone):
            if not (alone and self._fits(match, len(tokens) + headroom, None, with_pins=True)):
                return None
            checkpoint = None  # a request that fits alone has to run
        tip = self.tree.end_of(namespace, match)
        if match.length < len(tokens):
            tip = self.tree.add_child(tip, tokens[match.length :])
        nodes = tip.lineage()
        for node in nodes:
            self.placement.change(node, holders=1)
            if node.tier is Tier.NOWHERE:
                node.reuse = reuse
            elif not resumed:
                reuse.device += node.written if node.tier is Tier.DEVICE else 0
                reuse.host += node.size if node.tier is Tier.HOST else 0
        self.pins.touch(nodes)
        held = [checkpoint] if checkpoint else []
        for node in held:
            self.placement.change(node, holders=1)
        path = Path(tip, tip.end, reuse, slots_of([]), 0, epoch, checkpoints=held)
        if not (resumed or read_ahead) and self.epochs.is_current(path):
            self._policy.requested(namespace, tokens, prefix_length)
        self.placement.bring_in(nodes + held, self.pins.ends())
        slots = slots_of(nodes + held)
        path.table, path.fence = slots[: tip.end], self.placement.fence(slots)
        self.paths.add(path)
        if forks is not None and not resumed:
            self.placement.wanted_end = self.tree.boundary(tip, max(forks, default=0))
        if self.checkpoint_tokens:
            start = checkpoint.start if checkpoint else 0
            branch = 0 if read_ahead or forks is not None else min(match.length, len(tokens) - 1)
            self.checkpoints.mark(tip, {at for at in (*checkpoints_at, branch) if at > start})
        return path

    def share(self, path: Path, checkpoint: Node | None = None) -> Path:
        """A second path, for a job that may outlive the first. It may end at a checkpoint on the device."""
        nodes = (checkpoint or path.tip).lineage()
        for node in nodes:
            self.placement.change(node, holders=1)
        fence = max(path.fence, self.placement.fence(slots_of(nodes[-1:])))
        twin = Path(nodes[-1], nodes[-1].end, path.reuse, slots_of(nodes), fence, path.epoch)
        self.paths.add(twin)
        return twin

    def reserve(self, path: Path, most: int) -> bool:
        """Makes sure that the path has a reserved slot. It takes up to `most`, and at most a page."""
        if path.reserved_slots:
            return True
        available = self.placement.available(with_pins=False)
        if not available and not (len(self.paths) == 1 and self.placement.available(with_pins=True)):
            return False
        self._add_reserved(path, max(1, min(most, self.page_size, available // len(self.paths))))
        return True

    def top_up(self, paths: list[Path]) -> None:
        """If there is plenty of room, gives a page to each path that is low, evicting once for them all."""
        size = self.page_size
        enough = 1 if self.placement.host_capacity else size  # or it waits early for a page to be copied
        low = [path for path in paths if len(path.reserved_slots) < enough]
        if low and self.placement.available(with_pins=False) >= 4 * size * len(self.paths):
            slots = self.placement.allocate(size * len(low), ())
            fence = self.placement.fence(slots)
            for path, page in zip(low, slots.reshape(-1, size)[:, ::-1].tolist(), strict=True):
                path.reserved_slots[:0] = page
                path.fence = max(path.fence, fence)

    def reserve_ahead(self, path: Path, wanted: int) -> None:
        """Brings the path's reserved slots up to `wanted`, within its even share of what is available."""
        if (missing := wanted - len(path.reserved_slots)) > 0:
            share = self.placement.available(with_pins=False) // len(self.paths)
            self._add_reserved(path, min(max(missing, self.page_size), share))

    def extend(self, path: Path, token: int, *, written: bool) -> None:
        """Adds an output token. Its KV is in the next reserved slot, if `written`, or will go there.

        If the device has that token there already, the path adopts its slot instead.
        """
        tip, position = path.tip, path.length
        path.length += 1
        written = written and tip.written == len(tip.tokens)  # the written tokens must form a prefix
        if tip.holders == 1 and not (tip.children or tip.pins or tip.wants_checkpoint):
            slot = path.reserved_slots.pop()
            self.placement.append(tip, token, slot)
            tip.written += written
            return path.set_slot(position, slot)
        child = tip.children.get(token) or self.tree.add_child(tip, array("i", [token]))
        path.tip = child = self.tree.boundary(child, position + 1)
        self.placement.change(child, holders=1)
        if child.tier is not Tier.DEVICE and written:
            self.placement.assign(child, array("i", [path.reserved_slots.pop()]))
        elif child.tier is not Tier.DEVICE:
            self.placement.device.release(np.array([path.reserved_slots.pop()], np.int32))
            self.placement.bring_in([child], ())
        path.set_slot(position, child.slots[0])
        path.fence = max(path.fence, self.placement.fence(path.table[position : position + 1]))
        # Without this, following an earlier output would leave a node for each token.
        alike = (tip.holders, tip.pins, tip.wants_checkpoint) == (child.holders, child.pins, False)
        if alike and len(tip.children) == 1 and tip.written == tip.size:
            self.tree.merge_with_parent(child)

    def release(self, path: Path) -> None:
        """Safe to call twice. No launched step or storage job may still be using the path's slots."""
        if path not in self.paths:
            return
        self.paths.remove(path)
        self.placement.device.release(np.array(path.reserved_slots, np.int32))
        path.use_set_aside_slots()
        self.checkpoints.release(path)
        keep = self.epochs.is_current(path)
        if keep and not path.tip.is_checkpoint:
            self._policy.used(self.tree, path.tip)
            if self.checkpoint_tokens:
                self.checkpoints.used(path.tip)
        nodes = path.tip.lineage()
        self.pins.touch(nodes)
        for node in nodes:
            self.placement.change(node, holders=-1)
        for node in nodes:
            if node.holders:
                continue
            if not keep and not node.pins:
                return self.placement.drop(node)
            if node.written < node.size:
                if node.written and not node.is_checkpoint:
                    self.tree.boundary(node, node.start + node.written)
                return self.placement.drop(node)

    def forget(self, tenant: str, salt: str | None = None) -> None:
        """Erases a tenant's unpinned state, or with `salt` a private namespace, which has no pins.

        Nodes that paths hold stay until they are released.
        """
        for history in self.histories:
            history.forget(tenant, salt)
        in_use = self.pins.ends_of(tenant) if salt is None else []
        for path in self.paths:
            if path.namespace.tenant == tenant and salt in (None, path.namespace.salt):
                in_use += [path.tip, *path.checkpoints]
                if salt is not None:
                    path.epoch = DISCARD
        self.placement.erase(tenant, salt, in_use)

    def stored(self) -> Iterator[Save]:
        """Every longest prefix that has KV, least recently used first. No path may be open."""
        ends = [
            node
            for root in self.tree.roots.values()
            for node in root.subtree()
            if node.written and not any(child.written for child in node.children.values())
        ]
        for end in sorted(ends, key=lambda node: (node.pins > 0, node.last_used)):
            device = slots_of([node for node in end.lineage() if node.tier is Tier.DEVICE])
            host = slots_of([node for node in end.lineage() if node.tier is Tier.HOST])
            yield Save(end.namespace, end.prefix(), device, host)

    def _add_reserved(self, path: Path, count: int) -> None:
        slots = self.placement.allocate(count, self.pins.ends())
        path.reserved_slots[:0] = slots[::-1].tolist()
        path.fence = max(path.fence, self.placement.fence(slots))

    def _ranking(self, capacity: int) -> Ranking:
        ranking = self._policy.ranking(capacity)
        return SupersededFirst(ranking, capacity) if self.checkpoint_tokens else ranking

    def _fits(self, match: PrefixMatch, tokens: int, checkpoint: Node | None, *, with_pins: bool) -> bool:
        # Its own nodes cannot be evicted for it, so only those that are held or pinned anyway save room.
        found = {node: match.overlap(node) for node in match.nodes}
        if checkpoint:
            found[checkpoint] = checkpoint.size
            tokens += checkpoint.size
        kept = sum(
            size
            for node, size in found.items()
            if node.tier is Tier.DEVICE and (node.holders or (node.pins and not with_pins))
        )
        return tokens - kept <= self.placement.available(with_pins=with_pins)


def _deepest_checkpoint(match: PrefixMatch, by: int) -> Node | None:
    """Ignores checkpoints that are still loading."""
    found = checkpoints_above(match.nodes[-1], min(by, match.length)) if match.nodes else iter(())
    return next((checkpoint for checkpoint in found if checkpoint.written), None)
