"""A change to a named pin is answered once it is stored, and one that is refused is not made."""

import pytest

from tests.simulation.world import World
from trunkline.messages import Done, Failed, Pins
from trunkline.plan import StateNeeds
from trunkline.records import PinRequest

OLD, NEW = [1] * 40, [2] * 45


def pin(world, tokens, name="manual", ttl=None, **options):
    return world.submit(tokens, 0, pins=(PinRequest(len(tokens), ttl, name, **options),))


@pytest.fixture
def world():
    """The budget has room for the old pin or the new one, not for both."""
    world = World(device=100, pin_tokens=50, storage=True)
    pin(world, OLD)
    world.run_until_idle()
    return world


def test_the_answer_waits_for_storage_and_other_requests_do_not(world):
    world.storage.holds_pin_jobs = True
    replacing = pin(world, NEW)
    world.step(10)
    world.unpin("absent")
    other = world.submit([0, 0], 3)
    world.step(20)
    assert other.done
    assert (replacing.cache is not None, replacing.done, world.replies) == (True, False, [])
    assert world.pins() == {"manual": OLD}
    world.storage.holds_pin_jobs = False
    world.run_until_idle()
    assert (replacing.failure, world.pins(), world.stored_pins()) == (None, {"manual": NEW}, {"manual": NEW})
    assert world.stats.pinned_tokens == len(NEW)


def test_refused_changes_leave_the_old_pin_holding_its_tokens(world):
    world.storage.fault = "full"
    calls = [pin(world, NEW), pin(world, OLD[:5], "other")]
    world.unpin("manual")
    world.unpin(None)
    world.run_until_idle()
    assert [call.failure for call in calls] == ["not_stored"] * 2
    assert [(type(reply), reply.cause) for reply in world.replies] == [(Failed, "not_stored")] * 2
    world.ask([0] * 55)
    assert (world.pins(), world.ask([*OLD, 0]).cache.device) == ({"manual": OLD}, len(OLD))


def test_requests_for_one_name_take_turns_and_one_that_hangs_up_meanwhile_is_dropped(world):
    calls = [pin(world, tokens) for tokens in (NEW, [0] * 48, OLD)]
    world.hang_up(calls[2])
    world.run_until_idle()
    assert [call.failure for call in calls] == [None] * 3
    assert world.pins() == world.stored_pins() == {"manual": [0] * 48}


def test_a_pin_from_a_flag_hides_the_stored_one_of_its_name_for_this_run_only(world):
    pin(world, NEW, ttl=5, stored=False)
    world.run_until_idle()
    assert (world.pins(), world.stored_pins()) == ({"manual": NEW}, {"manual": OLD})
    world.now += 6
    world.run_until_idle()
    assert world.stored_pins() == {"manual": OLD}


def test_pins_return_once_storage_can_be_read(world):
    world = World(pin_tokens=50, storage=world.storage, storage_fault="unreadable")
    world.unpin("manual")
    world.run_until_idle()
    assert (world.pins(), type(world.replies[0])) == ({}, Failed)
    world.storage.fault = None
    world.run_until_idle()
    assert (world.pins(), world.stats.pinned_tokens) == ({"manual": OLD}, len(OLD))


def test_a_flush_erases_what_an_unpin_before_it_frees(world):
    world.storage.holds_pin_jobs = True
    world.unpin("manual")
    world.flush()
    world.step(5)
    world.storage.holds_pin_jobs = False
    world.run_until_idle()
    assert [type(reply) for reply in world.replies] == [Pins, Done]
    assert (world.stats.device_tokens, world.storage.rows) == (0, {})


def test_a_flush_erases_a_pin_that_has_just_lapsed():
    world = World(pin_tokens=50, storage=True)
    pin(world, OLD, ttl=5)
    world.run_until_idle()
    world.now += 6
    world.flush()
    world.run_until_idle()
    assert (world.stored_pins(), world.storage.rows) == ({}, {})


def test_the_state_of_a_pin_that_is_computed_during_a_flush_is_saved():
    world = World(pin_tokens=50, storage=True, budget=(8, 8))
    call = pin(world, OLD)
    world.step(3)
    assert call.progress
    assert not call.cache
    world.flush()
    world.run_until_idle()
    assert len(world.storage.rows) == len(OLD)


STATES = pytest.mark.parametrize("states", [None, StateNeeds(3, 4, 16)], ids=["plain", "recurrent"])
DOCUMENT = [n % 3 for n in range(200)]


@STATES
@pytest.mark.parametrize("keep", ["device", "disk"])
def test_a_long_pin_goes_on_from_where_it_was_after_a_kill(states, keep):
    world = World(pin_tokens=500, storage=True, budget=(16, 16), states=states)
    world.storage.pin_tokens = 500
    call = pin(world, DOCUMENT, keep=keep)
    while not call.progress or call.progress[-1].processed < 150:
        world.step()
    world = World(pin_tokens=500, storage=world.storage, states=states)
    world.storage.pin_tokens = 500
    assert world.pins() == {}
    call = pin(world, DOCUMENT, keep=keep)
    world.run_until_idle()
    assert (world.pins(), call.cache.disk >= 128) == ({"manual": DOCUMENT}, True)


def test_a_long_pin_logs_its_progress(monkeypatch, caplog):
    world = World(pin_tokens=500, budget=(80, 80))
    monkeypatch.setattr("trunkline.engine.pin_progress.time.monotonic", lambda: 5.0 * world.steps)
    caplog.set_level("INFO")
    pin(world, DOCUMENT)
    world.run_until_idle()
    assert caplog.messages == [
        "pin 'manual': 160 of 200 tokens (80%)",
        "pin 'manual': all 200 tokens are done",
    ]


def test_a_pin_moves_between_the_device_and_the_disk(world):
    for keep, charged in (("disk", 0), ("device", len(OLD))):
        pin(world, OLD, keep=keep)
        world.run_until_idle()
        assert (world.stats.pinned_tokens, [each.keep for each in world.storage.pins]) == (charged, [keep])


def test_a_pin_that_the_disk_has_no_room_for_leaves_the_old_one_and_computes_nothing(world):
    computed, call = world.runner.tokens_run, pin(world, NEW, keep="disk")
    world.run_until_idle()
    assert (call.failure, world.runner.tokens_run, world.pins()) == ("pin_budget", computed, {"manual": OLD})


def test_the_ttl_of_a_pin_on_disk_runs_from_the_last_request_that_named_it(world):
    pin(world, OLD, ttl=5, keep="disk")
    for _ in range(3):
        world.ask([*OLD, 0], prefix="manual")
        world.now += 4
        world.run_until_idle()
        assert world.pins() == {"manual": OLD}
    world.now += 2
    world.run_until_idle()
    assert world.pins() == world.stored_pins() == {}


@STATES
def test_a_pin_on_disk_serves_a_request_that_replaces_its_closing_markup(states):
    world = World(storage=True, states=states and StateNeeds(3, 4, 256))
    pin(world, OLD, keep="disk", content=b"messages")
    world.run_until_idle()
    assert World(storage=world.storage, states=states).ask([*OLD[:-3], 0, 0, 0, 0]).cache.disk >= len(OLD) - 8


@pytest.mark.parametrize("keep", ["device", "disk"])
def test_a_pin_gets_its_checkpoint_while_others_hold_the_rest_of_the_cache(keep):
    world = World(device=100, pin_tokens=60, storage=True, states=StateNeeds(3, 10, 256))
    world.submit([0] * 50, 8)
    call = pin(world, OLD, keep=keep)
    world.run_until_idle()
    assert (call.failure, world.pins()) == (None, {"manual": OLD})


def test_a_pin_on_disk_whose_checkpoint_the_device_cannot_hold_is_refused_at_once():
    world = World(device=45, storage=True, states=StateNeeds(3, 10, 256))
    call = pin(world, OLD, keep="disk")
    world.run_until_idle()
    assert (call.failure, world.runner.tokens_run) == ("pin_budget", 0)


def test_a_stop_does_not_start_a_pin_that_was_waiting_for_the_disks_answer(world):
    computed = world.runner.tokens_run
    pin(world, NEW[:30], keep="disk")
    world.engine.close()
    assert (world.runner.tokens_run, world.stored_pins()) == (computed, {"manual": OLD})


def test_a_pin_on_disk_is_loaded_even_while_others_hold_the_rest_of_the_cache():
    states = StateNeeds(3, 10, 256)
    world = World(storage=True, states=states)
    pin(world, OLD, keep="disk")
    world.run_until_idle()
    world = World(device=100, storage=world.storage, states=states)
    world.submit([0] * 50, 8, use_cache=False)
    assert world.ask([*OLD, 0], prefix="manual").cache.disk == len(OLD)
