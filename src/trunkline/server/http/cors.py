"""Lets the pages of the sites in `--allowed-origins` call the server, and refuses other sites' preflights."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.server.errors import answer_error

_EXPOSED_HEADERS = ("X-Request-Id", "Request-Id", "Retry-After")


class AllowedOrigins:
    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._cors = CORSMiddleware(
            self._as_same_origin,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],  # each SDK has headers of its own
            allow_private_network=True,
            expose_headers=_EXPOSED_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "OPTIONS" and self._is_foreign_preflight(Headers(scope=scope)):
            refusal = HTTPException(
                403, "the request comes from a page whose origin is not in --allowed-origins"
            )
            return await (await answer_error(Request(scope), refusal))(scope, receive, send)
        await (self._cors if self._cors.allow_origins else self._app)(scope, receive, send)

    def _is_foreign_preflight(self, headers: Headers) -> bool:
        is_preflight = "origin" in headers and "access-control-request-method" in headers
        return is_preflight and not self._cors.is_allowed_origin(headers["origin"])

    async def _as_same_origin(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`CrossSiteGuard` then takes an allowed page for our own, both here and on a router's replicas."""
        origin = Headers(scope=scope).get("origin")
        if origin is not None and self._cors.is_allowed_origin(origin):
            kept = [header for header in scope["headers"] if header[0] not in (b"origin", b"sec-fetch-site")]
            scope = {**scope, "headers": [*kept, (b"sec-fetch-site", b"same-origin")]}
        await self._app(scope, receive, send)
