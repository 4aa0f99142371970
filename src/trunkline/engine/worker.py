"""The engine's process. `EngineClient` starts it, with one end of a private socket pair."""

import gc
import logging
import select
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from trunkline.errors import StartupError
from trunkline.messages import Stats, Stop

_HEARTBEAT_SECONDS = 1.0


def serve(connection: Connection) -> None:
    # Imported here so that the signals are already ignored during torch's slow import.
    from trunkline.engine.assembly import assemble
    from trunkline.engine.engine import POLL_SECONDS

    try:
        engine, info = assemble(*connection.recv())
    except StartupError as error:
        connection.send(error)
        return
    gc.freeze()  # a full collection over all that torch imported would stall a step
    reported, reported_at, wait = Stats(), 0.0, 0.0
    with suppress(EOFError, ConnectionError):  # the front end is gone, which is a stop too
        connection.send(info)
        while True:
            while select.select([connection], [], [], wait)[0]:
                if isinstance(command := connection.recv(), Stop):
                    return engine.close()
                engine.handle(command)
                wait = 0.0
            advanced = engine.step()
            wait = 0.0 if advanced else POLL_SECONDS if engine.busy else _HEARTBEAT_SECONDS
            if advanced or engine.scheduler.events or not engine.busy:
                report, now = engine.report(), time.monotonic()
                if report.events or report.stats != reported or now - reported_at >= _HEARTBEAT_SECONDS / 2:
                    connection.send(report)
                    reported, reported_at = report.stats, now
    engine.close()


def main() -> None:
    # A terminal's Ctrl-C reaches this process too, but the front end decides when it stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    with Connection(int(sys.argv[1])) as connection, suppress(EOFError, ConnectionError):
        serve(connection)


if __name__ == "__main__":
    main()
