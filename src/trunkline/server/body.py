"""Reads a request's JSON body, within limits, and without holding up the streams."""

import asyncio
import codecs
import contextlib
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import pydantic_core
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from trunkline.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 512 * 2**20  # of one tenant's bodies that are arriving, or waiting to be tokenized
_MAX_CONTAINERS = 2**20  # parsed, a body of empty lists takes twenty times its size
_MAX_KEYS = 2**20  # no other thread runs while they are parsed
_LARGE_BYTES = 2**20  # tokenizing takes hundreds of times a text's size, so these take turns
_INLINE_BYTES = 2048  # tokenized in about a millisecond
_MAY_HOLD_SCHEMA = re.compile(rb'schema"|parameters"|\\u00[67]')  # a short one can be slow to check

_T = TypeVar("_T")


class BodyReader:
    def __init__(self) -> None:
        self._held_bytes: Counter[str] = Counter()
        self._turns = asyncio.Semaphore(2)

    async def read(self, http: Request, tenant: str, translate: Callable[[Any], _T]) -> _T:
        """Gives the parsed body to `translate`: on another thread, if that could take long."""
        async with self.receive(http, tenant) as body:
            if len(body) <= _INLINE_BYTES and not _MAY_HOLD_SCHEMA.search(body):
                return translate(_parse(body))
            async with self._turns if len(body) > _LARGE_BYTES else contextlib.nullcontext():
                return await asyncio.to_thread(lambda: translate(_parse(body)))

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


def _parse(body: bytearray) -> Any:
    if body.count(b"[") + body.count(b"{") > _MAX_CONTAINERS:
        raise RequestError(f"the body has more than {_MAX_CONTAINERS} opening brackets")
    if body.count(b'":') - body.count(b'\\":') > _MAX_KEYS:
        raise RequestError(f"the body has more than {_MAX_KEYS} keys")
    try:
        # Unlike the standard parser, this one refuses lone surrogates, and nesting that would overflow later.
        return pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
