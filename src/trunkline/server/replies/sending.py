"""Submits one HTTP request's jobs to the engine, and sends their output, streamed or whole.

A route returns one of these responses, and Starlette calls it. It submits the jobs to the dispatcher, which
calls `_on_event` as tokens arrive. The protocol's `ReplyWriter` turns the output into bytes.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import labelled_error
from trunkline.messages import Event, Generated, Prefilled, Progress
from trunkline.server.errors import as_client_error, record_error
from trunkline.server.replies.encoding import json_pieces
from trunkline.server.replies.writer import ReplyWriter
from trunkline.server.service import HttpCall

KEEP_ALIVE_SECONDS = 5.0
_SLICE_SECONDS = 0.002  # how long one request may keep the event loop
_WRITE_BYTES = 2**18
_Write: TypeAlias = Callable[[Sequence[Generation]], Any]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


def generation_response(
    call: HttpCall, jobs: Iterable[PreparedRequest], writer: ReplyWriter, fields: Mapping[str, Any]
) -> Response:
    """`jobs` may tokenize as it is iterated, so call this inside `HttpCall.read_body`."""
    if fields.get("stream"):
        return StreamedResponse(call, list(jobs), writer)
    return WholeResponse(call, list(jobs), writer.whole, parses_arguments=writer.parses_arguments)


class _GenerationResponse(Response, ABC):
    """However the response ends, even by a disconnect, none of its jobs stays in the engine.

    Work that grows with the prompts or the reply is done in short time slices, so that other streams go on.
    """

    def __init__(self, call: HttpCall, jobs: Sequence[PreparedRequest], parses_arguments: bool) -> None:
        super().__init__()
        self._parses_arguments = parses_arguments
        self._call = call
        self._metrics = call.service.metrics
        self._record = call.record
        self._jobs = jobs
        self._generations: list[Generation] = []
        self._open_generations = len(jobs)
        self._error: TrunklineError | None = None
        self._disconnected = False
        self._wakeup = asyncio.Event()
        self._last_token_times: dict[tuple[int, int], float] = {}
        self._slice_end = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frontend = self._call.frontend
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            await self._submit()
            await self._respond(send)
            if self._open_generations == 0 and self._error is None:
                frontend.read_ahead.offer(self._generations[-1], parsed_arguments=self._parses_arguments)
        finally:
            watcher.cancel()
            for job in self._jobs:
                frontend.dispatcher.abort(job)
            self._record_outcome()
            await self._free_generations()

    async def _submit(self) -> None:
        self._start_time_slice()
        for index, job in enumerate(self._jobs):
            if index:
                await self._yield_if_due()
            self._call.check_queue(len(self._jobs) - index)  # it may have filled meanwhile
            self._generations.append(self._call.frontend.dispatcher.submit(job, self._on_event))

    def _record_outcome(self) -> None:
        record = self._record
        for generation in self._generations:
            record.add_generation(len(generation.prompt), generation.cache, generation.output_tokens)
            if (miss := generation.miss) and generation.job.reports_miss and not record.miss:
                record.miss, record.miss_at_token = miss["reason"], miss["at_token"]
                record.miss_in = generation.request.item or generation.job.place_of(miss["at_token"])
        if self._error is not None:
            record_error(self._call.http.scope, self._error)

    async def _free_generations(self) -> None:
        """Frees choices one by one. They are in a reference cycle, which a collection frees all at once."""
        while self._generations:
            choices = self._generations.pop().choices
            while choices:
                choices.pop()
                await self._yield_if_due()

    def _start_time_slice(self) -> None:
        self._slice_end = time.monotonic() + _SLICE_SECONDS

    async def _yield_if_due(self) -> None:
        if time.monotonic() > self._slice_end:
            await asyncio.sleep(0)
            self._start_time_slice()

    async def _join_pieces(self, pieces: Iterator[bytes]) -> list[bytes]:
        """Joins pieces into blocks of a size to send. Returns [] if the client has disconnected."""
        blocks, block = [], bytearray()
        for piece in pieces:
            block += piece
            if len(block) >= _WRITE_BYTES:
                blocks.append(bytes(block))
                block.clear()
            await self._yield_if_due()
            if self._disconnected:
                return []
        return [*blocks, bytes(block)]

    async def _send_blocks(self, send: Send, blocks: Sequence[bytes | bytearray], *, last: bool) -> None:
        for count, block in enumerate(blocks, start=1):
            more = not last or count < len(blocks)
            await send({"type": "http.response.body", "body": bytes(block), "more_body": more})
            await self._yield_if_due()

    @abstractmethod
    async def _respond(self, send: Send) -> None: ...

    @property
    def _ended(self) -> bool:
        return self._open_generations == 0 or self._error is not None or self._disconnected

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._disconnected = True
        self._wakeup.set()

    def _on_event(self, generation: Generation, event: Event | None) -> None:
        if isinstance(event, Generated) and event.tokens:
            self._record_token_metrics(event)
        elif isinstance(event, Prefilled):
            self._metrics.count_prompt(generation)
        if generation.ended:
            self._open_generations -= 1
            if not self._open_generations:  # so that a client that reads slowly holds up no other model
                self._call.release_models()
            if self._error is None and generation.error is not None:
                self._error = labelled_error(generation.request, generation.error)
            self._wakeup.set()

    def _record_token_metrics(self, event: Generated) -> None:
        now, key = time.monotonic(), (event.request_id, event.choice)
        if key in self._last_token_times:
            self._metrics.between_tokens.observe((now - self._last_token_times[key]) / len(event.tokens))
        elif event.choice == 0:
            self._metrics.first_token.observe(now - self._record.arrival_time)
        self._record.first_token_time = self._record.first_token_time or now
        self._last_token_times[key] = now
        self._metrics.output_tokens.inc(len(event.tokens))


class WholeResponse(_GenerationResponse):
    def __init__(
        self, call: HttpCall, jobs: Sequence[PreparedRequest], write: _Write, parses_arguments: bool = False
    ) -> None:
        super().__init__(call, jobs, parses_arguments)
        self._write = write

    async def _respond(self, send: Send) -> None:
        while not self._ended:
            await self._wakeup.wait()
            self._wakeup.clear()
        if self._error is not None:
            raise self._error
        if self._disconnected:
            return
        self._start_time_slice()
        if blocks := await self._join_pieces(json_pieces(self._write(self._generations))):
            length = b"%d" % sum(map(len, blocks))
            headers = [(b"content-type", b"application/json"), (b"content-length", length)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send_blocks(send, blocks, last=True)


class StreamedResponse(_GenerationResponse):
    """Records only which choices have new output, so a slow client gets longer chunks and no backlog."""

    def __init__(self, call: HttpCall, jobs: Sequence[PreparedRequest], writer: ReplyWriter) -> None:
        super().__init__(call, jobs, writer.parses_arguments)
        self._writer = writer
        self._positions = {job.submit.request_id: position for position, job in enumerate(jobs)}
        self._new_progress: dict[int, Progress] = {}
        self._new_output: dict[tuple[int, int], None] = {}  # an ordered set of (position, choice)
        self._unsent: list[bytearray] = []  # whole events, in blocks of a size to send

    def _on_event(self, generation: Generation, event: Event | None) -> None:
        super()._on_event(generation, event)
        if isinstance(event, Generated):
            self._new_output[self._positions[generation.id], event.choice] = None
        elif isinstance(event, Progress):
            self._new_progress[self._positions[generation.id]] = event
        self._wakeup.set()

    async def _respond(self, send: Send) -> None:
        if self._writer.awaits_admission:
            await self._wakeup.wait()
            if self._error is not None:
                raise self._error
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        ticker = asyncio.create_task(self._wake_for_keep_alive())
        try:
            await self._stream(send)
        except BaseException as error:  # the status is sent, so only an event can report the error
            self._error = as_client_error(error)
        finally:
            ticker.cancel()
        if not self._disconnected:
            if self._error is not None:
                self._enqueue(self._writer.failure(self._error))
            await self._flush(send, last=True)

    async def _stream(self, send: Send) -> None:
        """Sends output as it arrives, but leaves the last events for the caller to send."""
        self._enqueue(self._writer.opening())
        last_sent = time.monotonic()
        while not self._ended:
            self._wakeup.clear()
            await self._write_new_output()
            now = time.monotonic()
            if not self._unsent and now - last_sent >= KEEP_ALIVE_SECONDS:
                self._enqueue(self._writer.keep_alive)
            if self._unsent:
                last_sent = now
                await self._flush(send, last=False)
            await self._wakeup.wait()
            self._start_time_slice()
        if not self._disconnected:
            await self._write_new_output()
            if self._error is None:
                self._enqueue(self._writer.ending(self._generations))

    async def _wake_for_keep_alive(self) -> None:
        # One slow timer for the stream is much cheaper than a timeout on each wait.
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
            self._wakeup.set()

    async def _write_new_output(self) -> None:
        for position in list(self._new_progress):
            self._enqueue(self._writer.progress(position, self._new_progress.pop(position)))
            await self._yield_if_due()
        for position, choice in list(self._new_output):
            del self._new_output[position, choice]  # not earlier, since more may arrive while we yield
            last = self._open_generations == 0 and self._error is None and not self._new_output
            data = self._writer.output(self._generations, position, choice, last=last)
            for block in [data] if isinstance(data, bytes) else await self._join_pieces(data):
                self._enqueue(block)
            if self._new_output:
                await self._yield_if_due()

    def _enqueue(self, data: bytes) -> None:
        if self._unsent and len(self._unsent[-1]) + len(data) <= _WRITE_BYTES:
            self._unsent[-1] += data
        elif data:
            self._unsent.append(bytearray(data))

    async def _flush(self, send: Send, *, last: bool) -> None:
        blocks, self._unsent = self._unsent, []
        await self._send_blocks(send, blocks or [b""], last=last)
