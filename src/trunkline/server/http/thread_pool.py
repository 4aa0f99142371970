"""Runs slow work on threads, so that it waits only for its own tenant's work of the same kind."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import TypeVar

_T = TypeVar("_T")

_AT_ONCE = 2  # in a lane; more would only take the model's cores
_MAX_THREADS = 256  # they are started only as they are needed


class FairThreadPool:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "trunkline-bodies")
        self._lanes: defaultdict[Hashable, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_AT_ONCE)
        )
        self._tenants_huge: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._all_huge = asyncio.Semaphore(_AT_ONCE)

    async def run(self, work: Callable[[], _T], tenant: str, kind: Hashable, *, is_huge: bool) -> _T:
        """Huge work takes much memory, so it is limited across tenants too, and none may have all of that."""
        turns = [self._tenants_huge[tenant], self._all_huge] if is_huge else [self._lanes[tenant, kind]]
        async with AsyncExitStack() as held:
            for turn in turns:
                await held.enter_async_context(turn)
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
