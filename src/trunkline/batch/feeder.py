"""Keeps the engine supplied with lines in their order, and writes each result as soon as it is whole.

It has one thread. Lines are rendered and tokenized between the engine's reports, while the engine computes.
"""

import select
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from trunkline.batch.endpoints import TENANT, prepare_body
from trunkline.batch.input_file import InputFile
from trunkline.batch.ordering import Turn, prompt_order
from trunkline.batch.output_file import OutputFile
from trunkline.batch.progress import Tally
from trunkline.batch.results import Recipient
from trunkline.batch.window import Window
from trunkline.batch.worklist import Worklist
from trunkline.frontend.generation import Generation
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import labelled_error
from trunkline.frontend.startup import Frontend
from trunkline.messages import Event
from trunkline.plan import MAX_RUNNING
from trunkline.server.replies.preparing import PreparedBody

_PREPARED_AHEAD = MAX_RUNNING  # prompts, since a whole batch may end in one step
_WAIT_SECONDS = 0.2  # after which the caller can look for a signal


@dataclass
class _OpenLine:
    recipient: Recipient
    body: PreparedBody
    ended: dict[int, Generation] = field(default_factory=dict)  # by request id


class Feeder:
    def __init__(
        self, frontend: Frontend, source: InputFile, output: OutputFile, worklist: Worklist, tally: Tally
    ) -> None:
        self._frontend = frontend
        self._source = source
        self._output = output
        self._worklist = worklist
        self._tally = tally
        dispatcher = frontend.dispatcher
        self._window = Window(
            frontend.info,
            dispatcher.pins.of(TENANT),
            dispatcher.stats.pinned_tokens,
            has_storage=frontend.settings.has_storage,
        )
        self._ranks = count()
        self._prepared: deque[PreparedRequest] = deque()
        self._lines: dict[int, _OpenLine] = {}  # by the id of each request that has not ended
        self._ended: list[Generation] = []

    def run(self, turns: Iterator[Turn]) -> Iterator[None]:
        """Yields often, at points where the caller may stop it. Raises `EngineError` if the engine dies."""
        turn, computed_before = next(turns, None), self._frontend.dispatcher.stats.prefill_tokens
        while turn or self._lines:
            is_preparing = turn is not None and len(self._prepared) < _PREPARED_AHEAD
            if turn and is_preparing:
                self._prepare(turn)
                turn = next(turns, None)
            self._submit_what_fits()
            self._receive(0.0 if is_preparing else _WAIT_SECONDS)
            self._tally.computed_tokens = self._frontend.dispatcher.stats.prefill_tokens - computed_before
            while self._ended:
                self._finish(self._ended.pop())
            yield

    def _prepare(self, turn: Turn) -> None:
        place = self._worklist.place(turn.number)
        request = self._source.read(place)
        recipient = Recipient(request.custom_id, request.url, place.digest)
        try:
            body = prepare_body(self._frontend, request.url, request.body)
        except BaseException as error:  # a pin that it names has expired since the lines were sorted, say
            return self._fail(recipient, error)
        line = _OpenLine(recipient, body)
        for job in sorted(body.jobs, key=prompt_order):
            self._lines[job.submit.request_id] = line
            # The order replaces the line's own hints. Its pins would keep a prefix long after its last use.
            submit = replace(job.submit, priority=next(self._ranks), pins=())
            if len(body.jobs) == 1:  # of a list, only one prompt was sorted
                submit = replace(submit, forks=self._window.affordable_forks(submit, turn.forks))
            self._prepared.append(replace(job, submit=submit))

    def _submit_what_fits(self) -> None:
        while self._prepared and self._window.admit(self._prepared[0].submit):
            self._frontend.dispatcher.submit(self._prepared.popleft(), self._on_event)

    def _receive(self, wait_seconds: float) -> None:
        """Reads every report that has come, or until a request has ended and left room for another."""
        engine = self._frontend.engine
        while not self._ended and select.select([engine], [], [], wait_seconds)[0]:
            self._frontend.dispatcher.dispatch(engine.receive())
            wait_seconds = 0.0

    def _on_event(self, generation: Generation, _: Event | None) -> None:
        if generation.ended:
            self._ended.append(generation)

    def _finish(self, generation: Generation) -> None:
        self._window.remove(generation.id, generation.output_tokens)
        self._tally.reused_tokens += generation.cache.cached_tokens
        self._tally.output_tokens += generation.output_tokens
        line = self._lines.pop(generation.id)
        line.ended[generation.id] = generation
        if len(line.ended) == len(line.body.jobs):
            self._write(line, [line.ended[job.submit.request_id] for job in line.body.jobs])

    def _write(self, line: _OpenLine, generations: list[Generation]) -> None:
        for generation in generations:
            if generation.error is not None:
                return self._fail(line.recipient, labelled_error(generation.request, generation.error))
        try:
            result = line.recipient.response(line.body.writer.whole(generations))
        except BaseException as error:
            return self._fail(line.recipient, error)
        self._output.append(result)
        self._tally.done += 1

    def _fail(self, recipient: Recipient, error: BaseException) -> None:
        self._output.append(recipient.failure(error))
        self._tally.failed += 1
