"""Gives each request an id, counts it, and logs a line when it ends."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline.server.errors import kind_of_status
from trunkline.server.http.keys import ApiKeys
from trunkline.server.http.request_record import record_of

logger = logging.getLogger("trunkline.requests")

_OTHER_ROUTE = "other"
_CLIENT_LEFT = 499  # nginx's status for a client that did not wait for one
_ID_HEADERS = (b"x-request-id", b"request-id")  # Anthropic's SDKs read the second
_SANE_ID = re.compile(rb"[\w.:/+=@|~;-]{1,128}")
_IDS = random.Random()  # an id is no secret, so it needs no system call
# A step empties the processor's caches, so lines cost far less when they are made together.
_GATHER_SECONDS = 0.1
_SHOWN_CHARS = 100  # of a path or an origin
_POLLED_ROUTES = {
    *("/health", "/ready", "/readiness", "/metrics", "/server_info", "/fleet/catch_up"),
    *("/", "/static/{name}", "/dashboard/activity", "/dashboard/tree"),
}


def new_request_counter() -> Counter:
    return Counter("trunkline_requests", "HTTP requests.", ["route", "status"], registry=None)


class RequestLog:
    """The outermost middleware, so that it sees every refusal. `route_of` gives a path's template, if any."""

    def __init__(
        self, app: ASGIApp, keys: ApiKeys, counter: Counter, route_of: Callable[[str], str | None]
    ) -> None:
        self._app = app
        self._keys = keys
        self._counter = counter
        self._route_of = route_of
        self._unlogged: list[_Exchange] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send, self._route_of(scope["path"]), self._counter)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.finish()
            if logger.isEnabledFor(exchange.level()):
                if not self._unlogged:
                    asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.write_lines)
                self._unlogged.append(exchange)

    def write_lines(self) -> None:
        ended, self._unlogged = self._unlogged, []
        for exchange in ended:
            _log_line(exchange.level(), exchange.fields(self._tenant_of(exchange.headers)), exchange.ended_at)

    def note_unreadable(self) -> str:
        """For a request that is refused before it has a method and a path. Returns its id."""
        request_id = _new_id()
        self._counter.labels(_OTHER_ROUTE, 400).inc()
        if logger.isEnabledFor(logging.INFO):
            fields = {"id": request_id, "route": _OTHER_ROUTE, "status": 400, "error": "invalid_http"}
            _log_line(logging.INFO, fields, time.time())
        return request_id

    def _tenant_of(self, headers: Headers) -> str | None:
        with suppress(HTTPException):
            return self._keys.find_tenant(headers) or None
        return None


class _Exchange:
    """Watches one request and its reply go by."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, route: str | None, counter: Counter
    ) -> None:
        self._id = _assign_id(scope)
        self.headers = Headers(scope=scope)
        self._scope = scope
        self._receive = receive
        self._send = send
        self._route = route
        self._counter = counter
        self._record = record_of(scope)
        self._status = 0
        self._replica: str | None = None
        self._is_complete = False
        self._client_left = False
        self.ended_at = 0.0  # on the wall clock

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._is_complete:
            self._client_left = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._count(message["status"])
            message = {**message, "headers": self._with_id(message.get("headers", ()))}
        elif not message.get("more_body"):
            self._is_complete = True
        await self._send(message)

    def finish(self) -> None:
        record = self._record
        record.end_time, self.ended_at = time.monotonic(), time.time()
        if not self._status:
            self._count(500)  # uvicorn's answer, if the client is still there
        if self._client_left:
            record.error, record.param, record.is_server_fault = "disconnected", None, False
        elif not self._is_complete:
            record.error, record.is_server_fault = record.error or "server_error", True
        elif self._status >= 400:  # a router passes on its replicas' errors unread
            record.error = record.error or kind_of_status(self._status)

    def level(self) -> int:
        if self._record.is_server_fault or self._status >= 500:
            return logging.WARNING
        return logging.DEBUG if self._status < 400 and self._is_routine() else logging.INFO

    def fields(self, tenant: str | None) -> dict[str, Any]:
        origin = self.headers.get("origin") if self._status == 403 else None
        return {
            "id": self._id.decode(),
            "method": self._scope["method"],
            "route": self._route or _OTHER_ROUTE,
            "path": None if self._route else self._scope["path"][:_SHOWN_CHARS],
            "status": self._status,
            "tenant": tenant,
            "replica": self._replica,
            **self._record.fields(),
            "origin": origin and origin[:_SHOWN_CHARS],
        }

    def _is_routine(self) -> bool:
        method = self._scope["method"]
        if (method, self._route) == ("GET", "/v1/prefixes"):  # the dashboard polls it, but so may a user ask
            return "x-trunkline-dashboard" in self.headers
        return method == "OPTIONS" or self._route in _POLLED_ROUTES

    def _count(self, status: int) -> None:
        self._status = _CLIENT_LEFT if self._client_left else status
        self._counter.labels(self._route or _OTHER_ROUTE, self._status).inc()

    def _with_id(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """At a fleet's router, these are the replica's headers."""
        if replica := dict(headers).get(b"x-smg-routed-worker-id"):
            self._replica = replica.decode()
        names = _ID_HEADERS if self._scope["path"].startswith("/v1/messages") else _ID_HEADERS[:1]
        return [*(each for each in headers if each[0] not in names), *((name, self._id) for name in names)]


def _assign_id(scope: Scope) -> bytes:
    """Leaves the id in the request's headers, so that a router passes it on to its replica."""
    name, headers = _ID_HEADERS[0], scope["headers"]
    given = dict(headers).get(name, b"").strip()
    request_id = given if _SANE_ID.fullmatch(given) else _new_id().encode()
    scope["headers"] = [*(each for each in headers if each[0] != name), (name, request_id)]
    return request_id


def _new_id() -> str:
    return _IDS.randbytes(8).hex()


def _log_line(level: int, fields: dict[str, Any], at: float) -> None:
    known = {name: value for name, value in fields.items() if value is not None}
    # `logger.log` would also walk the stack, to find its caller.
    record = logger.makeRecord(logger.name, level, "", 0, "request", (), None, extra={"fields": known})
    record.created = at
    logger.handle(record)
