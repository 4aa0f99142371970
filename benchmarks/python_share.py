"""How much of a CPU decode step is spent outside the C++ kernels: `python -m benchmarks.python_share MODEL`.

The engine's real loop runs here and sends its reports to another process, as it does in a server.
"""

import multiprocessing
import time
from array import array
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import typer

from trunkline.engine.assembly import assemble
from trunkline.engine.garbage import StepGarbageCollector
from trunkline.engine.worker import run_loop
from trunkline.kernels.cpu.handles import native
from trunkline.messages import Generated, Stop, Submit
from trunkline.records import Sampling
from trunkline.settings import Settings
from trunkline.sources.opening import open_source


def _send_requests(connection: Connection, users: int, prompt_tokens: int, sampling: Sampling) -> None:
    for user in range(users):
        connection.send(Submit(user, array("i", range(user, user + prompt_tokens)), sampling))
    while users:
        events = connection.recv().events
        users -= sum(isinstance(event, Generated) and event.finish_reason is not None for event in events)
    connection.send(Stop())


def _timed(call: Callable[..., None], spells: list[tuple[float, float]]) -> Callable[..., None]:
    def timed_call(*arguments: Any) -> None:
        started = time.perf_counter()
        call(*arguments)
        spells.append((started, time.perf_counter() - started))

    return timed_call


def main(
    model: str, users: int = 1, prompt_tokens: int = 512, output_tokens: int = 256, temperature: float = 0
) -> None:
    """Prints medians over the decode steps."""
    ours, theirs = multiprocessing.Pipe()
    arguments = theirs, users, prompt_tokens, Sampling(output_tokens, temperature)
    multiprocessing.Process(target=_send_requests, args=arguments, daemon=True).start()
    engine, info = assemble(Settings(model=model, device="cpu"), open_source(model))
    forwards: list[tuple[float, float]] = []
    samplings: list[tuple[float, float]] = []
    native.Program.run = _timed(native.Program.run, forwards)
    native.Variant.sample = _timed(native.Variant.sample, samplings)
    run_loop(engine, ours, StepGarbageCollector())

    count = output_tokens // 2  # the last steps, in which no prompt is left
    forwards, samplings = forwards[-count:], samplings[-count:]
    steps = [later - earlier for (earlier, _), (later, _) in pairwise(forwards)]
    python = [
        step - forward[1] - sampling[1]
        for step, forward, sampling in zip(steps, forwards, samplings, strict=False)
    ]
    step_ms, python_ms = 1000 * median(steps), 1000 * median(python)
    print(
        f"{info.backend}: a step takes {step_ms:.2f} ms, "
        f"and Python {python_ms:.3f} ms ({python_ms / step_ms:.1%})"
    )


if __name__ == "__main__":
    typer.run(main)
