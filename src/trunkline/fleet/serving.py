"""Runs the router: opens its port, probes the replicas, and shuts down."""

import asyncio
import socket
from collections.abc import Sequence

from trunkline.fleet.replica import Replica
from trunkline.fleet.router import FleetRouter
from trunkline.server.errors import ErrorBoundary
from trunkline.server.http.drain import Drain
from trunkline.server.http.listening import DrainingServer, reserve_port, until_interrupted
from trunkline.settings import Settings

_SHUTDOWN_WAIT_SECONDS = 0.5  # so that errors from replicas that are stopping too reach their clients


def route(settings: Settings, urls: Sequence[str]) -> None:
    """Returns after SIGINT, or SIGTERM and a drain."""
    with until_interrupted(), reserve_port(settings) as listener:
        RouterServer(settings, urls, "requests").run_on(listener)


class RouterServer(DrainingServer):
    def __init__(self, settings: Settings, urls: Sequence[str], name: str) -> None:
        self._name = name
        self._replicas = [Replica(url, has_keys=bool(settings.api_key)) for url in urls]
        drain = Drain()
        self._router = FleetRouter(self._replicas, settings, drain)
        self._probes: list[asyncio.Task[None]] = []
        super().__init__(ErrorBoundary(self._router), drain, settings, self._router.metrics.requests)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(*(replica.probe() for replica in self._replicas))
        self._probes = [asyncio.create_task(replica.keep_probing()) for replica in self._replicas]
        await super().startup(sockets)
        urls = " ".join(replica.url for replica in self._replicas)
        print(f"Trunkline is routing {self._name} at {self._url} to {urls}", flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_SHUTDOWN_WAIT_SECONDS, self._router.close)
        await super().shutdown(sockets)
        for probe in self._probes:
            probe.cancel()
        await asyncio.gather(*(replica.close() for replica in self._replicas))
