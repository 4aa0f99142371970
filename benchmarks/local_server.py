"""A Trunkline server on loopback, for benchmarks that need to choose its flags."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from trunkline.bench.client import BenchError, Server


@contextmanager
def started(model: Path | str, *flags: str) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """The server's process and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "trunkline", "serve", str(model), "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield process, _url_once_healthy(process, port)
        finally:
            process.terminate()


@contextmanager
def serving(model: Path | str, *flags: str) -> Iterator[Server]:
    with started(model, *flags) as (_, url), Server(url) as server:
        yield server


def _url_once_healthy(process: subprocess.Popen[bytes], port: int) -> str:
    url = f"http://127.0.0.1:{port}"
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return url
        time.sleep(0.2)
    raise BenchError(f"the server exited with status {process.returncode} while starting")
