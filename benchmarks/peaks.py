"""The most that this processor can do, which bounds any server on it: `python -m benchmarks.peaks`."""

import json
import time
from collections.abc import Callable
from statistics import median

import torch
import typer

from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.runner.machine import available_cores

_READ_BYTES = 2**30  # far more than any cache holds
_LOOP_REPEATS = 100_000
_RUNS = 31


def measure(threads: int) -> dict[str, float]:
    variant = next(iter(VARIANTS.values()))
    memory = CpuKernels(torch.float32, threads).empty_pool(1, _READ_BYTES // 4, 1).fill_(1)

    def read() -> float:
        variant.read_memory(memory.data_ptr(), _READ_BYTES)
        return _READ_BYTES

    works = {
        "billion_operations_per_second": lambda: variant.multiply_in_cache(_LOOP_REPEATS),
        "gigabytes_read_per_second": read,
    }
    return {name: round(median(_rate(work) for _ in range(_RUNS)) / 1e9, 1) for name, work in works.items()}


def _rate(work: Callable[[], float]) -> float:
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def main(threads: int = typer.Option(available_cores(), min=1)) -> None:
    """Print the median rates of the kernels' multiply-add loop within the cache, and of reading memory."""
    print(json.dumps(measure(threads)))


if __name__ == "__main__":
    typer.run(main)
