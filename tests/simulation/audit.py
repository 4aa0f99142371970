"""Recounts everything that the cache keeps a count of."""

from collections import Counter
from itertools import product

from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.tree import Tier, slots_of

_DEPTH = {Tier.DEVICE: 0, Tier.HOST: 1, Tier.NOWHERE: 2}


def _free_slots(allocator):
    whole = allocator._slots_of(allocator._whole_pages[: allocator._whole_count])
    return [*whole.tolist(), *(slot for slots in allocator._partial_pages.values() for slot in slots)]


def audit(cache):
    placement = cache.placement
    nodes = [node for root in cache.tree.roots.values() for node in root.subtree()[1:]]
    erased = _nodes_of(placement.erased)
    on = {tier: [node for node in nodes + erased if node.tier is tier] for tier in Tier}

    reserved = [slot for path in cache.paths for slot in path.reserved_slots]
    reserved += [slot for path in cache.paths for slots in path.checkpoint_slots for slot in slots]
    reserved += [slot for path in cache.paths for slots in path.set_aside_slots for slot in slots]
    device_owners = [*slots_of(on[Tier.DEVICE]), *reserved, *_free_slots(placement.device)]
    host_owners = [*slots_of(on[Tier.HOST]), *_free_slots(placement.host)]
    assert sorted(device_owners) == list(range(placement.device.capacity)), "each slot has one owner"
    assert sorted(host_owners) == list(range(placement.host.capacity)), "each host slot has one owner"
    assert placement.device.free == len(_free_slots(placement.device))

    holders = Counter(node for path in cache.paths for node in (*path.tip.upwards(), *path.checkpoints))
    pins = Counter(node for end in cache.pins.ends() for node in end.upwards())
    assert set(holders) | set(pins) <= set(nodes)
    for node in nodes:
        _audit_node(node, holders[node], pins[node])
        assert not node.is_checkpoint or (node.size, node.children) == (cache.checkpoint_tokens, {})
    for path in cache.paths:
        assert path.length == path.tip.end
        assert path.table[: path.length].tolist() == slots_of(path.tip.lineage()).tolist()

    assert placement.device_tokens == _size(on[Tier.DEVICE])
    assert placement.host_tokens == _size(on[Tier.HOST]) <= placement.host_capacity
    assert placement.held_tokens == _size(holders)
    assert placement.idle_pinned_tokens == _size(n for n in on[Tier.DEVICE] if n.pins and not n.holders)
    for tenant in {node.namespace.tenant for node in nodes} | set(cache.pins.charged):
        pinned = _size(node for node in pins if node.namespace.tenant == tenant)
        assert cache.pins.charged[tenant] == pinned
        _audit_budget(cache.pins, tenant)
    if isinstance(cache._policy, Adaptive):
        _audit_history(cache._policy.history.recent, cache._policy.lifetimes)


def _audit_budget(book, tenant):
    """Whichever of the staged pins are confirmed, and whichever withdrawn."""
    pins = {pin for pin in book._all() if pin.end.namespace.tenant == tenant}
    rivals = [(pin, book._by_name.get(key)) for key, pin in book.staged.items() if key[0] == tenant]
    for gone in product(*rivals):
        assert _size({node for pin in pins - set(gone) for node in pin.end.upwards()}) <= book.budget


def _nodes_of(erased):
    return [
        node for tops in erased.values() for each in tops for top in each.values() for node in top.subtree()
    ]


def _audit_history(history, lifetimes):
    nodes = [node for root in history.tree.roots.values() for node in root.subtree()[1:]]
    nodes += _nodes_of(history.erased)
    assert history.tokens == _size(nodes) <= history.max_tokens
    sizes = Counter()
    for node in nodes:
        sizes[node.group] += node.size
    assert all(group.size == size for group, size in sizes.items())
    rows = [group.watch for group in sizes if group.watch is not None]
    assert sorted(rows + lifetimes._free_watches) == list(range(len(lifetimes._watches))), (
        "a row has one owner"
    )


def _audit_node(node, holders, pins):
    parent = node.parent
    assert (node.holders, node.pins) == (holders, pins)
    assert node.start == parent.end
    assert parent.children[node.tokens[0]] is node
    assert node.device_children == sum(child.tier is Tier.DEVICE for child in node.children.values())
    below = node.device_children if node.tier is Tier.DEVICE else node.children
    assert (node.rank is None) == bool(holders or pins or below), "exactly the free leaves are ranked"
    if parent.parent:
        assert _DEPTH[node.tier] >= _DEPTH[parent.tier]
        assert parent.written == parent.size or not node.written
    if node.tier is Tier.NOWHERE:
        assert pins
        assert (holders, node.written, len(node.slots)) == (0, 0, 0)
    else:
        assert len(node.slots) == node.size
        assert node.written == node.size or (holders and node.tier is Tier.DEVICE)


def _size(nodes):
    return sum(node.size for node in nodes)
