from itertools import count

from tests.simulation.world import World
from trunkline.messages import MAX_PIN_NAMES, Unpin
from trunkline.plan import StateNeeds
from trunkline.records import CacheUsage, PinRequest

DOCUMENT = list(range(100, 160))
_marks = count(1000)


def churn(world):
    for _ in range(10):
        world.ask([next(_marks)] * 45)


def test_a_pin_holds_exactly_its_tokens():
    world = World(device=100, page_size=16, pin_tokens=50, lookahead=1)
    assert world.ask(DOCUMENT, pins=(PinRequest(37),)).cache.pinned_tokens == 37
    world.ask([7] * 62, 2)
    assert world.ask(DOCUMENT).cache == CacheUsage(device=37, pinned_tokens=37)


def test_overlapping_pins_are_charged_once_and_the_last_gets_what_is_left():
    world = World(device=100, pin_tokens=50)
    prompts = [DOCUMENT[:30], DOCUMENT[:40], [*DOCUMENT[:20], 1, 1, 1], [7] * 30, [8] * 30]
    granted = [world.ask(prompt, pins=(PinRequest(1000),)).cache.pinned_tokens for prompt in prompts]
    assert granted == [30, 40, 23, 7, 0]
    assert world.stats.pinned_tokens == 50


def test_each_tenant_has_a_budget_of_its_own():
    world = World(device=200, pin_tokens=50)
    for tenant in "ab":
        assert world.ask(DOCUMENT, tenant=tenant, pins=(PinRequest(60),)).cache.pinned_tokens == 50


def test_a_pin_lasts_from_its_last_use():
    world = World(device=100, pin_tokens=50)
    world.ask(DOCUMENT, pins=(PinRequest(40, ttl=10),))
    for _ in range(3):
        world.now += 9
        churn(world)
        assert world.ask(DOCUMENT).cache.pinned_tokens == 40
    world.now += 11
    assert world.ask(DOCUMENT).cache.pinned_tokens == world.stats.pinned_tokens == 0


def test_requests_that_fit_one_at_a_time_queue_instead_of_taking_a_pins_room():
    world = World(device=100, pin_tokens=50, lookahead=1)
    world.ask(DOCUMENT[:50], pins=(PinRequest(50),))
    for mark in range(6):
        world.submit([mark] * 15, 35)
    world.run_until_idle()
    assert world.stats.preemptions
    assert world.ask(DOCUMENT).cache.device == 50


def test_a_pin_yields_what_one_request_needs_and_holds_again_when_next_used():
    world = World(device=100, pin_tokens=50)
    world.ask(DOCUMENT[:50], pins=(PinRequest(50),))
    world.ask([7] * 60, 11)
    churn(world)
    assert world.ask(DOCUMENT).cache == CacheUsage(device=30, pinned_tokens=50)
    world.ask([8] * 50)
    assert world.ask(DOCUMENT).cache.device == 50


def test_a_pin_that_yields_waits_in_the_host_tier():
    world = World(device=100, host=60, pin_tokens=50)
    world.ask(DOCUMENT[:50], pins=(PinRequest(50),))
    world.ask([7] * 99)
    churn(world)
    assert world.ask(DOCUMENT).cache == CacheUsage(device=1, host=49, pinned_tokens=50)


def test_a_named_pin_is_all_or_nothing_and_its_replacement_may_use_its_room():
    world = World(device=100, pin_tokens=50)
    world.ask(DOCUMENT[:40], 0, pins=(PinRequest(40, None, "manual"),))
    computed = world.runner.tokens_run
    assert world.ask([7] * 20, 0, pins=(PinRequest(20, None, "other"),)).failure == "pin_budget"
    assert world.runner.tokens_run == computed
    world.submit([8] * 45, 0, pins=(PinRequest(45, None, "manual"),))
    world.step()
    assert [list(pin.tokens) for pin in world.cache.pins.named().values()] == [DOCUMENT[:40]]
    world.run_until_idle()
    assert [list(pin.tokens) for pin in world.cache.pins.named().values()] == [[8] * 45]
    assert world.stats.pinned_tokens == 45


def test_a_tenant_can_remove_all_its_pins_and_nobody_elses():
    world = World(pin_tokens=50)
    for tenant in "ab":
        world.ask(DOCUMENT, tenant=tenant, pins=(PinRequest(40, None), PinRequest(10, None, "manual")))
    world.engine.handle(Unpin(-1, "a", None))
    assert [world.ask(DOCUMENT, tenant=tenant).cache.pinned_tokens for tenant in "ab"] == [0, 40]


def test_a_flush_erases_a_pin_that_expired_while_the_engine_was_idle():
    world = World(pin_tokens=50)
    world.ask(DOCUMENT, pins=(PinRequest(40, ttl=1),))
    world.now += 2
    world.flush()
    assert world.stats.device_tokens == 0


def test_names_are_limited_in_number():
    world = World(device=20, pin_tokens=10)
    names = [*map(str, range(MAX_PIN_NAMES + 1)), "0"]
    failures = [world.ask([1, 2], 0, pins=(PinRequest(2, None, name),)).failure for name in names]
    assert failures == [None] * MAX_PIN_NAMES + ["pin_budget", None]


def test_asking_again_for_a_pin_whose_checkpoint_was_evicted_leaves_it_in_the_tree():
    world = World(device=100, pin_tokens=50, states=StateNeeds(3, 9, 256))
    world.ask(DOCUMENT[:20], pins=(pin := PinRequest(10),))
    (end,) = world.cache.pins.ends()
    world.cache.placement.drop(end)
    assert world.cache.pins.add(end.parent, pin)
    assert end.parent.checkpoint is end
