"""A soak from start to verdict."""

import random
import sys
import time
from contextlib import ExitStack

from tests.soak import audit
from tests.soak.clients import Crowd
from tests.soak.models import make_models
from tests.soak.node import VICTIMS, Node, wait_for
from tests.soak.tally import HANG_SECONDS, Tally
from tests.tiers.shared_rig import Store

_STORE_BYTES = 2**28
_PROGRESS_SECONDS = 30
_MOST_FAULTS = 50


def soak(folder, seconds, seed, replicas):
    models = make_models(folder, seed)
    tally = Tally([model.name for model in models])
    with ExitStack() as cleanup, tally.noting_faults("the run"):
        store = Store(folder)
        cleanup.callback(store.kill)
        store.client.config_set("maxmemory", _STORE_BYTES, "maxmemory-policy", "allkeys-lru")
        nodes = []
        for number, model in enumerate(models * replicas):
            kills = _plan_kills(seed, number, seconds)
            nodes.append(
                Node(f"{model.name} {number // len(models) + 1}", model, folder, store, tally, kills)
            )
            cleanup.callback(nodes[-1].destroy)
        wait_for(lambda: tally.faults or all(node.life for node in nodes), "a server has not started")
        crowd = Crowd(nodes, tally, seed, seconds)
        cleanup.callback(crowd.leaving.set)
        _let_run(nodes, tally, seconds)
        for node in nodes:
            node.retire()
        crowd.leave()
        for model, group, name in tally.missing():
            tally.fault(model, f"this never happened: {group}, {name}")
        for model in models:
            tally.figures[model.name]["worst error"] = f"{model.worst_error:.1e}"
        _audit([node for node in nodes if node.life], crowd, store, tally)
    return tally


def _plan_kills(seed, number, seconds):
    """All in the first half. From three minutes on, each server meets each kind."""
    dice, count = random.Random(f"kills {seed} {number}"), 1 if seconds < 180 else max(3, int(seconds / 300))
    moments = sorted(time.monotonic() + seconds * dice.uniform(0.1, 0.5) for _ in range(count))
    return [(at, VICTIMS[(seed + number + n) % len(VICTIMS)]) for n, at in enumerate(moments)]


def _let_run(nodes, tally, seconds):
    """On a slow machine it runs over, until the last lives are long enough and everything has happened."""
    began, shown = time.monotonic(), 0
    while len(tally.faults) < _MOST_FAULTS and all(node.thread.is_alive() for node in nodes):
        time.sleep(0.2)
        elapsed = time.monotonic() - began
        if elapsed >= shown + _PROGRESS_SECONDS:
            shown += _PROGRESS_SECONDS
            lives, answers = sum(len(node.lives) for node in nodes), tally.total("answers")
            line = f"{shown} s: {answers} answers, {lives} lives, {len(tally.faults)} faults"
            print(line, *(f"| no {' '.join(each)} yet" for each in tally.missing()[:4]), file=sys.stderr)
        is_long_enough = all(node.last_life_seconds() >= seconds / 3 for node in nodes)
        if elapsed >= seconds and is_long_enough and not tally.missing():
            return
        if elapsed >= seconds + 2 * HANG_SECONDS:
            assert is_long_enough, "a server has not come through its restarts"
            return


def _audit(nodes, crowd, store, tally):
    def apply(*checks):
        for check in checks:
            for node in nodes:
                with tally.noting_faults(node.life.name):
                    check(node.life, tally.figures[node.name])

    apply(audit.has_flat_memory, audit.holds_no_request, audit.reads_ahead)
    for caller in crowd.lingering:
        caller.close()
    with tally.noting_faults("the store"):
        audit.holds_no_lease(store)
    apply(
        audit.leaks_no_handle,
        lambda life, _: audit.keeps_pins_on_disk(life, tally),
        audit.can_be_emptied,
        audit.stops_cleanly,
    )
    for node in nodes:
        with tally.noting_faults(node.name):
            audit.leaves_no_stray_file(node)
        tally.figures[node.name] |= audit.warnings_of(node)
