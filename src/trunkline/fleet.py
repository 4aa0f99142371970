"""A store, replicas and the smg router, as child processes on loopback."""

import ctypes
import importlib.util
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import redis

from trunkline.errors import EngineError, StartupError
from trunkline.runner.machine import available_cores
from trunkline.settings import Settings

LOOPBACK = "127.0.0.1"
# docs/deployment.md gives the reason for each.
ROUTER_FLAGS = """
    --policy cache_aware --balance-abs-threshold 2 --block-size 1 --max-buffered-request-bytes 0
    --health-check-endpoint /ready --health-check-interval-secs 1 --health-failure-threshold 1
    --retry-max-retries 10 --disable-circuit-breaker --worker-wedge-secs 0
    --disable-tokenizer-autoload --history-backend none
"""
_CACHE_SIZE = "1GiB"  # a server alone would take half of the free memory, or a whole card
_STORE_SIZE = "2gb"
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Part:
    url: str
    process: subprocess.Popen[str]


def run(settings: Settings, arguments: Sequence[str], count: int) -> None:
    """`arguments` are those of `trunkline serve`, and gave `settings`. Returns after SIGINT or SIGTERM."""
    _check(settings, count)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        store_url = settings.shared_cache or stack.enter_context(store()).url
        flags = [[*arguments, *_own_flags(settings, index, count)] for index in range(count)]
        servers = stack.enter_context(replicas(flags, store_url))
        front = stack.enter_context(router(servers, settings.port))
        name, urls = settings.served_model_name or settings.model, " ".join(part.url for part in servers)
        _supervise(front, servers, f"Trunkline is routing {name} at {front.url} to {urls}")


@contextmanager
def store() -> Iterator[Part]:
    port, password = _free_port(), secrets.token_hex(16)
    options = {"bind": LOOPBACK, "port": port, "requirepass": password, "save": '""'}
    options |= {"maxmemory": _STORE_SIZE, "maxmemory-policy": "allkeys-lru"}
    # Its options go through a pipe, since arguments show in the process list.
    with _child(["redis-server", "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stdin is not None
        with process.stdin as pipe:
            pipe.writelines(f"{name} {value}\n" for name, value in options.items())
        url = f"redis://:{password}@{LOOPBACK}:{port}"
        with redis.Redis.from_url(url) as client:
            _wait_for("redis-server", process, client.ping)
        yield Part(url, process)


@contextmanager
def replicas(arguments: Sequence[Sequence[str]], store_url: str | None) -> Iterator[list[Part]]:
    """One server for each list of arguments. They load side by side."""
    environment = os.environ | {"TRUNKLINE_SHARED_CACHE": store_url or ""}
    with ExitStack() as stack:
        commands = ([sys.executable, "-P", "-m", "trunkline", "serve", *own] for own in arguments)
        children = (_child(command, stdout=subprocess.PIPE, env=environment) for command in commands)
        processes = [stack.enter_context(child) for child in children]
        yield [Part(_read_url(process), process) for process in processes]


@contextmanager
def router(servers: Sequence[Part], port: int = 0, *flags: str) -> Iterator[Part]:
    """`flags` overrule ours."""
    port = _free_port(port)
    command = [
        *(sys.executable, "-P", "-m", "smg", "launch", *ROUTER_FLAGS.split(), *flags),
        *("--worker-urls", *(part.url for part in servers)),
        *("--host", LOOPBACK, "--port", str(port)),
        *("--prometheus-host", LOOPBACK, "--prometheus-port", str(_free_port())),
        # Nobody has this key. Without one, any caller could add a worker and be sent others' prompts.
        *("--control-plane-api-keys", f"nobody:nobody:admin:{secrets.token_hex(16)}"),
        *("--shutdown-grace-period-secs", "1", "--log-level", "error"),
    ]
    url = f"http://{LOOPBACK}:{port}"

    def knows_all() -> bool:
        state = httpx.get(f"{url}/readiness", trust_env=False).json()
        return bool(state.get("healthy_workers") == len(servers))

    no_proxy = dict.fromkeys(("NO_PROXY", "no_proxy"), LOOPBACK)
    with _child(command, stdout=sys.stderr, env=os.environ | no_proxy) as process:
        _wait_for("smg", process, knows_all, *(part.process for part in servers))
        yield Part(url, process)


def _check(settings: Settings, count: int) -> None:
    if settings.host != LOOPBACK:
        raise StartupError(f"a fleet listens on {LOOPBACK} only; for other hosts, see docs/deployment.md")
    if importlib.util.find_spec("smg") is None:
        raise StartupError("the router is not installed: pip install smg")
    if not settings.shared_cache and shutil.which("redis-server") is None:
        raise StartupError("redis-server is not installed: install it, or give --shared-cache")
    if settings.port:
        for port in range(settings.port, settings.port + count + 1):
            _free_port(port)


def _own_flags(settings: Settings, index: int, count: int) -> list[str]:
    """A replica's port, and its share of the machine."""
    flags = ["--port", str(settings.port and settings.port + 1 + index)]
    if settings.threads is None:
        flags += ["--threads", str(max(1, available_cores() // count))]
    if settings.cache_size is None and settings.cache_tokens is None:
        flags += ["--cache-size", _CACHE_SIZE]
    if settings.disk_cache is not None:
        flags += ["--disk-cache", str(settings.disk_cache / f"replica-{index + 1}")]
    return flags


def _supervise(front: Part, servers: list[Part], ready_line: str) -> None:
    """Passes signals on to the replicas, and returns when they have gone. Nothing is restarted."""
    running, is_stopping = list(servers), False

    def pass_on(number: int, _: object) -> None:
        nonlocal is_stopping
        is_stopping = True
        for part in servers:
            part.process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    print(ready_line, flush=True)
    while running and (is_stopping or front.process.poll() is None):
        time.sleep(_POLL_SECONDS)
        for part in [part for part in running if part.process.poll() is not None]:
            running.remove(part)
            if not is_stopping:
                print(f"trunkline: the replica at {part.url} has stopped", file=sys.stderr)
    if not is_stopping:
        raise EngineError("the router has stopped" if running else "every replica has stopped")


@contextmanager
def _child(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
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


def _read_url(replica: subprocess.Popen[str]) -> str:
    for line in replica.stdout or ():
        if found := re.match(r"Trunkline is serving .* at (http://\S+)", line):
            return found[1]
    raise StartupError(f"a replica exited with status {replica.wait()} while starting")


def _wait_for(
    name: str, process: subprocess.Popen[str], answers: Callable[[], object], *needs: subprocess.Popen[str]
) -> None:
    while all(each.poll() is None for each in (process, *needs)):
        with suppress(httpx.TransportError, redis.ConnectionError):
            if answers():
                return
        time.sleep(_POLL_SECONDS)
    raise StartupError(f"{'a replica' if process.poll() is None else name} exited while the fleet started")
