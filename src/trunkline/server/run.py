"""Runs the server: reserves the port, starts the engine, handles signals and shuts down."""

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
    from trunkline.server.models.served import ServedModels


def serve(settings: Settings) -> None:
    """Returns after SIGINT, or SIGTERM and a drain. Raises `EngineError` if a lone model's engine dies."""
    with until_interrupted(), reserve_port(settings) as listener, closing(EngineClient()) as engine:
        # These take most of a second to import, in which the engine's process can import torch.
        from trunkline.frontend.startup import start_frontend
        from trunkline.server.app import create_app
        from trunkline.server.models.served import ServedModels

        models = ServedModels(start_frontend(settings, engine))
        try:
            server = _ModelServer(create_app(models), models)
            server.run_on(listener)
        finally:
            _stop_models(models)
        if server.engine_error is not None:
            raise server.engine_error


def _stop_models(models: "ServedModels") -> None:
    # Writing the disk tier can take a while, and only another Ctrl-C cuts it short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: models.kill())
    models.close()


class _ModelServer(DrainingServer):
    def __init__(self, app: "FastAPI", models: "ServedModels") -> None:
        service = app.state.service
        super().__init__(app, service.drain, service.settings, service.metrics.requests)
        self._models = models
        self.engine_error: EngineError | None = None
        if not models.extras:  # with them, the server goes on, and a model is loaded again at its next use
            models.first.on_death = self._exit_with

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        frontend = self._models.first.frontend
        self._models.start()
        await super().startup(sockets)
        print(_ready_line(frontend, self._url), flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._models.refuse_requests("the server is shutting down")
        await super().shutdown(sockets)

    def _exit_with(self, error: EngineError) -> None:
        self._models.refuse_requests(str(error))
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
