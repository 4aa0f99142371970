"""Tells how far a run has come: with a bar on a terminal, and otherwise with a line now and then."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import TypeAlias

import rich.progress
from rich.console import Console

logger = logging.getLogger(__name__)

LINE_SECONDS = 10.0
_Reach: TypeAlias = Callable[[int], None]  # takes how much of a stage is complete


@dataclass
class Tally:
    lines: int = 0  # in the input, without the blank ones
    done: int = 0  # by this run
    failed: int = 0
    skipped: int = 0  # since an earlier run has answered them
    computed_tokens: int = 0  # of prompts
    reused_tokens: int = 0
    output_tokens: int = 0

    @property
    def left(self) -> int:
        return self.lines - self.done - self.failed - self.skipped

    def log(self) -> None:
        level = logging.WARNING if self.failed or self.left else logging.INFO
        left = {"left": self.left} if self.left else {}
        logger.log(level, "the batch has ended", extra={"fields": asdict(self) | left})


class Progress:
    def __init__(self, *, shows_bar: bool) -> None:
        self._shows_bar = shows_bar

    def stage(self, name: str, total: int, unit: str) -> AbstractContextManager[_Reach]:
        return (_bar if self._shows_bar else _lines)(name, total, unit)


@contextmanager
def _bar(name: str, total: int, unit: str) -> Iterator[_Reach]:
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    with rich.progress.Progress(*columns, unit, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(name, total=total)
        yield lambda completed: bar.update(task, completed=completed)


@contextmanager
def _lines(name: str, total: int, unit: str) -> Iterator[_Reach]:
    started = logged = time.monotonic()

    def reach(completed: int) -> None:
        nonlocal logged
        if (now := time.monotonic()) - logged < LINE_SECONDS:
            return
        logged, left = now, ""
        if completed:
            left = f", about {timedelta(seconds=round((now - started) * (total / completed - 1)))} left"
        logger.info("%s: %d of %d %s%s", name, completed, total, unit, left)

    yield reach
