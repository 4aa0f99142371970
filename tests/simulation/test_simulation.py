"""The short simulation. `python -m tests.simulation` runs a long one."""

from collections import Counter

from tests.simulation.scenario import SOURCES, simulate


def test_every_request_ends_with_the_answer_of_no_cache():
    seen = sum(map(simulate, range(96)), Counter())
    happenings = ["preemptions", "pin_budget", "not_finite", "accepted", "waits", "early saves", *SOURCES]
    happenings += ["not_stored", "pin changes refused, full", "pin changes refused, unreadable"]
    happenings += ["pins kept on disk", "pins kept on disk with state", "pins without room on disk"]
    happenings += ["saves of a pin's progress"]
    happenings += ["grammar", "internal", "flushes during a reply", "NaN after a cached prefix"]
    happenings += ["steps that read alone", "steps that read beside requests"]
    happenings += ["read-aheads that gave way", "read-aheads shared with a request"]
    assert all(seen[name] >= 10 for name in happenings + [f"{source} state" for source in SOURCES]), seen


def test_a_prompt_waits_for_a_load_that_began_after_it_was_queued_for_the_step():
    """In this world a decode moves a shared frontier, and a third request loads from there."""
    assert simulate(124)["answered or hung up"]
