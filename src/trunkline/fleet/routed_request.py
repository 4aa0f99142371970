"""One client's request at the router, and the ways to reply to it."""

import json
import re
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import aiohttp
from starlette.requests import Request
from starlette.types import Send

from trunkline.errors import EngineError
from trunkline.fleet.replica import Replica, ReplicaReply, ReplicaRequest
from trunkline.server.errors import answer_error, anthropic_error_body, error_body, record_error
from trunkline.server.replies.encoding import DONE, named_sse, sse

_NUMBERED = re.compile(rb'"sequence_number":(\d+)}\n\n')  # how each event of a Responses stream ends
_TAIL_BYTES = 64  # enough to hold that ending


@dataclass
class RoutedRequest:
    http: Request
    send: Send
    message: ReplicaRequest
    held_body: AsyncExitStack = field(default_factory=AsyncExitStack)  # keeps the body, for a retry
    _has_started: bool = False
    _has_ended: bool = False
    _is_between_events: bool = False  # of a stream, where an error event can still be sent
    _next_number: int = 0  # the next `sequence_number` of a Responses stream

    async def answer(self, answer: ReplicaReply) -> None:
        if self._has_started:  # by `relay_progress`
            return await self._end(sse(answer.json()) + DONE)
        await self._start(answer.status, answer.headers)
        await self._end(answer.body)

    async def relay(self, replica: Replica, response: aiohttp.ClientResponse) -> None:
        """Passes a stream on piece by piece, so a slow client slows our reading of it."""
        await self.held_body.aclose()
        if response.content_type != "text/event-stream":
            return await self.answer(await replica.read(response))
        await self._start(response.status, replica.headers_of(response))
        self._is_between_events = True
        is_numbered, tail = self.http.scope["path"].startswith("/v1/responses"), b""
        async for piece in response.content.iter_any():
            await self.send({"type": "http.response.body", "body": piece, "more_body": True})
            self._is_between_events = piece.endswith(b"\n\n")
            if is_numbered:
                if numbers := _NUMBERED.findall(window := tail + piece):
                    self._next_number = int(numbers[-1]) + 1
                tail = window[-_TAIL_BYTES:]
        await self._end(b"")

    async def relay_progress(self, replica: Replica, response: aiohttp.ClientResponse) -> ReplicaReply:
        """Passes on a pin's progress, if it is streamed. Returns its outcome, for `answer` to end with."""
        if response.content_type != "text/event-stream":
            return await replica.read(response)
        await self._start(response.status, replica.headers_of(response))
        self._is_between_events = True
        while event := await response.content.readuntil(b"\n\n"):
            data = event.removeprefix(b"data: ")
            if data != event and "prompt_progress" not in (fields := json.loads(data)):
                return ReplicaReply(replica, 503 if "error" in fields else 200, [], data)
            await self.send({"type": "http.response.body", "body": event, "more_body": True})
        raise EngineError("a replica ended its stream early")

    async def fail(self, error: Exception) -> None:
        """Reports an error as a server would. In the middle of an event, we can only drop the connection."""
        record_error(self.http.scope, error)
        if not self._has_started:
            await (await answer_error(self.http, error))(self.http.scope, self.http.receive, self.send)
        elif self._is_between_events and not self._has_ended:
            await self._end(_error_event(self.http.scope["path"], error, self._next_number))

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        self._has_started = True

    async def _end(self, body: bytes) -> None:
        await self.send({"type": "http.response.body", "body": body})
        self._has_ended = True


def _error_event(path: str, error: Exception, sequence_number: int) -> bytes:
    if path.startswith("/v1/messages"):
        return named_sse(anthropic_error_body(error))
    body = error_body(error)
    if path.startswith("/v1/responses"):
        return named_sse(body | body["error"] | {"type": "error", "sequence_number": sequence_number})
    return sse(body) + DONE
