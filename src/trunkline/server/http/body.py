"""Reads a request's JSON body, within limits, and without holding up the streams."""

import contextlib
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from trunkline.errors import RequestError, TrunklineError
from trunkline.server.http.json_reader import JsonDocument
from trunkline.server.http.thread_pool import FairThreadPool

MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 512 * 2**20  # of one tenant's bodies that are arriving, or waiting to be tokenized
_LARGE_BYTES = 2**20  # tokenizing takes hundreds of times a text's size, so these take turns
_INLINE_BYTES = 2048  # tokenized in about a millisecond
_INLINE_STRINGS_AND_LISTS = 64  # each may be a prompt
# However short, a chat runs a template and a schema is compiled. Any key may be spelled with escapes.
_MAY_BE_SLOW = re.compile(rb'(?:messages|input|schema|parameters)"|\\u00[67]')
_MAY_HAVE_GRAMMAR = re.compile(rb'(?:[_"]format|"strict|"tool_choice)"')

_T = TypeVar("_T")


class BodyReader:
    def __init__(self) -> None:
        self._held_bytes: Counter[str] = Counter()
        self._lanes = FairThreadPool()

    async def read(self, http: Request, tenant: str, translate: Callable[[Any], _T]) -> _T:
        """Gives the parsed body to `translate`: on another thread, if that could take long."""
        if http.headers.get("content-encoding", "identity").lower() != "identity":
            raise RequestError("Content-Encoding is not supported: send the body uncompressed")
        async with self.receive(http, tenant) as body:
            if _is_quick(body):
                return _translate(body, translate)
            work, is_huge = partial(_translate, body, translate), len(body) > _LARGE_BYTES
            return await self._lanes.run(work, tenant, None if is_huge else _kind_of(body), is_huge=is_huge)

    @contextlib.asynccontextmanager
    async def receive(self, http: Request, tenant: str) -> AsyncIterator[bytearray]:
        """The body as it came. It counts toward the tenant's limit until the block ends."""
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


def _kind_of(body: bytearray) -> tuple[int, bool]:
    """Bodies of one kind take about as long: their sizes are within eight times each other."""
    return (len(body) // _INLINE_BYTES).bit_length() // 3, bool(_MAY_HAVE_GRAMMAR.search(body))


def _translate(body: bytearray, translate: Callable[[Any], _T]) -> _T:
    document = JsonDocument(body)
    try:
        return translate(document.parse())
    except (TrunklineError, HTTPException) as error:
        # Its frames would hold the parsed body, and let go of it all at once on the event loop.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        raise
    finally:
        document.free()
