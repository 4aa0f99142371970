from array import array
from random import Random

import pytest

from tests.simulation.world import World
from trunkline.cache import recent
from trunkline.cache.eviction.policies import POLICIES
from trunkline.cache.miss_diagnosis import ComputedHistory
from trunkline.messages import Explain, Prefilled, Submit
from trunkline.records import CacheUsage, Namespace, PinRequest, Sampling


class Explaining(World):
    def __init__(self, **options):
        super().__init__(**options)
        self.misses = {}

    def miss(self, call):
        """Its reason, its token, and the first token that the other side had."""
        miss = self.misses[call.submit.request_id]
        return miss and (miss.reason, miss.at_token, *miss.instead[:1])

    def explain(self, prompt, tenant="", **options):
        submit = Submit(-1, array("i", prompt), Sampling(1), namespace=Namespace(tenant), **options)
        self.engine.handle(Explain(submit))
        if self.storage:
            self.engine.step()
        return self.engine.report().events[-1]

    def _receive(self, event):
        if isinstance(event, Prefilled):
            self.misses[event.request_id] = event.miss
        super()._receive(event)


def run(first, count):
    return list(range(first, first + count))


def test_a_prompt_is_new_extends_or_parts_from_the_latest_branch():
    world, document = Explaining(), run(100, 50)
    first = world.ask([*document, 1], 5)
    assert world.miss(first) == ("new", 0)
    assert world.miss(world.ask([*document, 1, *first.outputs[0], 7, 7])) is None
    assert world.miss(world.ask(document[:20])) is None
    assert world.miss(world.ask([*document, 2, 2])) == ("diverged", 50, 1)
    assert world.miss(world.ask([*document, 1])) is None
    assert world.miss(world.ask([*document, 3, 3])) == ("diverged", 50, 1)


@pytest.mark.parametrize("policy", POLICIES.values())
def test_an_evicted_turn_is_told_from_a_new_one_until_a_flush(policy):
    world, prompt = Explaining(device=100, policy=policy), run(100, 40)
    turn = prompt + world.ask(prompt, 30).outputs[0]
    assert world.miss(world.ask(run(200, 50))) == ("new", 0)
    answer = world.explain([*turn, 1])
    assert answer.cache.cached_tokens == 50  # so it is the reply that was cut
    assert answer.miss[:3] == ("evicted", 50, 69)
    world.ask(run(300, 99))
    world.flush("another")
    assert world.explain(turn).miss.reason == "evicted"
    world.flush()
    assert world.miss(world.ask(turn)) == ("new", 0)


def test_what_is_evicted_while_its_request_waits_is_explained():
    world, prompt = Explaining(device=100), run(100, 60)
    world.ask(prompt)
    world.submit(run(200, 99), priority=-1)
    late = world.ask([*prompt, 1])
    assert world.miss(late) == ("evicted", late.cache.cached_tokens)


def test_a_few_evicted_tokens_do_not_hide_that_a_prompt_is_different():
    world = Explaining(device=100)
    world.ask(run(100, 60))
    world.ask(run(200, 100))
    assert world.miss(world.ask(run(100, 3) + run(300, 50))) == ("diverged", 3, 103)


def test_requests_that_arrive_together_part_from_the_one_that_computes():
    world, document = Explaining(), run(100, 200)
    calls = [world.submit([*document, *run(400, 40)]), world.submit([*document, 2, 2])]
    world.run_until_idle()
    payer, sharer = sorted(calls, key=lambda call: call.cache.cached_tokens)
    assert sharer.cache.in_flight == 200
    assert world.miss(payer) == ("new", 0)
    assert world.miss(sharer) == ("diverged", 200, payer.submit.prompt[200])


def test_a_prompt_that_was_never_computed_or_never_kept_leaves_no_history():
    world = Explaining()
    world.hang_up(world.submit(run(100, 50)))
    assert world.miss(world.ask(run(100, 50), 5, use_cache=False)) is None
    assert world.engine.scheduler.misses.history.tokens == 0
    running = world.submit(run(100, 50), 20)
    world.step(5)
    world.flush()
    world.run_until_idle()
    assert len(running.outputs[0]) == 20
    assert world.miss(world.ask(run(100, 50))) == ("new", 0)


def test_scoring_a_cached_prompt_again_is_no_miss():
    world = Explaining()
    world.ask(run(100, 50))
    assert world.miss(world.ask(run(100, 50), sampling=Sampling(1, temperature=0, prompt_logprobs=0))) is None


@pytest.mark.parametrize("tier", ["in_flight", "device", "host", "disk", "evicted"])
def test_another_tenant_learns_nothing_from_any_tier(tier):
    world = Explaining(device=200, host=200 * (tier == "host"), storage=tier == "disk", budget=(8, 8))
    secret = run(100, 60)
    world.submit(secret, tenant="ann")
    world.step(2) if tier == "in_flight" else world.run_until_idle()
    if tier in ("host", "disk", "evicted"):
        world.ask(run(300, 200), tenant="ann")
    own, other = (world.explain([*secret[:40], 1, 1], tenant) for tenant in ("ann", "bob"))
    if tier == "evicted":
        assert own.miss.reason == "evicted"
    else:
        assert getattr(own.cache, tier) > 0
        assert own.miss == ("diverged", 40, 40, array("i", secret[40:]))
    assert (other.cache, other.miss) == (CacheUsage(), ("new", 0, 0, array("i")))
    call = world.ask([*secret[:40], 1, 1], tenant="bob")
    assert (call.cache, world.miss(call)) == (CacheUsage(), ("new", 0))


@pytest.mark.parametrize("policy", POLICIES.values())
@pytest.mark.parametrize("storage", [False, True])
def test_explaining_foretells_a_request_and_changes_nothing(policy, storage):
    random, prompts, reasons = Random(0), [[]], set()
    options = {"device": 120, "host": 60, "pin_tokens": 25, "policy": policy, "storage": storage}
    asked, undisturbed = Explaining(**options), Explaining(**options)
    for _ in range(50):
        stem = random.choice(prompts)[: random.randrange(80)]
        prompts.append(stem + [random.randrange(100, 200) for _ in range(random.randrange(2, 30))])
        pins = (PinRequest(10),) if random.random() < 0.1 else ()
        asked.explain(random.choice(prompts[1:]))
        answer = asked.explain(prompts[-1], pins=pins)
        call, twin = (world.ask(prompts[-1], 3, pins=pins) for world in (asked, undisturbed))
        assert answer.cache == call.cache == twin.cache
        assert (
            answer.miss == asked.misses[call.submit.request_id] == undisturbed.misses[twin.submit.request_id]
        )
        reasons.add(answer.miss and answer.miss.reason)
    assert reasons - {None} == {"new", "diverged"} | (set() if storage else {"evicted"})


def test_the_trail_keeps_the_newest_within_its_bounds(monkeypatch):
    monkeypatch.setattr(recent, "MAX_NODES", 20)
    random, history = Random(0), ComputedHistory(200)
    for _ in range(500):
        tokens = array("i", [random.randrange(3) for _ in range(random.choice([3, 3, 60]))])
        history.add(Namespace(), tokens)
        nodes = history.tree.roots[Namespace()].subtree()[1:]
        assert len(nodes) <= 20
        assert sum(node.size for node in nodes) == history.tokens <= 200
        assert history.tree.match(Namespace(), tokens).length == len(tokens)
