"""Runs the server: reserves the port, starts the engine, handles signals and shuts down."""

import asyncio
import os
import signal
import socket
from contextlib import closing
from typing import TYPE_CHECKING

from trunkline.engine.client import EngineClient
from trunkline.errors import EngineError
from trunkline.server.http.listening import DrainingServer, reserve_port, until_interrupted
from trunkline.settings import Settings

if TYPE_CHECKING:
    from fastapi import FastAPI

    from trunkline.frontend.startup import Frontend


def serve(settings: Settings) -> None:
    """Returns after SIGINT, or SIGTERM and a drain. Raises `EngineError` if the engine's process dies."""
    with until_interrupted(), reserve_port(settings) as listener, closing(EngineClient()) as engine:
        # These take most of a second to import, in which the engine's process can import torch.
        from trunkline.frontend.startup import start_frontend
        from trunkline.server.app import create_app

        frontend = start_frontend(settings, engine)
        try:
            server = _EngineServer(create_app(frontend), frontend)
            server.run_on(listener)
        finally:
            _stop_engine(frontend)
        if server.engine_error is not None:
            raise server.engine_error


def _stop_engine(frontend: "Frontend") -> None:
    # Writing the disk tier can take a while, and only another Ctrl-C cuts it short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: frontend.engine.process.kill())
    frontend.engine.close()


class _EngineServer(DrainingServer):
    def __init__(self, app: "FastAPI", frontend: "Frontend") -> None:
        service = app.state.service
        super().__init__(app, service.drain, frontend.settings, service.metrics.requests)
        self._frontend = frontend
        self.engine_error: EngineError | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().add_reader(self._frontend.engine.fileno(), self._read_report)
        # uvloop has just made it non-blocking, and a message may be larger than the socket's buffer.
        os.set_blocking(self._frontend.engine.fileno(), True)
        await super().startup(sockets)
        print(_ready_line(self._frontend, self._url), flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._frontend.dispatcher.close("the server is shutting down")
        await super().shutdown(sockets)

    def _read_report(self) -> None:
        engine, dispatcher = self._frontend.engine, self._frontend.dispatcher
        try:
            dispatcher.dispatch(engine.receive())
        except EngineError as error:
            asyncio.get_running_loop().remove_reader(engine.fileno())
            dispatcher.close(str(error))
            self.engine_error = error
            self.should_exit = True


def _ready_line(frontend: "Frontend", url: str) -> str:
    settings, info = frontend.settings, frontend.info
    host_tier = f" and {info.host_cache_tokens} on the host" if info.host_cache_tokens else ""
    kind = "" if settings.kv_cache_dtype == "auto" else f" {settings.kv_cache_dtype}"
    return (
        f"Trunkline is serving {settings.model_name} at {url} on {info.backend}, "
        f"{info.dtype}, with a cache of {info.cache_tokens}{kind} tokens{host_tier}"
    )
