"""How the engine's bookkeeping grows: each cost at a usual size and at ten times it, with no model."""

import json
import multiprocessing
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Annotated, NamedTuple

import typer
from rich.console import Console

from benchmarks.growth import disk, pins, tree
from benchmarks.growth.rig import Rig, seconds
from trunkline.bench.report import format_number, make_table
from trunkline.kernels.cpu.backend import CpuKernels
from trunkline.messages import Abort
from trunkline.plan import MAX_RUNNING, StateNeeds
from trunkline.runner.layout import lay_out

_STEPS = 256  # that a step's cost is the mean of
_STATES = StateNeeds(MAX_RUNNING, checkpoint_tokens=1644, interval=2048)  # Qwen3.5-0.8B's


def long_prompt(tokens: int) -> dict[str, float]:
    rig, stateful = Rig(2 * tokens), Rig(4 * tokens, states=_STATES)
    prompt = rig.text(tokens)
    rig.serve(rig.text(64))  # the first request pays for what Python and numpy leave until first use
    cold, hit = rig.serve(prompt), rig.serve(prompt)
    rig.engine.handle(rig.request(prompt, 2 * _STEPS))
    rig.step()
    figures = {
        "cold": sum(cold),
        "cold, its longest step": max(cold),
        "cold, with checkpoints": sum(stateful.serve(prompt)),
        "a hit": sum(hit),
        "a decoding step": rig.mean_step(_STEPS),
    }
    return {f"{name}, ms": 1000 * value for name, value in figures.items()}


def waiting(requests: int) -> dict[str, float]:
    """Sixteen requests decode, and the others wait for their memory."""
    rig = Rig(16 * 2000 + 16_000)
    for _ in range(16):
        rig.engine.handle(rig.request(rig.text(2000), 900))
    while rig.engine.stats().prefill_tokens < 16 * 2000:
        rig.step()
    queue = [rig.request(rig.text(16_000), 900) for _ in range(requests)]
    figures = {"submit": fmean(seconds(rig.engine.handle, submit) for submit in queue)}
    figures["a step"] = rig.mean_step(_STEPS)

    def churn() -> None:
        rig.engine.handle(Abort(queue[0].request_id))
        queue.append(rig.request(queue.pop(0).prompt, 900))
        rig.engine.handle(queue[-1])
        rig.step()

    figures["a step, a cancel and a submit"] = fmean(seconds(churn) for _ in range(_STEPS))
    assert rig.engine.stats().waiting == requests
    figures["cancel"] = fmean(seconds(rig.engine.handle, Abort(submit.request_id)) for submit in queue)
    return {f"{name}, ms": 1000 * value for name, value in figures.items()}


def decoding(requests: int) -> dict[str, float]:
    """Each samples, after 2,000 shared tokens and about 1,000 of its own, in a cache that is full."""
    plain = _decoding(requests)
    layout = partial(lay_out, block_keys=CpuKernels.attention_block_keys)
    figures = {
        "a step": plain.mean_step(_STEPS),
        "the runner's layout of it": fmean(seconds(layout, plain.model.spans) for _ in range(_STEPS)),
        "a step planned ahead, as on a GPU": _decoding(requests, lookahead=1).mean_step(_STEPS),
        "a step, with checkpoints": _decoding(requests, states=_STATES).mean_step(_STEPS),
    }
    return {f"{name}, ms": 1000 * value for name, value in figures.items()}


def _decoding(requests: int, lookahead: int = 0, states: StateNeeds | None = None) -> Rig:
    capacity = 4000 * requests + 10_000
    rig = Rig(capacity, "adaptive", lookahead, states)
    for _ in range(capacity // 1000):
        rig.serve(rig.text(1000))
    shared = rig.text(2000)
    for index in range(requests):
        rig.engine.handle(rig.request(shared + rig.text(900 + index % 200), 4000))
    while len(rig.model.spans) < requests or any(len(span.tokens) > 1 for span in rig.model.spans):
        rig.step()
    return rig


class Case(NamedTuple):
    name: str
    measure: Callable[[int], dict[str, float]]
    sizes: tuple[int, int]


CASES = (
    Case("Prompt tokens", long_prompt, (50_000, 500_000)),
    Case("Nodes, wide, adaptive", partial(tree.wide, eviction="adaptive"), (100_000, 1_000_000)),
    Case("Nodes, wide, LRU", partial(tree.wide, eviction="lru"), (100_000, 1_000_000)),
    Case("Nodes, deep, adaptive", tree.deep, (100_000, 1_000_000)),
    Case("Remembered requests", tree.remembered, (6_500, 65_000)),
    Case("Waiting requests", waiting, (100, 1000)),
    Case("Decoding requests", decoding, (26, 256)),
    Case("Segments on disk", disk.measure, (2000, 20_000)),
    Case("Segments on disk, flushed", disk.flush, (2000, 20_000)),
    Case("Pins kept on disk", disk.library, (500, 5000)),
    Case("Pinned tokens", partial(pins.measure, disk=False), (50_000, 500_000)),
    Case("Pinned tokens, with a disk", partial(pins.measure, disk=True), (50_000, 500_000)),
)


def main(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False) -> None:
    """Print what the engine's bookkeeping costs at a usual size and at ten times it."""
    table, rows = make_table("", "Usual", "Ten times", "Ratio"), []
    # A process for each measurement, so that none inherits another's heap.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, measure, sizes in CASES:
            typer.echo(f"{name}...", err=True)
            usual, large = (pool.apply(measure, (size,)) for size in sizes)
            table.add_row(name, *map(format_number, sizes), style="bold")
            for figure in usual:
                values, ratio = (usual[figure], large[figure]), large[figure] / usual[figure]
                rows.append(
                    {"case": name, "figure": figure, "sizes": sizes, "values": values, "ratio": ratio}
                )
                table.add_row(f"  {figure}", *map(format_number, values), f"{ratio:.1f}")
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console().print(table)


if __name__ == "__main__":
    typer.run(main)
