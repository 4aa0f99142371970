"""Runs every check and benchmark that needs a GPU, and writes the table: `python -m trunkline.bench.gpu`."""

import json
import multiprocessing
import pkgutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer

from trunkline.bench.client import BenchError
from trunkline.bench.gpu_table import LLAMA_8B, Figures, markdown

# By name, since each is imported only in the process that runs it.
SECTIONS = {
    "checks": "trunkline.bench.gpu:run_checks",
    "card": "trunkline.bench.gpu_card:measure",
    "runner": "trunkline.bench.gpu_runner:measure",
    "requests": "trunkline.bench.gpu_serving:measure_requests",
    "multiturn": "trunkline.bench.gpu_serving:measure_multiturn",
}


def run_checks(_model: Path) -> Figures:
    """Each test file in its own process, since most of their time goes to compiling."""
    files = sorted(Path("tests/gpu").glob("test_*.py"))
    if not files:
        raise BenchError("tests/gpu is not here: run from the root of a checkout")

    def run(file: Path) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(file)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    with ThreadPoolExecutor(len(files)) as threads:
        runs = dict(zip(files, threads.map(run, files), strict=True))
    for file, done in runs.items():
        print(f"{file}\n{done.stdout}")
    if failed := [str(file) for file, done in runs.items() if done.returncode]:
        raise BenchError(f"tests fail in {', '.join(failed)}")
    return {"checks": "all pass"}


def _run_apart(section: str, model: Path) -> Figures:
    """Only a process's end gives the card all its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures: Figures = process.submit(pkgutil.resolve_name(SECTIONS[section]), model).result()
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
                figures |= _run_apart(name, Path(model))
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
