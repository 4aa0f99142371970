from tests.simulation.world import World
from trunkline.messages import Done, Unpin
from trunkline.records import CacheUsage, PinRequest

DOCUMENT = list(range(100, 160))


def test_only_the_request_being_restored_waits_for_its_copy():
    world = World(device=100, host=200, page_size=16)
    world.ask(DOCUMENT)
    world.ask([7] * 99)
    decoding = world.submit([8], 10)
    world.step(3)
    world.copier.speed = 0
    restored = world.submit([*DOCUMENT, 1])
    world.step(20)
    assert (decoding.done, restored.done) == (True, False)
    world.copier.speed = 1
    world.run_until_idle()
    assert restored.cache == CacheUsage(host=60)


def test_two_requests_load_a_stored_document_once():
    before = World(storage=True)
    before.ask(DOCUMENT)
    world = World(storage=before.storage)
    first, second = world.submit([*DOCUMENT[:50], 1]), world.submit([*DOCUMENT[:50], 2])
    world.run_until_idle()
    assert (first.cache, second.cache) == (CacheUsage(disk=50), CacheUsage(in_flight=50))
    assert world.runner.tokens_run == 2


def test_a_clean_stop_saves_what_failed_to_be_saved_from_both_tiers():
    before = World(device=70, host=100, storage=True, failure_rate=1)
    before.ask(DOCUMENT)
    before.ask([7] * 40)
    assert not before.storage.rows
    before.storage.failure_rate = 0
    before.engine.close()
    world = World(storage=before.storage)
    assert [world.ask([*prompt, 1]).cache.disk for prompt in (DOCUMENT, [7] * 40)] == [60, 40]


def test_unpinning_and_flushing_erases_a_document_from_every_tier():
    world = World(device=100, host=100, pin_tokens=50, storage=True)
    world.ask(DOCUMENT, pins=(PinRequest(40, None, "manual"),))
    world.ask([7] * 55)
    world.ask([9] * 10, tenant="other")
    world.flush()
    world.run_until_idle()
    assert [type(reply) for reply in world.replies] == [Done]
    assert world.ask(DOCUMENT).cache == CacheUsage(device=40, pinned_tokens=40)
    world.engine.handle(Unpin(-1, "", "manual"))
    world.flush()
    world.run_until_idle()
    assert world.stats.device_tokens + world.stats.host_tokens == len(world.storage.rows) == 10
    assert not world.storage.pins


def test_what_was_running_during_a_flush_is_not_kept():
    world = World(storage=True)
    world.submit(DOCUMENT, 20)
    world.step(5)
    world.flush()
    world.run_until_idle()
    assert (world.stats.device_tokens, world.storage.rows) == (0, {})


def test_tenants_salts_and_uncached_requests_share_nothing():
    world = World(host=100, storage=True)
    others = [{}, {"tenant": "b"}, {"salt": "s"}, {"use_cache": False}]
    calls = [world.submit(DOCUMENT, choices=2, **options) for options in others]
    world.run_until_idle()
    assert [call.cache.cached_tokens for call in calls] == [0, 0, 0, 0]
    assert world.stats.device_tokens == len(world.storage.rows) == 3 * 60
    assert [world.ask(DOCUMENT, **options).cache.cached_tokens for options in others] == [59, 59, 59, 0]


def test_a_flush_still_applies_after_preemption():
    world = World(device=100, host=100, storage=True)
    for mark in range(3):
        world.submit([mark] * 10, 50)
    world.step(5)
    world.flush()
    world.run_until_idle()
    assert world.stats.preemptions
    assert (world.stats.device_tokens, world.stats.host_tokens, world.storage.rows) == (0, 0, {})


def test_only_pins_that_ask_for_it_are_stored():
    world = World(pin_tokens=50, storage=True)
    world.ask(DOCUMENT, pins=(PinRequest(10, None, "kept"),))
    world.ask(DOCUMENT, pins=(PinRequest(20, None, "from a flag", stored=False),))
    assert [pin.name for pin in world.storage.pins] == ["kept"]
