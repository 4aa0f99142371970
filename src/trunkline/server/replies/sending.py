"""Runs one HTTP request's jobs and sends their answer, streamed or whole. Protocols supply only the words."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import error_in
from trunkline.messages import Event, Generated, Prefilled, Progress
from trunkline.server.errors import as_answerable
from trunkline.server.replies.writer import ReplyWriter, json_pieces
from trunkline.server.service import HttpCall

KEEP_ALIVE_SECONDS = 5.0
_TURN_SECONDS = 0.002  # for which one request keeps the event loop
_WRITE_BYTES = 2**18
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


def reply(call: HttpCall, jobs: Sequence[PreparedRequest], writer: ReplyWriter, *, stream: bool) -> Response:
    exchange = StreamedReply(call, jobs, writer) if stream else WholeReply(call, jobs, writer.whole)
    exchange.parsed_arguments = writer.parses_arguments
    return exchange


class _Exchange(Response, ABC):
    """Whichever way it ends, the client's hanging up included, no job stays in the engine.

    Work that grows with the prompts or the reply is done in short turns, and the other streams go on between.
    """

    def __init__(self, call: HttpCall, jobs: Sequence[PreparedRequest]) -> None:
        super().__init__()
        self.parsed_arguments = False
        self._call = call
        self._metrics = call.service.metrics
        self._jobs = jobs
        self._generations: list[Generation] = []
        self._open_generations = len(jobs)
        self._error: TrunklineError | None = None
        self._hung_up = False
        self._wake = asyncio.Event()
        self._last_token_times: dict[tuple[int, int], float] = {}
        self._turn_end = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._run(receive, send)
            if self._open_generations == 0 and self._error is None:
                read_ahead = self._call.service.frontend.read_ahead
                read_ahead.offer(self._generations[-1], parsed_arguments=self.parsed_arguments)
        finally:
            await self._free_generations()

    async def _run(self, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await self._submit()
            await self._respond(send)
        finally:
            watcher.cancel()
            for job in self._jobs:
                self._call.service.frontend.router.abort(job)

    async def _submit(self) -> None:
        service = self._call.service
        self._begin_turn()
        for index, job in enumerate(self._jobs):
            if index:
                await self._take_turns()
            service.check_queue(self._call.tenant, len(self._jobs) - index)  # it may have filled meanwhile
            self._generations.append(service.frontend.router.submit(job, self._listen))

    async def _free_generations(self) -> None:
        """They refer back to us, so a collection would otherwise find them, and free them all at once."""
        while self._generations:
            choices = self._generations.pop().choices
            while choices:
                choices.pop()
                await self._take_turns()

    def _begin_turn(self) -> None:
        self._turn_end = time.monotonic() + _TURN_SECONDS

    async def _take_turns(self) -> None:
        if time.monotonic() > self._turn_end:
            await asyncio.sleep(0)
            self._begin_turn()

    async def _gather(self, pieces: Iterator[bytes]) -> list[bytes]:
        """Into blocks of a size to send. It gives up if the client has."""
        blocks, block = [], bytearray()
        for piece in pieces:
            block += piece
            if len(block) >= _WRITE_BYTES:
                blocks.append(bytes(block))
                block.clear()
            await self._take_turns()
            if self._hung_up:
                return []
        return [*blocks, bytes(block)]

    async def _send_blocks(self, send: Send, blocks: Sequence[bytes | bytearray], *, last: bool) -> None:
        for count, block in enumerate(blocks, start=1):
            await send(
                {
                    "type": "http.response.body",
                    "body": bytes(block),
                    "more_body": not last or count < len(blocks),
                }
            )
            await self._take_turns()

    @abstractmethod
    async def _respond(self, send: Send) -> None: ...

    @property
    def _ended(self) -> bool:
        return self._open_generations == 0 or self._error is not None or self._hung_up

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        self._wake.set()

    def _listen(self, generation: Generation, event: Event | None) -> None:
        if isinstance(event, Generated) and event.tokens:
            self._measure(event)
        elif isinstance(event, Prefilled):
            self._metrics.count_prompt(generation)
        if generation.ended:
            self._open_generations -= 1
            if self._error is None and generation.error is not None:
                self._error = error_in(generation.request, generation.error)
            self._wake.set()

    def _measure(self, event: Generated) -> None:
        now, key = time.monotonic(), (event.request_id, event.choice)
        if key in self._last_token_times:
            self._metrics.between_tokens.observe((now - self._last_token_times[key]) / len(event.tokens))
        elif event.choice == 0:
            self._metrics.first_token.observe(now - self._call.arrival_time)
        self._last_token_times[key] = now
        self._metrics.output_tokens.inc(len(event.tokens))


class WholeReply(_Exchange):
    def __init__(
        self, call: HttpCall, jobs: Sequence[PreparedRequest], write: Callable[[Sequence[Generation]], Any]
    ) -> None:
        super().__init__(call, jobs)
        self._write = write

    async def _respond(self, send: Send) -> None:
        while not self._ended:
            await self._wake.wait()
            self._wake.clear()
        if self._error is not None:
            raise self._error
        self._begin_turn()
        blocks = [] if self._hung_up else await self._gather(json_pieces(self._write(self._generations)))
        if blocks:
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % sum(map(len, blocks))),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send_blocks(send, blocks, last=True)


class StreamedReply(_Exchange):
    """Notes only which choices have news, so a slow client gets longer chunks and nothing queues up."""

    def __init__(self, call: HttpCall, jobs: Sequence[PreparedRequest], writer: ReplyWriter) -> None:
        super().__init__(call, jobs)
        self._writer = writer
        self._positions = {job.submit.request_id: position for position, job in enumerate(jobs)}
        self._new_progress: dict[int, Progress] = {}
        self._new_output: dict[tuple[int, int], None] = {}  # an ordered set of (position, choice)
        self._unsent: list[bytearray] = []  # whole events, in blocks of a size to send

    def _listen(self, generation: Generation, event: Event | None) -> None:
        super()._listen(generation, event)
        if isinstance(event, Generated):
            self._new_output[self._positions[generation.id], event.choice] = None
        elif isinstance(event, Progress):
            self._new_progress[self._positions[generation.id]] = event
        self._wake.set()

    async def _respond(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        ticker = asyncio.create_task(self._tick())
        try:
            await self._stream(send)
        except BaseException as error:  # the status has gone, so only an event can tell of it
            self._error = as_answerable(error)
        finally:
            ticker.cancel()
        if not self._hung_up:
            if self._error is not None:
                self._add(self._writer.failure(self._error))
            await self._flush(send, last=True)

    async def _stream(self, send: Send) -> None:
        """Leaves the last events unsent."""
        self._add(self._writer.opening())
        last_sent = time.monotonic()
        while not self._ended:
            self._wake.clear()
            await self._take_news()
            now = time.monotonic()
            if not self._unsent and now - last_sent >= KEEP_ALIVE_SECONDS:
                self._add(self._writer.keep_alive)
            if self._unsent:
                last_sent = now
                await self._flush(send, last=False)
            await self._wake.wait()
            self._begin_turn()
        if not self._hung_up:
            await self._take_news()
            if self._error is None:
                self._add(self._writer.ending(self._generations))

    async def _tick(self) -> None:
        # One slow timer for the stream is much cheaper than a timeout on each wait.
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
            self._wake.set()

    async def _take_news(self) -> None:
        for position in list(self._new_progress):
            self._add(self._writer.progress(position, self._new_progress.pop(position)))
            await self._take_turns()
        for position, choice in list(self._new_output):
            del self._new_output[position, choice]  # only now, since more may have come between two turns
            last = self._open_generations == 0 and self._error is None and not self._new_output
            data = self._writer.output(self._generations, position, choice, last=last)
            for block in [data] if isinstance(data, bytes) else await self._gather(data):
                self._add(block)
            if self._new_output:
                await self._take_turns()

    def _add(self, data: bytes) -> None:
        if self._unsent and len(self._unsent[-1]) + len(data) <= _WRITE_BYTES:
            self._unsent[-1] += data
        elif data:
            self._unsent.append(bytearray(data))

    async def _flush(self, send: Send, *, last: bool) -> None:
        blocks, self._unsent = self._unsent, []
        await self._send_blocks(send, blocks or [b""], last=last)
