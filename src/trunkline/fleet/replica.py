"""One replica as the router sees it: its connections, its load and whether it is ready."""

import asyncio
import io
import json
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import aiohttp
from starlette.types import Scope
from yarl import URL

from trunkline.errors import EngineError

NO_REPLICA = "no replica can take the request"

_PROBE_SECONDS = 0.5
_CONNECT_SECONDS = 3.0
_SILENT_SECONDS = 10.0  # with no reply to probes, after which unanswered requests go elsewhere
_LOST_SECONDS = 60.0  # after which its streams are dropped too; its own /health has the same limit
# These describe one connection, not the message.
_HOP_BY_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"upgrade", b"http2-settings"}
_SET_BY_ROUTER = (b"date", b"server", b"vary")  # only CORS makes a reply vary

_log = logging.getLogger(__name__)


class UnreachableError(EngineError):
    """The replica could not be reached, or was lost before its answer ended."""


@dataclass(frozen=True)
class ReplicaRequest:
    """A client's request, as it goes to a replica."""

    method: str
    path: str  # still percent-encoded
    query: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes | bytearray = b""
    tenant: str = ""

    @classmethod
    def of(cls, scope: Scope) -> Self:
        """Leaves out the body, which has not been read yet."""
        headers = tuple(
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in scope["headers"]
            if name not in _HOP_BY_HOP and name not in (b"content-length", b"expect")
        )
        path, query = (scope[part].decode(errors="replace") for part in ("raw_path", "query_string"))
        return cls(scope["method"], path, query, headers)

    def with_route(self, method: str, path: str, query: str = "") -> Self:
        """Returns a request to another route, from the same caller and without a body."""
        return replace(self, method=method, path=path, query=query, body=b"")


@dataclass(frozen=True)
class ReplicaReply:
    replica: "Replica"
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    def with_json(self, body: Any) -> Self:
        return self.with_body(json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())

    def with_body(self, body: bytes) -> Self:
        headers = [header for header in self.headers if header[0] != b"content-length"]
        return replace(self, headers=[(b"content-length", b"%d" % len(body)), *headers], body=body)


class Replica:
    def __init__(self, url: str, *, has_keys: bool) -> None:
        self.url = url
        self.is_ready = False
        self.is_misconfigured = False
        self.open_requests = 0
        self.missed_changes: Counter[str] = Counter()  # by tenant: pins and flushes that wait in the store
        self._base = URL(url)
        self._has_keys = has_keys
        self._are_keys_checked = False  # reset when it is unreachable, since it may have restarted
        self._answered_at = time.monotonic()
        self._is_silent = False
        self._silence_limits: dict[asyncio.Timeout, float] = {}  # seconds, for each open request
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def open(self, message: ReplicaRequest) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the `with` block early disconnects, which ends the request on the replica."""
        self.open_requests += 1
        timeout = asyncio.timeout(None)
        self._silence_limits[timeout] = _SILENT_SECONDS
        try:
            async with timeout:
                if not await self._has_our_keys():
                    raise UnreachableError("a replica lacks the router's keys")
                async with self._request(message) as response:
                    self._silence_limits[timeout] = _LOST_SECONDS
                    if _is_draining(response):
                        self.is_ready = False
                    yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            self.is_ready = self._are_keys_checked = False
            raise UnreachableError("a replica cannot be reached") from error
        finally:
            del self._silence_limits[timeout]
            self.open_requests -= 1

    async def read(self, response: aiohttp.ClientResponse) -> ReplicaReply:
        return ReplicaReply(self, response.status, self.headers_of(response), await response.read())

    def headers_of(self, response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        headers = ((name.lower(), value) for name, value in response.raw_headers)
        kept = [header for header in headers if header[0] not in (*_HOP_BY_HOP, *_SET_BY_ROUTER)]
        return [*kept, (b"x-smg-routed-worker-id", self.url.encode())]

    async def ask(self, message: ReplicaRequest) -> ReplicaReply | None:
        """Returns the whole reply, or None if the replica is unreachable, draining or full."""
        if self._is_silent or self.is_misconfigured:
            return None
        with suppress(UnreachableError):
            async with self.open(message) as response:
                if response.status != 429 and not _is_draining(response):
                    return await self.read(response)
        return None

    async def catch_up(self, caller: ReplicaRequest) -> bool:
        """Makes it exchange the tenant's pins and flushes with the store. Returns whether it could."""
        missed = self.missed_changes[caller.tenant]
        answer = await self.ask(caller.with_route("POST", "/fleet/catch_up"))
        exchanged = bool(answer and answer.status == 200 and answer.json()["exchanged"])
        if exchanged and self.missed_changes[caller.tenant] == missed:
            del self.missed_changes[caller.tenant]
        return exchanged

    async def is_current(self, caller: ReplicaRequest) -> bool:
        """Returns whether it has all of the tenant's pins and flushes, after a chance to catch up."""
        return not self.missed_changes[caller.tenant] or await self.catch_up(caller)

    async def probe(self) -> None:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                self.is_ready = await self._status("/ready") == 200 and await self._has_our_keys()
        except TimeoutError:
            return self._mark_silent()
        except aiohttp.ClientError:
            self.is_ready = self._are_keys_checked = False
        self._is_silent = False
        self._answered_at = time.monotonic()

    async def keep_probing(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            await self.probe()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _mark_silent(self) -> None:
        self.is_ready = False
        self._is_silent = True
        for timeout, seconds in self._silence_limits.items():
            if time.monotonic() - self._answered_at >= seconds and not timeout.expired():
                timeout.reschedule(0)

    async def _has_our_keys(self) -> bool:
        """Checks that it requires API keys if we do. One without them would give all tenants one cache."""
        if not self._are_keys_checked:
            is_misconfigured = (await self._status("/v1/prefixes") == 401) != self._has_keys
            if is_misconfigured and not self.is_misconfigured:
                _log.warning("%s is left out: give it and the router the same --api-key", self.url)
            self.is_misconfigured, self._are_keys_checked = is_misconfigured, not is_misconfigured
        return not self.is_misconfigured

    async def _status(self, path: str) -> int:
        async with self._request(ReplicaRequest("GET", path)) as response:
            await response.read()
            return response.status

    def _request(self, message: ReplicaRequest) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_field_size=2**17,  # a redirect repeats the request's line
        )
        url = URL.build(
            scheme=self._base.scheme,
            authority=self._base.raw_authority,
            path=message.path,
            query_string=message.query,
            encoded=True,
        )
        body = io.BytesIO(message.body) if message.body else None
        return self._session.request(
            message.method, url, headers=message.headers, data=body, allow_redirects=False
        )


def _is_draining(response: aiohttp.ClientResponse) -> bool:
    return response.status == 503 and response.headers.get("connection") == "close"


async def ask_each(replicas: Iterable[Replica], message: ReplicaRequest) -> list[ReplicaReply]:
    """Returns the replies of the replicas that give one."""
    answers = await asyncio.gather(*(replica.ask(message) for replica in replicas))
    return [answer for answer in answers if answer]
