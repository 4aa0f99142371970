"""The server's life: the port, start-up, signals and the way out."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from types import FrameType

import uvicorn

from trunkline.errors import EngineError, StartupError
from trunkline.frontend.startup import Frontend, start_frontend
from trunkline.server.app import create_app
from trunkline.server.connection import SILENT_SECONDS, Connection
from trunkline.server.drain import Drain
from trunkline.settings import Settings

_GRACE_SECONDS = 1.0  # for clients to read their last error


def serve(settings: Settings) -> None:
    """Returns after SIGINT, or SIGTERM and a drain. Raises `EngineError` if the engine's process dies."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 open files are fewer than a full queue
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.suppress(KeyboardInterrupt), _reserve_port(settings) as listener:
        frontend = start_frontend(settings)
        try:
            server = _Server(frontend)
            with _blaming_port(settings):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # for our successor
                listener.listen()
            server.run([listener])
        finally:
            _stop_engine(frontend)
        if server.engine_error is not None:
            raise server.engine_error


def _reserve_port(settings: Settings) -> socket.socket:
    """Binds without listening, so that clients are refused, not kept waiting, while the model loads."""
    with _blaming_port(settings):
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
def _blaming_port(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        address = f"{settings.host}:{settings.port}"
        raise StartupError(f"cannot listen on {address}: {cause}; choose another --port or --host") from None


def _stop_engine(frontend: Frontend) -> None:
    # Writing the disk tier can take a while, and only another Ctrl-C cuts it short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: frontend.engine.process.kill())
    frontend.engine.close()


class _Server(uvicorn.Server):
    def __init__(self, frontend: Frontend) -> None:
        app = create_app(frontend)
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=SILENT_SECONDS,
        )
        super().__init__(config)
        self._frontend = frontend
        self._drain: Drain = app.state.drain
        self.engine_error: EngineError | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        (listener,) = sockets or []
        asyncio.get_running_loop().add_reader(self._frontend.engine.fileno(), self._read_report)
        # uvloop has just made it non-blocking, and a message may be larger than the socket's buffer.
        os.set_blocking(self._frontend.engine.fileno(), True)
        await super().startup(sockets)
        gc.freeze()  # or each full collection stalls the streams to walk every imported module
        sys.setswitchinterval(0.001)  # how long a thread that prepares a long prompt can keep them waiting
        print(_ready_line(self._frontend, listener), flush=True)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._has_drained()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._frontend.router.close("the server is shutting down")
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own would raise the signal again on the way out, before the disk tier is written.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and self._drain.deadline is None:
            self._drain.begin(self._frontend.settings.drain_seconds)
        else:
            self.should_exit = True

    def _has_drained(self) -> bool:
        if self._drain.deadline is None:
            return False
        unsent = any(each.transport.get_write_buffer_size() for each in self.server_state.connections)
        return not (self._drain.open_requests or unsent) or time.monotonic() >= self._drain.deadline

    def _read_report(self) -> None:
        engine, router = self._frontend.engine, self._frontend.router
        try:
            router.dispatch(engine.receive())
        except EngineError as error:
            asyncio.get_running_loop().remove_reader(engine.fileno())
            router.close(str(error))
            self.engine_error = error
            self.should_exit = True

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _ready_line(frontend: Frontend, listener: socket.socket) -> str:
    settings, info = frontend.settings, frontend.info
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    host_tier = f" and {info.host_cache_tokens} on the host" if info.host_cache_tokens else ""
    return (
        f"Trunkline is serving {settings.served_model_name or settings.model} at {url} on {info.backend}, "
        f"{info.dtype}, with a cache of {info.cache_tokens} tokens{host_tier}"
    )
