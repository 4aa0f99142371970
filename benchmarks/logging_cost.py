"""What the request log costs in throughput: `python -m benchmarks.logging_cost MODEL`.

Two servers differ by more than the log could cost. So one server runs short rounds at the levels `info` and
`warning`, in the order ABBA, which cancels a steady drift. Requests get an id and are counted at both.
"""

import asyncio
import json
import math
import signal
import subprocess
import sys
import time
from collections import Counter
from statistics import fmean, stdev
from tempfile import TemporaryFile
from typing import Any

import aiohttp
import psutil
import typer

from trunkline.bench.client import BenchError
from trunkline.fleet.launcher import child_process, read_url

_CLIENTS = 16
_PROMPT = list(range(100, 228))
# Output tokens, and requests in a round. The first is the worst case: the model hardly works for each line.
_WORKLOADS = {"one_token": (1, 64), "short_reply": (16, 16)}
_SWITCHABLE_SERVER = """
import logging, signal
from trunkline.cli import main

for number, level in ((signal.SIGUSR1, logging.INFO), (signal.SIGUSR2, logging.WARNING)):
    signal.signal(number, lambda *_, level=level: logging.getLogger("trunkline").setLevel(level))
main()
"""


class _Rounds:
    def __init__(self, session: aiohttp.ClientSession, pid: int, max_tokens: int, requests: int) -> None:
        self._session = session
        self._front = psutil.Process(pid)
        self._body = {"prompt": _PROMPT, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        self._requests = requests
        self.sent: Counter[bool] = Counter()  # by whether they were logged
        self.cpu_seconds = {True: 0.0, False: 0.0}  # of the front process, with the log's thread

    async def run(self, *, logged: bool) -> float:
        """Returns the round's seconds."""
        self._front.send_signal(signal.SIGUSR1 if logged else signal.SIGUSR2)
        await asyncio.sleep(0.01)  # for the signal to be handled
        started, cpu_before = time.perf_counter(), self._cpu_seconds()
        await asyncio.gather(*(self._client() for _ in range(_CLIENTS)))
        seconds = time.perf_counter() - started
        await asyncio.sleep(0.22)  # for the last lines to be written
        self.cpu_seconds[logged] += self._cpu_seconds() - cpu_before
        self.sent[logged] += self._requests
        return seconds

    async def _client(self) -> None:
        for _ in range(self._requests // _CLIENTS):
            async with self._session.post("/v1/completions", json=self._body) as response:
                await response.read()
                if response.status != 200:
                    raise BenchError(f"a request got {response.status}")

    def _cpu_seconds(self) -> float:
        return sum(self._front.cpu_times()[:2])


async def _measure(url: str, pid: int, max_tokens: int, requests: int, seconds: float) -> dict[str, Any]:
    async with aiohttp.ClientSession(url) as session:
        await _Rounds(session, pid, max_tokens, requests).run(logged=False)  # caches the prompt
        rounds, end = _Rounds(session, pid, max_tokens, requests), time.monotonic() + seconds
        costs: list[float] = []
        logged_seconds = 0.0
        while len(costs) < 2 or time.monotonic() < end:
            on, off, off_again, on_again = [
                await rounds.run(logged=each) for each in (True, False, False, True)
            ]
            costs.append(1 - (off + off_again) / (on + on_again))
            logged_seconds += on + on_again
    cpu = {logged: rounds.cpu_seconds[logged] / rounds.sent[logged] for logged in (True, False)}
    rate = rounds.sent[True] / logged_seconds
    return {
        "logged_requests": rounds.sent[True],
        "requests_per_second": round(rate, 1),
        "cost_percent": round(100 * fmean(costs), 2),
        "two_standard_errors_percent": round(200 * stdev(costs) / math.sqrt(len(costs)), 2),
        # Less noisy. It is the cost if all of the log's work were taken from the engine's time.
        "cpu_microseconds_per_line": round(1e6 * (cpu[True] - cpu[False])),
        "percent_of_one_core": round(100 * rate * (cpu[True] - cpu[False]), 2),
    }


def main(model: str, seconds: float = 45, log_format: str = "text") -> None:
    """Print the share of throughput that the log takes. Each of two workloads runs for --seconds."""
    command = [sys.executable, "-c", _SWITCHABLE_SERVER, "serve", model, "--port", "0"]
    command += ["--cache-tokens", "8192", "--log-format", log_format]
    with TemporaryFile("a+") as log:
        with child_process(command, stdout=subprocess.PIPE, stderr=log) as server:
            url = read_url(server)
            figures = {
                name: asyncio.run(_measure(url, server.pid, *workload, seconds))
                for name, workload in _WORKLOADS.items()
            }
        log.seek(0)
        lines = sum("/v1/completions" in line for line in log)
    if lines != (expected := sum(each["logged_requests"] for each in figures.values())):
        raise BenchError(f"the log has {lines} lines for {expected} requests")
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    typer.run(main)
