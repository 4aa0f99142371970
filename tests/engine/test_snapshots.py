import pickle
from array import array
from random import Random

from tests.simulation.world import World
from trunkline.cache.snapshot import MAX_BLOCKS, take_snapshot
from trunkline.cache.tree import Tree
from trunkline.engine import snapshots
from trunkline.messages import LookUpPrefix, TakeSnapshot
from trunkline.records import CHECKPOINT, Namespace, PinRequest


def run(first, count):
    return list(range(first, first + count))


def snapshot_of(world, tenant=""):
    world.engine.handle(TakeSnapshot(-1, tenant))
    while world.engine.snapshots.advance():
        pass
    (answer,) = world.engine.report().events
    return answer.snapshot


def look_up(world, block, tenant=""):
    world.engine.handle(LookUpPrefix(-1, tenant, block.digest, block.end))
    (answer,) = world.engine.report().events
    return answer


def locate(world, tenant, block):
    return look_up(world, block, tenant).prefix


def finish(drawing):
    pauses = 0
    try:
        while True:
            next(drawing)
            pauses += 1
    except StopIteration as finished:
        return finished.value[0], pauses


def test_a_snapshot_shows_forks_tiers_pins_and_work_in_flight():
    world = World(device=100, host=100, pin_tokens=10, budget=(8, 8))
    world.ask(run(100, 40), pins=(PinRequest(10),))
    world.ask(run(100, 50))  # another node, but no other block
    call = world.submit(run(100, 10) + run(300, 90))
    world.step(3)
    snapshot = snapshot_of(world)
    assert {
        (b.start, b.end, b.tier, b.pinned, b.requests, b.weight, b.quote[0]) for b in snapshot.blocks
    } == {
        (0, 10, "device", True, 1, 140, 100),
        (10, 50, "host", False, 0, 40, 110),
        (10, 100, "device", False, 1, 90, 300),
    }
    (unfinished,) = [block for block in snapshot.blocks if block.frontier < block.end]
    assert unfinished.frontier == call.progress[-1].processed > 10
    assert snapshot[1:] == (140, 100, 40)


def test_a_tenant_sees_and_locates_only_what_it_keeps():
    world = World()
    world.ask(run(100, 30), tenant="ann", salt="s")
    world.submit(run(200, 30), 50, tenant="ann", use_cache=False)
    world.step(3)
    (block,) = snapshot_of(world, "ann").blocks
    assert snapshot_of(world, "bob") == ([], 0, 0, 0)
    assert locate(world, "ann", block) == (Namespace("ann", "s"), array("i", run(100, 30)))
    assert locate(world, "bob", block) is None
    world.flush("ann")
    world.step()
    assert locate(world, "ann", block) is None


def test_a_prefix_is_found_as_it_was_shown_after_its_block_has_grown_and_split():
    world = World()
    world.ask(run(100, 30))
    (shown,) = snapshot_of(world).blocks
    world.ask(run(100, 50))
    (grown,) = snapshot_of(world).blocks
    assert (grown.id, grown.end) == (shown.id, 50)
    world.ask(run(100, 10) + run(300, 5))
    (tail,) = [block for block in snapshot_of(world).blocks if block.end == 50]
    answer = look_up(world, shown)
    assert (list(answer.prefix[1]), answer.block) == (run(100, 30), tail.id)


def test_a_prefix_that_has_lost_its_end_is_not_found():
    world = World(device=100, host=0)
    world.ask(run(100, 60))
    (shown,) = snapshot_of(world).blocks
    assert locate(world, "", shown)
    world.ask(run(200, 60))
    assert locate(world, "", shown) is None


def test_a_selected_prefix_is_still_found_when_it_is_crowded_out_of_the_picture(monkeypatch):
    monkeypatch.setattr("trunkline.cache.snapshot.MAX_BLOCKS", 1)
    world = World()
    world.ask(run(100, 10))
    (shown,) = snapshot_of(world).blocks
    look_up(world, shown)
    world.ask(run(200, 30))
    assert [block.end for block in snapshot_of(world).blocks] == [30]
    answer = look_up(world, shown)
    assert (list(answer.prefix[1]), answer.block) == (run(100, 10), None)


def test_an_id_or_a_digest_never_passes_to_other_tokens():
    random, world, meanings = Random(0), World(device=60, host=20), {}
    for _ in range(150):
        world.ask(
            [random.randrange(100, 103) for _ in range(random.randrange(2, 20))], salt=random.choice("ab")
        )
        if random.random() < 0.1:
            world.flush("")
            world.step()
        for block in snapshot_of(world).blocks:
            namespace, tokens = locate(world, "", block)
            assert block.before + block.quote == tokens
            for digest, length in ((block.id, block.start + 1), (block.digest, block.end)):
                meaning = namespace, tokens[:length]
                assert meanings.setdefault(digest, meaning) == meaning
    assert len(meanings) > 200


def test_a_request_that_outlives_a_flush_is_not_shown():
    world = World(pin_tokens=10)
    world.ask(run(100, 10), pins=(PinRequest(10),))
    world.submit(run(100, 30), 50)
    world.step(3)
    world.flush("")
    world.step()
    assert world.engine.scheduler.requests
    assert [(block.start, block.end) for block in snapshot_of(world).blocks] == [(0, 10)]


def test_a_flushed_request_that_is_admitted_during_a_snapshot_is_not_shown(monkeypatch):
    monkeypatch.setattr(snapshots, "_SLICE_SECONDS", (0, 0))
    monkeypatch.setattr("trunkline.cache.snapshot._SLICE_NODES", 8)
    world = World(pin_tokens=20)
    for length in range(1, 21):  # a node for each, so that the first slice does not reach their end
        world.ask(run(100, length), pins=(PinRequest(length),))
    world.submit(run(100, 30), 50)
    world.flush("")
    world.engine.handle(TakeSnapshot(-1, ""))
    world.engine.snapshots.advance()
    world.step(2)
    assert world.stats.running
    while world.engine.snapshots.advance():
        pass
    (answer,) = world.engine.report().events
    assert max(block.end for block in answer.snapshot.blocks) == 20


def test_a_checkpoint_is_a_mark_and_never_text():
    tree = Tree()
    head = tree.add_child(tree.root(Namespace()), array("i", [1, 2]))
    for node in (head, tree.add_child(head, array("i", [3]))):
        tree.add_child(node, array("i", [CHECKPOINT] * 4))
    (block,) = finish(take_snapshot(list(tree.roots.values())))[0].blocks
    assert (block.end, block.weight, block.checkpoints, list(block.quote)) == (3, 3, [2, 3], [1, 2, 3])


def test_a_huge_tree_is_drawn_small_in_many_slices_and_keeps_its_pins():
    random, tree = Random(0), Tree()
    nodes = [tree.root(Namespace())]
    for token in range(100_000):
        nodes.append(tree.add_child(random.choice(nodes), array("i", [token] * 3)))
    for node in nodes[-1].upwards():
        node.pins = 1
    snapshot, pauses = finish(take_snapshot(nodes[:1]))
    assert (len(snapshot.blocks), snapshot.tokens) == (MAX_BLOCKS, 300_000)
    assert max(block.end for block in snapshot.blocks if block.pinned) == nodes[-1].end
    assert len(pickle.dumps(snapshot)) < 2**18
    assert pauses > 500


def test_a_tree_that_changes_while_it_is_drawn_still_gives_a_tree(monkeypatch):
    monkeypatch.setattr(snapshots, "_SLICE_SECONDS", (0, 0))
    monkeypatch.setattr("trunkline.cache.snapshot._SLICE_NODES", 8)
    random, world = Random(0), World(device=300, host=100, lookahead=1)
    for _ in range(300):
        if len(world.engine.scheduler.requests) < 4:
            world.submit([random.randrange(100, 103) for _ in range(random.randrange(2, 20))], 4)
        world.engine.handle(TakeSnapshot(10**9, ""))  # the world keeps no reply to a negative id
        world.engine.snapshots.advance()
        world.step()
    assert len(world.replies) > 150
    for snapshot in {id(reply.snapshot): reply.snapshot for reply in world.replies}.values():
        ends = {None: 0}
        for block in snapshot.blocks:
            assert block.id not in ends
            assert ends[block.parent] == block.start < block.end
            ends[block.id] = block.end
