"""Random arrivals, hang-ups, pins and memory pressure, with slow and failing tiers."""

from collections import Counter
from dataclasses import replace
from random import Random

from tests.simulation.fakes import POISON, VOCABULARY
from tests.simulation.world import World, answer_without_cache
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.eviction.interface import Lru
from trunkline.plan import DraftNeeds, StateNeeds
from trunkline.records import CHECKPOINT, PinRequest, Sampling

POLICIES = (Lru, Adaptive)
SOURCES = ("device", "in_flight", "host", "disk", "shared", "pinned_tokens")
TENANTS = ["a", "a", "a", "b"]


def random_world(random, policy):
    device = random.choice([24, 61, 128, 300])
    states = random.choice([None, None, StateNeeds(3, 9, 8), StateNeeds(20, 2, 16)])
    return World(
        random.random(),
        device=device,
        host=random.choice([0, 0, 5, device, 3 * device]),
        page_size=random.choice([1, 4, 16, 128]),
        pin_tokens=random.choice([device // 4, device // 2]),
        budget=random.choice([(7, 3), (32, 8), (512, 128)]),
        lookahead=random.choice([0, 1]),
        storage=random.choice([None, True]),
        speed=random.choice([0.1, 0.5, 1.0]),
        failure_rate=random.choice([0, 0.3]),
        policy=policy,
        drafts=random.choice([None, None, DraftNeeds(1, 1), DraftNeeds(4, 7)]),
        states=states,
        row_seconds=random.choice([0, 0.02]),
        long_rope_after=None if states else random.choice([None, None, 14]),
    )


def random_prompt(random, world, limit):
    """Often part of an earlier conversation, output included, even one that is still running."""
    prompt = []
    if world.calls and random.random() < 0.8:
        earlier = random.choice(list(world.calls.values())[-12:])
        prompt = [*earlier.submit.prompt, *earlier.outputs[0]]
        prompt = prompt[: random.choice([len(prompt), len(earlier.submit.prompt), random.randrange(60)])]
    prompt = [token for token in prompt if token != POISON]
    prompt += [random.randrange(VOCABULARY) for _ in range(random.choice([0, 0, 1, 3, 12, 40]))]
    if random.random() < 0.02:
        prompt.insert(random.randint(0, len(prompt)), POISON)
    return prompt[:limit] or [0]


def submit_at_random(random, world):
    capacity = world.cache.placement.device.capacity
    prompt = random_prompt(random, world, min(capacity - 1, 100))
    sampling = Sampling(
        max_tokens=min(random.choice([0, 1, 2, 9, 30, 30, 70]), capacity - len(prompt)),
        temperature=random.choice([0, 0, 1]),
        seed=random.randrange(3),
        presence_penalty=random.choice([0, 0, 0, 1]),
        stop_tokens=frozenset(random.choice([[], [], [0]])),
        grammar=random.choice([None] * 10 + ["0", "5", "99", "99"]),
        prompt_logprobs=random.choice([None] * 7 + [0]),
    )
    pin = PinRequest(random.randrange(60), random.choice([5, 50, None]), random.choice([None, "x", "y"]))
    pin_share = 0.4 if world.storage and world.storage.fault else 0.25  # so that enough are refused
    if world.storage and pin.name and random.random() < 0.5:
        pin = replace(pin, length=len(prompt), keep="disk", content=random.choice([b"", b"messages"]))
    world.submit(
        prompt,
        sampling=sampling,
        tenant=random.choice(TENANTS),
        choices=random.choice([1, 1, 1, 3]),
        late=random.random() < 0.05,
        use_cache=random.random() > 0.1,
        priority=random.choice([0, 0, -1, 1]),
        prefix=random.choice([None, None, "x"]),
        prefix_tokens=len(prompt) // 2 * (len(prompt) % 3 == 0),
        forks=(len(prompt) // 2 + 1,)[: len(prompt) % 3] if len(prompt) % 7 == 0 else None,
        pins=(pin,) if random.random() < pin_share else (),
    )


def read_ahead_at_random(random, world):
    """A recent reply, flushed or not, whose tokens come back otherwise from some point on."""
    calls = [call for call in world.calls.values() if call.done and call.cache and call.submit.use_cache]
    if not calls:
        return
    call = random.choice(calls[-3:])
    written = [*call.submit.prompt, *call.outputs[0][:-1]]
    known = random.randint(len(call.submit.prompt) // 2, len(written))
    rest = [random.randrange(VOCABULARY) for _ in range(random.choice([0, 1, 5, 30]))]
    if random.random() < 0.03:
        rest.insert(0, POISON)
    prompt = (written[:known] + rest)[: world.cache.placement.device.capacity - 1] or [0]
    world.read_ahead(call, prompt, known=min(known, len(prompt)), boundaries=(len(prompt) // 2 + 1,))


def send_next_turn(random, world):
    """Of the reading that is in flight, if one is, or else of a recent one."""
    current = world.engine.scheduler.read_ahead._current
    read_ahead = current[0] if current else random.choice(world.read_aheads[-3:])
    prompt = [token for token in read_ahead.prompt if token != POISON] + [0] * random.choice([0, 1, 5])
    prompt = prompt[: world.cache.placement.device.capacity - 2] or [0]
    world.submit(prompt, 2, tenant=read_ahead.namespace.tenant)


def count_read_aheads(world, seen):
    """What the scheduler's reader does is counted where it does it."""
    reader = world.engine.scheduler.read_ahead
    fill, give_way = reader.fill, reader.give_way

    def counted_fill(step):
        seen["read-aheads shared with a request"] += bool(
            reader._current and reader._current[2].tip.holders > 1
        )
        fill(step)
        seen["steps that read " + ("beside requests" if len(step.spans) > 1 else "alone")] += step.reads_ahead

    def counted_give_way():
        held, done = reader._current, give_way()
        seen["read-aheads that gave way"] += held is not reader._current
        return done

    reader.fill, reader.give_way = counted_fill, counted_give_way


def assert_pins_agree(world):
    """So an acknowledged change is in storage, and a refused one is in neither place."""
    if world.storage and not world.storage.is_behind:
        for tenant in set(TENANTS):
            assert world.pins(tenant) == world.stored_pins(tenant)
        for pin in world.storage.pins:
            assert pin.keep == "device" or (pin.namespace, tuple(pin.tokens)) in world.storage.rows


def assert_flushes_hold(world):
    """Whatever is cached was pinned at some time, or has been asked for since its tenant's last flush."""
    allowed = set()
    for call in world.calls.values():
        submit = call.submit
        texts = [submit.prompt[: pin.length] for pin in submit.pins]
        # A named pin may wait its turn outside the scheduler. A real one is the whole of its request.
        if not call.flushed or any(pin.name for pin in submit.pins):
            texts = [[*submit.prompt, *answer_without_cache(submit, n)] for n in range(submit.choices)]
        allowed |= {(submit.namespace.tenant, *text[:n]) for text in texts for n in range(len(text) + 1)}
    for read_ahead in world.read_aheads:
        if not world.calls[read_ahead.follows].flushed:
            allowed |= {
                (read_ahead.namespace.tenant, *read_ahead.prompt[:n])
                for n in range(len(read_ahead.prompt) + 1)
            }
    nodes = [node for root in world.cache.tree.roots.values() for node in root.subtree()]
    cached = [(node.namespace, node.prefix()) for node in nodes if not node.children]
    for history in (world.engine.scheduler.misses.history, *world.cache.histories):
        nodes = [node for root in history.tree.roots.values() for node in root.subtree()]
        cached += [(node.namespace, node.prefix()) for node in nodes if not node.children]
    if world.storage and not world.storage.has_peers:
        cached += world.storage.rows
    for namespace, tokens in cached:
        text = [token for token in tokens if token != CHECKPOINT]
        assert (namespace.tenant, *text) in allowed, "state has outlived a flush"


def simulate(seed):
    """Runs one seed's world to its end, and returns counts of what happened."""
    try:
        return _simulate(seed)
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


def _simulate(seed):
    random, seen = Random(seed), Counter()
    world = random_world(random, POLICIES[seed % 2])
    if world.storage:
        world.storage.has_peers = seed % 3 > 0
    if world.runner.on_cpu and seed % 4 < 2:
        world.runner.fault_rate = 0.01
    count_read_aheads(world, seen)
    load = random.choice([0.04, 0.15, 0.4])
    for _ in range(200):
        world.now += random.random()
        if random.random() < load:
            submit_at_random(random, world)
        if random.random() < 0.08:
            read_ahead_at_random(random, world)
        if world.read_aheads and random.random() < (
            0.2 if world.engine.scheduler.read_ahead._current else 0.01
        ):
            send_next_turn(random, world)
        open_calls = [call for call in world.calls.values() if not call.done]
        if open_calls and random.random() < load / 4:
            call = random.choice(open_calls)
            seen["hang-ups"] += 1
            world.hang_up(call, random.choice([None, 0]) if call.cache else None)
        if random.random() < 0.015:
            world.unpin(random.choice(["x", "x", None]), random.choice(TENANTS))
        if world.storage and random.random() < (0.05 if world.storage.fault else 0.02):
            world.storage.fault = None if world.storage.fault else random.choice(["full", "unreadable"])
        if random.random() < 0.008:
            world.flush(random.choice(TENANTS))
            seen["flushes during a reply"] += any(call.flushed and call.cache for call in open_calls)
        world.step()
        assert_pins_agree(world)
    if world.storage:
        world.storage.fault = None
    world.run_until_idle()
    assert_pins_agree(world)
    world.engine.close()
    if any(call.flushed for call in world.calls.values()):
        assert_flushes_hold(world)
    if world.storage:
        assert not world.storage.claims, "every claim is released"
        seen += world.storage.seen
    seen["steps"], seen["requests"] = world.steps, len(world.calls)
    seen["steps that ran the model"] = len(world.runner.steps)
    seen["preemptions"] += world.stats.preemptions
    seen["accepted"] += world.stats.speculation.tokens - world.stats.speculation.steps
    for call in world.calls.values():
        seen[call.failure or "answered or hung up"] += 1
        seen["NaN after a cached prefix"] += call.failure == "not_finite" and call.progress[0].cached > 0
        for source in SOURCES:
            seen[source + " state" * bool(world.cache.checkpoint_tokens)] += getattr(call.cache, source, 0)
    return seen
