"""Who is served when, counted in steps of the fake model."""

from tests.simulation.world import World
from trunkline.scheduler.fair_queue import MAX_TIMES_PASSED_OVER


def prompt(length, mark):
    return [100 + mark] * length


def test_a_short_prompt_is_answered_in_the_step_after_it_arrives():
    world = World(device=8000, budget=(512, 128))
    long = world.submit(prompt(7000, 0))
    world.step(10)
    short = world.submit(prompt(16, 1))
    world.step()
    assert (short.done, long.done) == (True, False)
    assert world.runner.steps[-1] == [(0, 16), (5120, 5232)]


def test_chunks_shrink_while_another_request_decodes():
    world = World(budget=(64, 8))
    world.submit(prompt(4, 0), 4)
    world.step()
    world.ask(prompt(200, 1))
    sizes = [sum(end - start for start, end in step) for step in world.runner.steps[1:]]
    assert sizes == [9, 9, 9, 64, 64, 48]


def test_priority_goes_first_and_then_what_is_short_or_well_cached():
    world = World(budget=(10, 10))
    world.ask(prompt(200, 0))
    plain, short = world.submit(prompt(30, 1)), world.submit(prompt(20, 2))
    cached, urgent = world.submit(prompt(210, 0)), world.submit(prompt(40, 3), priority=-1)
    world.run_until_idle()
    assert urgent.first_token_step < cached.first_token_step < short.first_token_step < plain.first_token_step


def test_a_tenant_with_a_long_queue_does_not_hold_up_another():
    world = World(budget=(10, 10))
    world.ask(prompt(500, 0), tenant="quiet")  # long ago, and neither a debt nor a credit now
    busy = [world.submit(prompt(10, mark), tenant="busy", priority=-5) for mark in range(30)]
    world.step(5)
    quiet = world.submit(prompt(30, 1), tenant="quiet")
    world.step(7)
    assert quiet.done
    assert 8 <= sum(call.done for call in busy) <= 10


def test_a_stream_of_short_prompts_cannot_starve_a_long_one():
    world = World(budget=(10, 10))
    long = world.submit(prompt(50, 0))
    for mark in range(1, 5 * (MAX_TIMES_PASSED_OVER + 1) + 1):
        world.submit(prompt(10, mark))
        world.step()
    assert long.done


def test_a_stream_of_small_requests_cannot_keep_a_large_one_out_of_memory():
    world = World(device=100, budget=(100, 100))
    world.submit(prompt(5, 0), 10)
    world.step()
    large = world.submit(prompt(99, 1))
    for mark in range(2, 40):
        world.submit(prompt(5, mark), 10)
        world.step()
    assert large.done


def test_the_oldest_request_is_never_the_one_preempted():
    world = World(device=60, page_size=16)
    calls = [world.submit(prompt(10, mark), 50) for mark in range(3)]
    world.step(50)
    assert calls[0].done
    assert world.stats.preemptions == 2
    world.run_until_idle()


def test_a_request_as_large_as_the_cache_fits_at_any_page_size():
    world = World(device=100, page_size=128, pin_tokens=50, lookahead=1)
    world.ask(prompt(33, 0), 9)
    assert len(world.ask(prompt(37, 1), 63).outputs[0]) == 63


def test_progress_is_reported_after_each_chunk():
    world = World(budget=(32, 32))
    world.ask(prompt(10, 0))
    call = world.ask(prompt(80, 0))
    assert [(event.cached, event.processed) for event in call.progress] == [
        (10, 10),
        (10, 42),
        (10, 74),
        (10, 80),
    ]


def test_one_tenants_choices_cannot_take_every_place():
    world = World(device=4000, budget=(512, 512))
    for mark in range(3):
        world.submit(prompt(3, mark), 9, choices=128, tenant="busy")
    world.step(3)
    quiet = world.submit(prompt(3, 0), tenant="quiet")
    world.step()
    assert quiet.done
    world.run_until_idle()
