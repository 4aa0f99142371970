"""The engine's process. `EngineClient` starts it, with one end of a private socket pair."""

import logging
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from trunkline.errors import StartupError


def main() -> None:
    # A terminal's Ctrl-C reaches this process too, but the front end decides when it stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    # Imported late, so that the signals are already ignored during torch's slow import.
    from trunkline.engine.assembly import assemble
    from trunkline.engine.loop import serve

    with Connection(int(sys.argv[1])) as connection, suppress(EOFError, ConnectionError):
        try:
            engine, info = assemble(*connection.recv())
        except StartupError as error:
            return connection.send(error)
        connection.send(info)
        with suppress(EOFError, ConnectionError):  # the front end is gone, which is a stop too
            serve(engine, connection)
        engine.close()


if __name__ == "__main__":
    main()
