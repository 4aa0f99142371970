"""Lets open requests finish, and refuses new ones, once the server has been asked to stop."""

from contextlib import suppress
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.server.errors import answer_error


@dataclass
class Drain:
    deadline: float | None = None  # on the monotonic clock; None until the drain begins
    open_requests: int = 0

    def refusal(self) -> HTTPException | None:
        if self.deadline is None:
            return None
        # On a new connection, the retry can reach another replica.
        return HTTPException(503, "the server is shutting down", {"Retry-After": "1", "Connection": "close"})


class DrainGate:
    """Counts open requests. GETs (probes, metrics, dashboard files) always pass and are not waited for."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        if refusal := self._drain.refusal():
            request = Request(scope, receive)
            with suppress(ClientDisconnect):
                async for _ in request.stream():  # closing over unread bytes would reset the connection
                    pass
            return await (await answer_error(request, refusal))(scope, receive, send)
        self._drain.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._drain.open_requests -= 1
