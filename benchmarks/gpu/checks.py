"""Runs the tests that need a card."""

import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu.table import Figures
from trunkline.bench.client import BenchError
from trunkline.runner.machine import available_cores

_MOST_PROCESSES = 12


def run(_model: Path) -> Figures:
    """Dealt out to several processes, since most of the tests' time goes to compiling."""
    collected = _pytest(["--collect-only", "tests/gpu"])
    tests = [line for line in collected.stdout.splitlines() if "::" in line]
    if collected.returncode or not tests:
        print(collected.stdout, flush=True)
        raise BenchError("cannot collect tests/gpu: run from the root of a checkout, with pytest installed")
    processes = min(available_cores(), _MOST_PROCESSES, len(tests))
    shares = [tests[first::processes] for first in range(processes)]
    with ThreadPoolExecutor(processes) as threads:
        runs = list(threads.map(_run_share, shares))
    if any(share.returncode for share in runs):
        raise BenchError("some tests fail: see the output")
    outcomes = Counter[str]()
    for share in runs:
        for count, kind in re.findall(r"(\d+) (passed|skipped)", share.stdout):
            outcomes[kind] += int(count)
    return {"checks": f"{outcomes['passed']} pass, {outcomes['skipped']} skipped"}


def _run_share(tests: list[str]) -> subprocess.CompletedProcess[str]:
    share = _pytest(["--tb=short", "--timeout=120", *tests])
    print(share.stdout, flush=True)
    return share


def _pytest(arguments: list[str]) -> subprocess.CompletedProcess[str]:
    command, one_thread = [sys.executable, "-m", "pytest", "-q", *arguments], {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | one_thread)
