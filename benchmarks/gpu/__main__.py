"""Runs the sections, each in a process of its own, and writes the table."""

import json
import multiprocessing
import os
import pkgutil
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import psutil
import torch
import typer

from benchmarks.gpu.table import LLAMA_8B, Figures, markdown
from trunkline.bench.client import BenchError


class Section(NamedTuple):
    function: str  # by name, since some take seconds to import
    most_seconds: int


SECTIONS = {
    "checks": Section("benchmarks.gpu.checks:run", 400),
    "card": Section("benchmarks.gpu.card:measure", 70),
    "runner": Section("benchmarks.gpu.runner:measure", 70),
    "requests": Section("benchmarks.gpu.serving:measure_requests", 100),
    "multiturn": Section("benchmarks.gpu.serving:measure_multiturn", 200),
}


def _run_apart(section: Section, model: Path) -> Figures:
    """Only a process's end gives the card all its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        pending = pool.submit(pkgutil.resolve_name(section.function), model)
        if not wait([pending], section.most_seconds).done:
            for process in (*worker.children(recursive=True), worker):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise BenchError(f"it had not ended after {section.most_seconds} s")
        figures: Figures = pending.result()
    return figures


def main(
    out: Annotated[Path, typer.Option(help="The folder for gpu.md and gpu.json.")],
    section: Annotated[
        list[str] | None, typer.Option(help=f"Repeatable: {', '.join(SECTIONS)}. Default: all.")
    ] = None,
) -> None:
    """Check the CUDA path, and measure it at Llama-3.1-8B's shape. A failed section stops no other."""
    if unknown := set(section or ()) - SECTIONS.keys():
        raise typer.BadParameter(
            f"{min(unknown)!r} is not one of {', '.join(SECTIONS)}", param_hint="--section"
        )
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device, and none is available")
    out.mkdir(parents=True, exist_ok=True)
    figures: Figures = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    figures |= {"errors": {}, "section_seconds": {}}
    with TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(LLAMA_8B))
        for name in section or SECTIONS:
            print(f"== {name}", flush=True)
            started = time.monotonic()
            try:
                figures |= _run_apart(SECTIONS[name], Path(model))
            except Exception as error:
                traceback.print_exc()
                figures["errors"][name] = str(error).partition("\n")[0] or repr(error)
            figures["section_seconds"][name] = round(time.monotonic() - started)
            (out / "gpu.json").write_text(json.dumps(figures, indent=1) + "\n")
            (out / "gpu.md").write_text(markdown(figures))
    print(markdown(figures))
    sys.exit(bool(figures["errors"]))


if __name__ == "__main__":
    typer.run(main)
