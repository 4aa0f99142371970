"""`trunkline train-eagle`."""

import ctypes
import json
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from trunkline.errors import StartupError
from trunkline.frontend.flags import make_settings
from trunkline.settings import FLAGS, Settings, parse_size

_MAX_MINUTES = 100_000
_MIN_DATA_BYTES = 2**20
_LOG_SECONDS = 30


def train_eagle(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=FLAGS["model"].help)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier run's to continue.")],
    minutes: Annotated[float, typer.Option(metavar="N", help="For everything, generation included.")] = 40,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text lines or JSON Lines. Default: the model's own.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_FOLDER", help=FLAGS["tokenizer"].help)
    ] = None,
    data_size: Annotated[str, typer.Option(metavar="SIZE", help="The most that samples take.")] = "16GiB",
    device: Annotated[
        str, typer.Option(metavar="|".join(FLAGS["device"].choices), help="Where it runs.")
    ] = Settings.device,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: the usable cores.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Train an EAGLE-3 head for --speculate eagle3, on text that the model writes."""
    started = time.monotonic()
    if not 0 < minutes <= _MAX_MINUTES:
        raise StartupError(f"--minutes must be above 0 and at most {_MAX_MINUTES:,}, not {minutes:g}")
    if (data_bytes := parse_size(data_size)) < _MIN_DATA_BYTES:
        raise StartupError(f"--data-size must be at least 1MiB, not {data_size}")
    settings = make_settings(model, tokenizer=tokenizer, device=device, threads=threads)
    out = out.expanduser()
    _tune_process()
    from trunkline.training.report import REPORTED_STEPS
    from trunkline.training.run import TrainingJob, train

    with _progress(minutes * 60) as show:
        job = TrainingJob(settings, out, minutes * 60, prompts, data_bytes, started, _pause_on_signal(), show)
        outcome = train(job)
    if outcome is None:
        typer.echo("Paused. Run the same command to continue.", err=True)
        raise typer.Exit(130)
    if as_json:
        print(json.dumps(asdict(outcome), indent=2))
        return
    held_out = outcome.held_out
    serve = ["trunkline", "serve", model, "--speculate", "eagle3", "--draft-model", str(out)]
    typer.echo(
        f"In {outcome.minutes:.1f} minutes: generated {outcome.generated_tokens:,} tokens, "
        f"and trained on {outcome.trained_tokens:,}.\n"
        f"Greedy replies to {held_out.prompts} held-out prompts, {held_out.tokens:,} tokens:\n"
        f"  accuracy of each step: {', '.join(f'{share:.1%}' for share in held_out.accuracy)}\n"
        f"  acceptance length with {REPORTED_STEPS} steps: {held_out.acceptance_length:.2f}\n"
        f"To use it: {shlex.join(serve)}"
    )


def _tune_process() -> None:
    """Runs before torch loads. Its idle threads must not spin, as they share cores with our kernels'."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # glibc hands each large tensor back to the system, and faulting the next one in costs a third of a step.
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def _pause_on_signal() -> Event:
    stop = Event()

    def pause(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once

    signal.signal(signal.SIGINT, pause)
    signal.signal(signal.SIGTERM, pause)
    return stop


@contextmanager
def _progress(seconds: float) -> Iterator[Callable[[float, str], None]]:
    """A bar on a terminal, and elsewhere a line now and then."""
    from rich.console import Console
    from rich.progress import Progress

    console, logged = Console(stderr=True), -_LOG_SECONDS * 1.0
    bar = Progress(console=console, refresh_per_second=1, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("Loading", total=seconds)

        def show(spent: float, activity: str) -> None:
            nonlocal logged
            bar.update(task, completed=spent, description=activity)
            if not console.is_terminal and spent >= logged + _LOG_SECONDS:
                logged = spent
                typer.echo(f"[{spent / 60:.1f} of {seconds / 60:g} min] {activity}", err=True)

        yield show
