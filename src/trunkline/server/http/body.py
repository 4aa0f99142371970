"""Reads a request's JSON body within limits, and runs slow work on it off the event loop."""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from trunkline.errors import RequestError, TrunklineError
from trunkline.server.http.json_reader import PIECE_BYTES, JsonDocument

MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 512 * 2**20  # of one tenant's bodies that are arriving, or waiting to be tokenized
_HUGE_BYTES = 2**20  # tokenizing takes hundreds of times a text's size in memory
_INLINE_BYTES = 2048  # tokenized in about a millisecond
_INLINE_STRINGS_AND_LISTS = 64  # each may be a prompt
# Even a short chat runs a template, and a short grammar is compiled. A key may be spelled with escapes.
_GRAMMAR_KEYS = rb'[_"](?:format|strict|choice|json|json_schema|regex|grammar|ebnf)"'
_MAY_BE_SLOW = re.compile(rb'(?:messages|input|schema|parameters)"|\\u00[67]|' + _GRAMMAR_KEYS)
_MAY_HAVE_GRAMMAR = re.compile(_GRAMMAR_KEYS)
_THREADS_PER_QUEUE = 2  # more would only take the model's cores

_T = TypeVar("_T")


class BodyReader:
    """Slow bodies wait for a thread in queues by tenant and by cost, so that none delays a cheaper one."""

    def __init__(self) -> None:
        self._held_bytes: Counter[str] = Counter()
        self._threads = ThreadPoolExecutor(256, "trunkline-bodies")  # they are started only when needed
        self._queues: dict[Hashable, asyncio.Semaphore] = {}

    async def read(
        self,
        http: Request,
        tenant: str,
        handle: Callable[[Any], _T],
        await_model: Callable[[str | None], Awaitable[object]] | None = None,
    ) -> _T:
        """Gives the parsed body to `handle`: on a worker thread, if that could take long.

        `await_model` first gets the body's `model`. While it waits, the body takes no thread and stays bytes.
        """
        if http.headers.get("content-encoding", "identity").lower() != "identity":
            raise RequestError("Content-Encoding is not supported: send the body uncompressed")
        async with self.receive(http, tenant) as body:
            if await_model:
                await await_model(await self._find_model(body, tenant))
            work = partial(_parse_and_handle, body, handle)
            return work() if _is_quick(body) else await self._queue(work, body, tenant)

    async def _find_model(self, body: bytearray, tenant: str) -> str | None:
        def find() -> str | None:
            return _parse_and_handle(body.copy(), _model_in)  # a copy, since parsing mends lone surrogates

        return find() if len(body) <= PIECE_BYTES else await self._queue(find, body, tenant)

    async def _queue(self, work: Callable[[], _T], body: bytearray, tenant: str) -> _T:
        async with contextlib.AsyncExitStack() as held:
            for key, width in _queues_for(body, tenant).items():
                await held.enter_async_context(self._queues.setdefault(key, asyncio.Semaphore(width)))
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    @contextlib.asynccontextmanager
    async def receive(self, http: Request, tenant: str) -> AsyncIterator[bytearray]:
        """Yields the raw body, which counts toward the tenant's limit until the `with` block ends."""
        _check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for chunk in http.stream():
                body += chunk
                self._held_bytes[tenant] += len(chunk)
                _check_size(len(body))
                if self._held_bytes[tenant] > MAX_HELD_BYTES:
                    message = f"over {MAX_HELD_BYTES >> 20} MiB of request bodies are waiting to be read"
                    raise HTTPException(429, message, {"Retry-After": "1"})
            yield body
        except ClientDisconnect:
            raise RequestError("the body was cut short") from None
        finally:
            self._held_bytes[tenant] -= len(body)
            body.clear()  # an error's traceback would keep it until the next full collection


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def _is_quick(body: bytearray) -> bool:
    return (
        len(body) <= _INLINE_BYTES
        and body.count(b'"') // 2 + body.count(b"[") <= _INLINE_STRINGS_AND_LISTS
        and not _MAY_BE_SLOW.search(body)
    )


def _queues_for(body: bytearray, tenant: str) -> dict[Hashable, int]:
    """Returns the queues that a body must pass in turn, and how many bodies each lets through at once."""
    if len(body) > _HUGE_BYTES:  # memory limits these across all tenants, and no tenant may take every thread
        return {(tenant, "huge"): 1, "huge": _THREADS_PER_QUEUE}
    size_class = (len(body) // _INLINE_BYTES).bit_length() // 3  # sizes within eight times each other
    return {(tenant, size_class, bool(_MAY_HAVE_GRAMMAR.search(body))): _THREADS_PER_QUEUE}


def _model_in(body: Any) -> str | None:
    """A `model` of the wrong type is left for the route to refuse."""
    return model if isinstance(body, dict) and isinstance(model := body.get("model"), str) else None


def _parse_and_handle(body: bytearray, handle: Callable[[Any], _T]) -> _T:
    document = JsonDocument(body)
    try:
        return handle(document.parse())
    except (TrunklineError, HTTPException) as error:
        # The traceback's frames would keep the parsed body, and free it all at once on the event loop.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        raise
    finally:
        document.free()
