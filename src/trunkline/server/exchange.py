"""Runs one HTTP request's jobs and sends their answer, streamed or whole. Protocols supply only the words."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.frontend.prepare import Job
from trunkline.frontend.request import error_in
from trunkline.messages import Event, Generated, Prefilled, Progress
from trunkline.server.service import Call
from trunkline.server.writer import Writer, to_json

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


def reply(call: Call, jobs: Sequence[Job], writer: Writer, *, stream: bool) -> Response:
    return StreamedReply(call, jobs, writer) if stream else WholeReply(call, jobs, writer.whole)


class _Exchange(Response, ABC):
    """Whichever way it ends, the client's hanging up included, no job stays in the engine."""

    def __init__(self, call: Call, jobs: Sequence[Job]) -> None:
        super().__init__()
        self._call = call
        self._metrics = call.service.metrics
        self._jobs = jobs
        self._generations: list[Generation] = []
        self._open_generations = len(jobs)
        self._error: TrunklineError | None = None
        self._hung_up = False
        self._wake = asyncio.Event()
        self._last_token_times: dict[tuple[int, int], float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        read_ahead = self._call.service.frontend.read_ahead
        with read_ahead.paused():
            await self._run(scope, receive, send)
            if self._open_generations == 0 and self._error is None:
                read_ahead.offer(self._generations[-1])

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._call.service.check_queue(self._call.tenant, len(self._jobs))  # it may have filled meanwhile
        router = self._call.service.frontend.router
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._generations = [router.submit(job, self._listen) for job in self._jobs]
            await self._respond(scope, receive, send)
        finally:
            watcher.cancel()
            for job in self._jobs:
                router.abort(job)

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...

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
    def __init__(self, call: Call, jobs: Sequence[Job], write: Callable[[Sequence[Generation]], Any]) -> None:
        super().__init__(call, jobs)
        self._write = write

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        while not self._ended:
            await self._wake.wait()
            self._wake.clear()
        if self._error is not None:
            raise self._error
        if not self._hung_up:
            # A million log-probabilities take seconds to put into words.
            scored = self._jobs[0].submit.sampling.logprobs is not None
            body = await asyncio.to_thread(self._body) if scored else self._body()
            await Response(body, media_type="application/json")(scope, receive, send)

    def _body(self) -> bytes:
        return to_json(self._write(self._generations))


class StreamedReply(_Exchange):
    """Notes only which choices have news, so a slow client gets longer chunks and nothing queues up."""

    def __init__(self, call: Call, jobs: Sequence[Job], writer: Writer) -> None:
        super().__init__(call, jobs)
        self._writer = writer
        self._positions = {job.submit.request_id: position for position, job in enumerate(jobs)}
        self._new_progress: dict[int, Progress] = {}
        self._new_output: dict[tuple[int, int], None] = {}  # an ordered set of (position, choice)

    def _listen(self, generation: Generation, event: Event | None) -> None:
        super()._listen(generation, event)
        if isinstance(event, Generated):
            self._new_output[self._positions[generation.id], event.choice] = None
        elif isinstance(event, Progress):
            self._new_progress[self._positions[generation.id]] = event
        self._wake.set()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        if opening := self._writer.opening():
            await send({"type": "http.response.body", "body": opening, "more_body": True})
        ticker = asyncio.create_task(self._tick())
        try:
            last_sent = time.monotonic()
            while not self._ended:
                data, now = self._take_news(), time.monotonic()
                if data or now - last_sent >= KEEP_ALIVE_SECONDS:
                    last_sent = now
                    data = data or self._writer.keep_alive
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                await self._wake.wait()
                self._wake.clear()
        finally:
            ticker.cancel()
        if not self._hung_up:
            writer, data = self._writer, self._take_news()
            data += writer.failure(self._error) if self._error else writer.ending(self._generations)
            await send({"type": "http.response.body", "body": data})

    async def _tick(self) -> None:
        # One slow timer for the stream is much cheaper than a timeout on each wait.
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
            self._wake.set()

    def _take_news(self) -> bytes:
        chunks = [self._writer.progress(*news) for news in self._new_progress.items()]
        complete = self._open_generations == 0 and self._error is None
        for count, (position, choice) in enumerate(self._new_output, start=1):
            last = complete and count == len(self._new_output)
            chunks.append(self._writer.output(self._generations, position, choice, last=last))
        self._new_progress.clear()
        self._new_output.clear()
        return b"".join(chunks)
