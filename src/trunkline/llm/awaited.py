"""`AsyncLLM`, whose calls are awaited."""

import asyncio
import contextvars
import os
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, Generic, Literal, Self, TypeVar, overload

from trunkline.background import in_background
from trunkline.engine.client import EngineClient
from trunkline.errors import EngineError
from trunkline.frontend.generation import Generation
from trunkline.llm.arguments import (
    Batch,
    Format,
    Item,
    ItemOptions,
    Messages,
    ModelPath,
    Prompt,
    read_one,
    read_settings,
    takes_flags,
)
from trunkline.llm.calls import BatchCall, Call, Delta, PinCall, StreamCall, Update
from trunkline.llm.core import CLOSED, Core, check_owner
from trunkline.llm.replies import Parsed, Piece, Reply
from trunkline.records import Keep
from trunkline.settings import Settings

_T = TypeVar("_T")
_WORKERS = 4  # threads that tokenize and parse. None of them waits for the engine.


class _AsyncCore:
    """A `Core` that starts, works and stops on other threads. It belongs to no one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._owner_pid = os.getpid()
        self._engine = EngineClient()
        self._starting = in_background(partial(Core, settings, self._engine))
        self._closing: Future[None] | None = None
        # Not the loop's own executor, where a long prompt would hold up the application's DNS look-ups.
        self._workers = ThreadPoolExecutor(_WORKERS, "trunkline-worker")

    async def started(self) -> Core:
        check_owner(self._owner_pid)
        if not (self._starting.done() or self._closing):
            with suppress(Exception):  # it is raised below, unless closing has caused it
                await asyncio.wrap_future(self._starting)
        if self._closing:
            raise EngineError(CLOSED)
        return self._starting.result()

    async def run(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Calls `work(core, *arguments)` on a worker."""
        core = await self.started()
        context = contextvars.copy_context()  # for the caller's validators
        return await asyncio.wrap_future(self._workers.submit(context.run, work, core, *arguments))

    def begin_closing(self) -> Future[None]:
        if self._closing is None:
            if not self._starting.done():
                self._engine.process.kill()
            self._closing = in_background(self._close)
        return self._closing

    async def close(self) -> None:
        if os.getpid() == self._owner_pid:
            await asyncio.wrap_future(self.begin_closing())

    def _close(self) -> None:
        if self._starting.exception() is None:
            self._starting.result().close()
        self._workers.shutdown(wait=False)


class _Inbox(Generic[_T]):
    """A queue that any thread may post to, and that one task reads."""

    def __init__(self) -> None:
        self._items: deque[_T] = deque()
        self._posted = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def post(self, item: _T) -> None:
        self._items.append(item)
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed, and nobody waits
                self._loop.call_soon_threadsafe(self._posted.set)

    async def get(self) -> _T:
        self._loop = asyncio.get_running_loop()
        while not self._items:
            await self._posted.wait()
            self._posted.clear()
        return self._items.popleft()


class AsyncStream(AsyncIterator[Piece[Parsed]]):
    """A reply's pieces. Its first step sends the request, and closing or dropping it cancels that."""

    def __init__(self, core: _AsyncCore, item: Item) -> None:
        self._core = core
        self._updates = _Inbox[Update]()
        self._call = StreamCall(item, self._updates.post)
        self._has_started = False
        weakref.finalize(self, self._call.close)

    async def __anext__(self) -> Piece[Parsed]:
        with self._call.closed_on_error():
            if not self._call.is_closed and (piece := await self._next_piece()):
                return piece
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancels the request."""
        self._call.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _next_piece(self) -> Piece[Parsed] | None:
        if not self._has_started:
            self._has_started = True
            await self._core.run(self._call.start)
        update = await self._updates.get()
        if isinstance(update, Delta) and update.is_last:  # the whole reply is made, and perhaps validated
            return await self._core.run(self._call.receive, update)
        return self._call.receive(await self._core.started(), update)


@takes_flags
class AsyncLLM:
    """`LLM` for asyncio: the same calls, awaited. Cancelling a task cancels its requests.

    The model loads in the background, and calls wait for it. So do `async with` and `await AsyncLLM(...)`.
    """

    def __init__(self, model: ModelPath | None = None, **settings: Any) -> None:
        self._core = _AsyncCore(read_settings(model, settings))

    @overload
    async def generate(
        self,
        prompts: Prompt,
        *,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed]: ...
    @overload
    async def generate(
        self,
        prompts: Prompt,
        *,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed] | Exception: ...
    @overload
    async def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed]]: ...
    @overload
    async def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed] | Exception]: ...
    async def generate(
        self,
        prompts: Any,
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool = False,
        **shared: Any,
    ) -> Any:
        """As `LLM.generate`."""
        batch = Batch(prompts, shared, options, are_chats=False)
        return await self._run(BatchCall(batch, progress=progress, return_exceptions=return_exceptions))

    @overload
    async def chat(
        self,
        messages: Messages,
        *,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed]: ...
    @overload
    async def chat(
        self,
        messages: Messages,
        *,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed] | Exception: ...
    @overload
    async def chat(
        self,
        messages: Sequence[Messages],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed]]: ...
    @overload
    async def chat(
        self,
        messages: Sequence[Messages],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed] | Exception]: ...
    async def chat(
        self,
        messages: Any,
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool = False,
        **shared: Any,
    ) -> Any:
        """As `LLM.chat`."""
        batch = Batch(messages, shared, options, are_chats=True)
        return await self._run(BatchCall(batch, progress=progress, return_exceptions=return_exceptions))

    def stream(
        self, prompt: Prompt | Messages, *, response_format: Format[Parsed] = None, **options: Any
    ) -> AsyncStream[Parsed]:
        """As `LLM.stream`, for `async for`. What only tokenizing can show is raised by the first step."""
        return AsyncStream(self._core, read_one(prompt, {**options, "response_format": response_format}))

    async def tokenize(self, prompt: Prompt | Messages, **options: Any) -> list[int]:
        """As `LLM.tokenize`."""
        return await self._core.run(Core.tokenize, prompt, options)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """As `LLM.detokenize`."""
        return await self._core.run(Core.detokenize, token_ids, skip_special_tokens)

    async def pin(
        self,
        name: str,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        ttl: float | str | None = None,
        keep: Keep = "device",
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """As `LLM.pin`."""
        tokens: int = await self._run(PinCall(dict(locals())))
        return tokens

    async def unpin(self, name: str, *, all_models: bool = False) -> bool:
        """As `LLM.unpin`."""
        core = await self._core.started()
        return bool((await asyncio.wrap_future(core.unpin(name, all_models))).pins)

    async def unpin_all(self, *, all_models: bool = False) -> None:
        """As `LLM.unpin_all`."""
        core = await self._core.started()
        await asyncio.wrap_future(core.unpin_all(all_models))

    async def pins(self) -> dict[str, int]:
        """As `LLM.pins`."""
        return (await self._core.started()).pins()

    async def flush(self) -> None:
        """As `LLM.flush`."""
        await asyncio.wrap_future(await self._core.run(Core.flush))

    async def close(self) -> None:
        """As `LLM.close`. If this is cancelled, the engine still stops."""
        await self._core.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._core.started()
        except asyncio.CancelledError:  # nobody will get to close it
            self._core.begin_closing()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, call: Call) -> Any:
        ended = _Inbox[Generation]()
        with closing(call):
            await self._core.run(call.start, ended.post)
            while not call.is_done:
                await self._core.run(call.receive, await ended.get())
        return call.result
