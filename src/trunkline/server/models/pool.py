"""Decides which models are in memory. Each is loaded at its first use, and an idle one makes room for it."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from trunkline.errors import EngineError, ModelLoadError, NoRoomError
from trunkline.records import MemoryShare
from trunkline.server.models.backoff import LoadBackoff
from trunkline.server.models.loadable import Loadable

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Stay:
    """One period of a model in memory, from the request that asks for it until it is unloaded."""

    model: Loadable
    loading: asyncio.Task[None] | None = None  # None for a model that was started before the pool
    failure: ModelLoadError | None = None
    holders: int = 0  # requests, with those that wait for `loading`
    last_used: float = -math.inf
    is_idle: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_loading(self) -> bool:
        return self.loading is not None and not self.loading.done()


class ModelPool:
    """Models load one at a time, in the order in which they were asked for.

    A busy model that must make room takes no new requests: those wait for its next stay. So nobody starves.
    """

    def __init__(
        self,
        first: Loadable,
        max_loaded: int,
        free_bytes: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`first` is running already."""
        self.loads = Counter([first.settings.model_name])  # by name
        self._max_loaded = max_loaded
        self._free_bytes = free_bytes
        self._clock = clock
        self._in_memory = [_Stay(first)]
        self._open = {first: self._in_memory[0]}  # the stays that a new request joins
        self._backoffs: dict[Loadable, LoadBackoff] = {}
        self._queue = asyncio.Lock()
        self._starting_or_stopping = asyncio.Lock()
        self.closed_because: str | None = None

    def is_ready(self, model: Loadable) -> bool:
        """Whether `hold` would return at once."""
        return (stay := self._open.get(model)) is not None and not stay.is_loading and model.is_running

    async def hold(self, model: Loadable) -> Callable[[], None]:
        """Loads the model if need be, or raises `ModelLoadError`. It stays until the result is called."""
        stay = self._stay_of(model)
        stay.holders += 1
        stay.is_idle.clear()
        try:
            if stay.loading and stay.is_loading:
                await asyncio.wait([stay.loading])  # which a caller that gives up does not cancel
                if stay.loading.cancelled():
                    raise EngineError(self.closed_because)
                if stay.failure:
                    raise stay.failure
        except BaseException:
            self._release(stay)
            raise
        return partial(self._release, stay)

    @asynccontextmanager
    async def standing_still(self) -> AsyncIterator[None]:
        """No model starts or stops in this block, so each one's stored state has an engine or is idle."""
        async with self._starting_or_stopping:
            yield

    def close(self, reason: str) -> None:
        """Fails the requests that wait for a model. The caller stops the processes."""
        self.closed_because = self.closed_because or reason
        for stay in self._open.values():
            if stay.loading:
                stay.loading.cancel()

    def _release(self, stay: _Stay) -> None:
        stay.holders -= 1
        stay.last_used = self._clock()
        if not stay.holders:
            stay.is_idle.set()

    def _stay_of(self, model: Loadable) -> _Stay:
        if self.closed_because:
            raise EngineError(self.closed_because)
        stay = self._open.get(model)
        if stay is None or not (stay.is_loading or self.is_ready(model)):
            stay = self._open[model] = _Stay(model)
            stay.loading = asyncio.create_task(self._load(stay))
        return stay

    async def _load(self, stay: _Stay) -> None:
        model, name = stay.model, stay.model.settings.model_name
        try:
            with self._backoffs.setdefault(model, LoadBackoff(name, self._clock)).attempt():
                needed_bytes = await model.fetch()  # outside the queue, since a download holds up nobody
                async with self._queue:
                    started_at = self._clock()
                    await self._make_room(needed_bytes)
                    await self._start(stay)
        except ModelLoadError as failure:
            stay.failure = failure
            del self._open[model]
            return
        self.loads[name] += 1
        logger.info("loaded the model %r in %.1f s", name, self._clock() - started_at)

    async def _make_room(self, needed_bytes: int) -> None:
        for dead in [stay for stay in self._in_memory if not stay.model.is_running]:
            await self._unload(dead)
        # With no other model left it is tried anyway: `needed_bytes` is only an estimate.
        while self._in_memory and (
            len(self._in_memory) >= self._max_loaded
            or self._free_bytes() - self._promised_bytes() < needed_bytes
        ):
            await self._unload(self._least_wanted())

    async def _start(self, stay: _Stay) -> None:
        while True:
            others = bool(self._in_memory)
            share = MemoryShare(self._max_loaded, others, self._promised_bytes())
            try:
                async with self._starting_or_stopping:
                    await stay.model.start(share)
                    return self._in_memory.append(stay)
            except NoRoomError:
                if not others:
                    raise
            await self._unload(self._least_wanted())

    def _least_wanted(self) -> _Stay:
        return min(self._in_memory, key=lambda stay: (stay.holders, stay.last_used))

    async def _unload(self, stay: _Stay) -> None:
        if self._open.get(stay.model) is stay:
            del self._open[stay.model]
        if stay.holders and stay.model.is_running:
            await stay.is_idle.wait()
        logger.info("unloading the model %r", stay.model.settings.model_name)
        async with self._starting_or_stopping:
            await stay.model.stop()
            self._in_memory.remove(stay)

    def _promised_bytes(self) -> int:
        return sum(stay.model.promised_bytes() for stay in self._in_memory)
