"""A fleet on one machine: a store and replicas as child processes on loopback, and the router in this one."""

import ctypes
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import redis

from trunkline.errors import EngineError, StartupError
from trunkline.fleet.serving import RouterServer
from trunkline.runner.machine import available_cores
from trunkline.server.http.listening import reserve_port, until_interrupted
from trunkline.settings import Settings

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
TRUNKLINE = (sys.executable, "-P", "-m", "trunkline")
_CACHE_SIZE = "1GiB"  # a server alone would take half of the free memory, or a whole card
_STORE_SIZE = "2gb"
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class ChildProcess:
    url: str
    process: subprocess.Popen[str]


def run(settings: Settings, arguments: Sequence[str]) -> None:
    """`arguments` are those of `trunkline serve`, and gave `settings`. Returns after SIGINT or SIGTERM."""
    count = settings.replicas
    with until_interrupted(), reserve_port(settings) as listener, ExitStack() as stack:
        for index in range(count if settings.port else 0):
            _free_port(settings.port + 1 + index)
        store_url = settings.shared_cache or stack.enter_context(store()).url
        flags = [[*arguments, *_own_flags(settings, index)] for index in range(count)]
        if settings.disk_cache is not None:
            from trunkline.tiers.disk.replica_folders import divide  # late, since it imports torch

            for own, folder in zip(flags, divide(settings.disk_cache, count), strict=True):
                own += ["--disk-cache", str(folder)]
        supervisor = _Supervisor(settings, stack.enter_context(replicas(flags, store_url)))
        supervisor.run_on(listener)
        supervisor.wait_for_replicas()


class _Supervisor(RouterServer):
    """A router that stops its replicas with itself. Nothing is restarted."""

    def __init__(self, settings: Settings, servers: Sequence[ChildProcess]) -> None:
        urls = [replica.url for replica in servers]
        super().__init__(settings, urls, settings.served_model_name or settings.model)
        self._running = list(servers)
        self._were_all_forwarded = False
        self._has_signalled = False

    def wait_for_replicas(self) -> None:
        """Replicas may still have clients of their own, and a disk tier to write."""
        if not self._running:
            raise EngineError("every replica has stopped")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signal_replicas(number))
        for replica in self._running:
            replica.process.wait()

    async def on_tick(self, counter: int) -> bool:
        if self._drain.deadline is None:
            self._note_stopped_replicas()
        elif not self._has_signalled:
            # One tick after the last request was forwarded, its replica has read it.
            if self._were_all_forwarded and not self._router.unplaced_requests:
                self._signal_replicas(signal.SIGTERM)
            self._were_all_forwarded = not self._router.unplaced_requests
        return await super().on_tick(counter) or not self._running

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.should_exit or self._drain.open_requests:
            # As a second signal, SIGINT would make a replica that has drained abandon its disk tier.
            self._signal_replicas(signal.SIGTERM if self._has_signalled else signal.SIGINT)
        elif not self._has_signalled:
            self._signal_replicas(signal.SIGTERM)
        await super().shutdown(sockets)

    def _note_stopped_replicas(self) -> None:
        for replica in [replica for replica in self._running if replica.process.poll() is not None]:
            self._running.remove(replica)
            logger.error("the replica at %s has stopped", replica.url)

    def _signal_replicas(self, number: int) -> None:
        self._has_signalled = True
        for replica in self._running:
            replica.process.send_signal(number)


@contextmanager
def store() -> Iterator[ChildProcess]:
    # `make fleet` puts one beside our own command, if the machine has none.
    program = shutil.which("redis-server", path=sysconfig.get_path("scripts")) or shutil.which("redis-server")
    if program is None:
        raise StartupError("redis-server is not installed: install it, or give --shared-cache")
    port, password = _free_port(), secrets.token_hex(16)
    options = {"bind": LOOPBACK, "port": port, "requirepass": password, "save": '""'}
    options |= {"maxmemory": _STORE_SIZE, "maxmemory-policy": "allkeys-lru"}
    # The options go through a pipe, since arguments show in the process list.
    with child_process([program, "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stdin is not None
        with process.stdin as pipe:
            pipe.writelines(f"{name} {value}\n" for name, value in options.items())
        url = f"redis://:{password}@{LOOPBACK}:{port}"
        with redis.Redis.from_url(url) as client:
            _wait_for_store(process, client)
        yield ChildProcess(url, process)


@contextmanager
def replicas(arguments: Sequence[Sequence[str]], store_url: str | None) -> Iterator[list[ChildProcess]]:
    """One server for each list of arguments. They load side by side."""
    environment = os.environ | {"TRUNKLINE_SHARED_CACHE": store_url or ""}
    with ExitStack() as stack:
        commands = ([*TRUNKLINE, "serve", *own] for own in arguments)
        children = (child_process(command, stdout=subprocess.PIPE, env=environment) for command in commands)
        processes = [stack.enter_context(child) for child in children]
        yield [ChildProcess(read_url(process), process) for process in processes]


def _own_flags(settings: Settings, index: int) -> list[str]:
    """A replica's address, and its share of the machine."""
    flags = ["--host", LOOPBACK, "--port", str(settings.port and settings.port + 1 + index)]
    if settings.threads is None:
        flags += ["--threads", str(max(1, available_cores() // settings.replicas))]
    if settings.cache_size is None and settings.cache_tokens is None:
        flags += ["--cache-size", _CACHE_SIZE]
    return flags


@contextmanager
def child_process(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """In a session of its own, so that Ctrl-C reaches it once, from us. It stops even if we are killed."""
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(
        command,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def _free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server((LOOPBACK, wanted)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError):
        raise StartupError(f"cannot listen on {LOOPBACK}:{wanted}; choose another --port") from None


def read_url(replica: subprocess.Popen[str]) -> str:
    for line in replica.stdout or ():
        if found := re.match(r"Trunkline is \w+ .* at (http://\S+)", line):
            return found[1]
    raise StartupError(f"a replica exited with status {replica.wait()} while starting")


def _wait_for_store(process: subprocess.Popen[str], client: redis.Redis) -> None:
    while process.poll() is None:
        with suppress(redis.ConnectionError):
            client.ping()
            return
        time.sleep(_POLL_SECONDS)
    raise StartupError("redis-server exited while the fleet started")
