"""What the routes share, and how a route learns who is calling and with what."""

import asyncio
import codecs
import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, TypeVar

import pydantic_core
from fastapi import Depends, HTTPException, Request
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from trunkline.errors import RequestError
from trunkline.frontend.fields import Kind
from trunkline.frontend.read_ahead import ReadAhead
from trunkline.frontend.startup import Frontend
from trunkline.server.metrics import Metrics

MAX_BODY_BYTES = 32 * 2**20
_MAX_CONTAINERS = 2**20  # parsed, a body of empty lists takes twenty times its size
_INLINE_BODY_BYTES = 2048  # tokenized in about a millisecond
_MAY_HOLD_SCHEMA = re.compile(rb'schema"|parameters"|\\u00[67]')  # a short one can be slow to check

_T = TypeVar("_T")


def _digest(key: str, encoding: str) -> bytes:
    # Keys are looked up by their hash, so that the time that a look-up takes says nothing about them.
    return hashlib.sha256(key.strip().encode(encoding)).digest()


class Service:
    def __init__(self, frontend: Frontend) -> None:
        settings = frontend.settings
        self.frontend = frontend
        self.metrics = Metrics(frontend)
        self.read_ahead = ReadAhead(frontend.preparer, frontend.router)
        self.model_name = settings.served_model_name or settings.model
        self.started_at = int(time.time())
        self._tenants = {_digest(key, "utf-8"): tenant for key, tenant in settings.tenant_by_key().items()}

    def find_tenant(self, *keys: str | None) -> str:
        if not self._tenants:
            return ""
        for key in keys:
            if key and (tenant := self._tenants.get(_digest(key, "latin-1"))):  # the header's own bytes
                return tenant
        problem = "the API key is not valid" if any(keys) else "an API key is required"
        advice = "send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise HTTPException(401, f"{problem}: {advice}", {"WWW-Authenticate": "Bearer"})

    def check_queue(self, tenant: str, prompts: int) -> None:
        limit = self.frontend.settings.max_queue
        if prompts > limit:
            raise RequestError(f"{prompts} prompts can never fit a queue of {limit} (--max-queue)", "prompt")
        if self.frontend.router.waiting_by_tenant[tenant] + prompts > limit:
            raise HTTPException(429, f"the queue of {limit} waiting requests is full", {"Retry-After": "1"})


@dataclass(frozen=True)
class Call:
    """An authorized HTTP request."""

    service: Service
    tenant: str
    http: Request
    arrival_time: float = field(default_factory=time.monotonic)

    async def translate(self, read: Callable[[Any], _T]) -> _T:
        """Gives the JSON body to `read`: on another thread, if it could hold up streams."""
        body = await self._read_body()
        if len(body) <= _INLINE_BODY_BYTES and not _MAY_HOLD_SCHEMA.search(body):
            return read(_parse(body))
        return await asyncio.to_thread(lambda: read(_parse(body)))

    async def _read_body(self) -> bytearray:
        too_large = HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
        if int(self.http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async for chunk in self.http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
        except ClientDisconnect:
            raise RequestError("the body was cut short") from None
        return body


def _parse(body: bytearray) -> Any:
    if body.count(b"[") + body.count(b"{") > _MAX_CONTAINERS:
        raise RequestError(f"the body has more than {_MAX_CONTAINERS} opening brackets")
    try:
        # Unlike the standard parser, this one refuses lone surrogates, and nesting that would overflow later.
        return pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


async def _get_service(http: Request) -> Service:
    service: Service = http.app.state.service
    return service


async def _authorize(
    http: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    key: Annotated[str | None, Depends(APIKeyHeader(name="x-api-key", auto_error=False))],
) -> Call:
    service = await _get_service(http)
    return Call(service, service.find_tenant(bearer.credentials if bearer else None, key), http)


# A route takes one of these two, and so states whether it needs a key.
Authorized: TypeAlias = Annotated[Call, Depends(_authorize)]
Public: TypeAlias = Annotated[Service, Depends(_get_service)]


def takes(body: Kind) -> dict[str, Any]:
    """A route's `openapi_extra`. Routes read their own bodies, to bound the size and keep the loop free."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": body.schema}}}}
