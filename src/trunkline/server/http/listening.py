"""The uvicorn server that `serve` and a fleet's router share: the port, signals and the drain."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from trunkline.errors import StartupError
from trunkline.server.http.connection import SILENT_SECONDS, HttpConnection
from trunkline.server.http.drain import Drain
from trunkline.server.http.garbage import IdleGarbageCollector
from trunkline.settings import Settings

if TYPE_CHECKING:
    from prometheus_client import Counter

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0  # for clients to read their last error


@contextlib.contextmanager
def until_interrupted() -> Iterator[None]:
    """Sets the process up for serving. Until a server runs, SIGINT or SIGTERM just ends the `with` block."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 open files are fewer than a full queue
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def reserve_port(settings: Settings) -> socket.socket:
    """Binds without listening, so that clients are refused, not kept waiting, while the model loads."""
    with _explaining_port_errors(settings):
        host = settings.host.strip("[]") or None
        found = socket.getaddrinfo(host, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found)  # IPv4 first, for a name such as localhost
        listener = socket.socket(family, kind, protocol)
        try:
            listener.bind(address)  # without SO_REUSEADDR, which would let a second server bind too
        except OSError:  # perhaps only the lingering connections of a server that has just stopped
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            listener.bind(address)
    return listener


@contextlib.contextmanager
def _explaining_port_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        address = f"{settings.host}:{settings.port}"
        raise StartupError(f"cannot listen on {address}: {cause}; choose another --port or --host") from None


class DrainingServer(uvicorn.Server):
    """Stops at SIGINT, or after SIGTERM once the open requests have finished."""

    def __init__(self, app: ASGIApp, drain: Drain, settings: Settings, request_counter: "Counter") -> None:
        from trunkline.server.http.middleware import with_middleware  # late, so that the engine starts sooner

        self._request_log = with_middleware(app, drain, settings, request_counter)
        config = uvicorn.Config(
            self._request_log,
            loop="uvloop",
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=SILENT_SECONDS,
        )
        super().__init__(config)
        self._drain = drain
        self._settings = settings

    def run_on(self, listener: socket.socket) -> None:
        with _explaining_port_errors(self._settings):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # so that a restart can bind
            listener.listen()
        host, port = listener.getsockname()[:2]
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.run([listener])
        self._request_log.write_lines()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._collector = IdleGarbageCollector()
        sys.setswitchinterval(0.001)  # how long a thread that prepares a prompt can delay the streams

    async def on_tick(self, counter: int) -> bool:
        self._collector.collect_if_due(idle=not self._drain.open_requests)
        return await super().on_tick(counter) or self._has_drained()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("shutting down")
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's version would raise the signal again on exit, before the disk tier is written.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and self._drain.deadline is None:
            self._drain.deadline = time.monotonic() + self._settings.drain_seconds
        else:
            self.should_exit = True

    def _has_drained(self) -> bool:
        if self._drain.deadline is None:
            return False
        unsent = any(each.transport.get_write_buffer_size() for each in self.server_state.connections)
        return not (self._drain.open_requests or unsent) or time.monotonic() >= self._drain.deadline

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
