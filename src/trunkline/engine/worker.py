"""The engine's process. `EngineClient` starts it, with one end of a private socket pair."""

import os
import pickle
import select
import sys
import time
from multiprocessing.connection import Connection

from trunkline.engine.assembly import assemble
from trunkline.engine.engine import POLL_SECONDS, Engine
from trunkline.engine.garbage import StepGarbageCollector
from trunkline.engine.launch import Launch
from trunkline.logs.setup import flush_log, log_as_engine
from trunkline.messages import Report, Stats, Stop

_HEARTBEAT_SECONDS = 1.0
_BACKGROUND_POLL_SECONDS = 0.005
# A tier's thread can be busy in Python for seconds, and then delays each kernel call by this much.
GIL_SWITCH_SECONDS = 0.0002
_COMMAND_SECONDS = 0.02  # between two steps, so that a long list of prompts holds up no stream


def run_loop(engine: Engine, connection: Connection, collector: StepGarbageCollector) -> None:
    """Handles commands, runs a step and sends a report, over and over until told to stop."""
    reported, reported_at, wait, sockets = Stats(), 0.0, 0.0, [connection.fileno()]
    while True:
        read_until = None
        while select.select(sockets, [], [], wait)[0]:
            read_until = read_until or time.monotonic() + _COMMAND_SECONDS
            if isinstance(command := connection.recv(), Stop):
                return
            engine.handle(command)
            if time.monotonic() > read_until:
                break
            wait = 0.0
        advanced = engine.step()
        wait = 0.0 if engine.snapshots.advance() or advanced else _wait_seconds(engine)
        report, now = engine.report(), time.monotonic()
        # An engine that has requests and makes no progress sends nothing, so the health check fails.
        heartbeat = (advanced or not engine.serving) and now - reported_at >= _HEARTBEAT_SECONDS / 2
        if report.packed or report.pins or report.stats != reported or heartbeat:
            connection.send_bytes(pickle.dumps(report))  # `send` would build a pickler for each step
            reported, reported_at = report.stats, now
        if engine.between_steps:
            collector.collect()


def _wait_seconds(engine: Engine) -> float:
    if engine.serving:
        return POLL_SECONDS
    return _BACKGROUND_POLL_SECONDS if engine.busy else _HEARTBEAT_SECONDS


def main(connection: Connection) -> None:
    launch: Launch = connection.recv()
    log_as_engine(launch.settings)
    engine, info = assemble(launch.settings, launch.model, share=launch.memory_share)
    for pin in launch.carried_pins:
        engine.named_pins.carry_over(pin)
    engine.run_until_idle()
    engine.scheduler.cache.epochs.clear()  # the front end gets no report of flushes relayed during start-up
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    collector = StepGarbageCollector()
    flush_log()  # so that start-up's lines come before the ready line
    connection.send(info)
    connection.send(Report([], engine.stats(), engine.named_pins.all()))
    run_loop(engine, connection, collector)
    engine.close()
    flush_log()
    os._exit(0)  # unpinning a large host tier piece by piece would only delay the exit
