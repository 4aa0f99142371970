"""Runs work on a thread of its own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def in_background(work: Callable[[], _T]) -> Future[_T]:
    """On a daemon thread, where an executor would make Ctrl-C wait for the work. It cannot be cancelled."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # a panic in a Rust library is not an `Exception`
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def in_daemon_thread(work: Callable[[], _T]) -> _T:
    """As `asyncio.to_thread`, for work that an exit must not wait for, such as a download."""
    return await asyncio.wrap_future(in_background(work))
