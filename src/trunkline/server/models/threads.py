"""Runs a model's slow start on a thread that does not hold up the server's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


async def in_daemon_thread(work: Callable[[], _T]) -> _T:
    """Python waits for `asyncio.to_thread`'s threads at exit, and a download may take an hour."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="trunkline-model", daemon=True).start()
    return await asyncio.wrap_future(outcome)
