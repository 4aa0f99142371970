"""A call's requests, from their submission to their replies, without the waiting.

Each kind of call posts to a queue of its caller's, from the thread that reads the engine's reports. The
caller waits on that queue, by blocking or by awaiting, and hands back what it gets.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from trunkline.errors import EngineError, RequestError
from trunkline.frontend.generation import Generation, Listener, Output
from trunkline.frontend.pins.prefix import read_prefix
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import labelled_error
from trunkline.llm.arguments import Batch, Item, Unread
from trunkline.llm.core import Core
from trunkline.llm.progress import ProgressBar
from trunkline.llm.replies import ParseError, Piece, Reply, make_completions, make_piece, make_reply
from trunkline.messages import Event, Generated
from trunkline.records import Score


class _Requests:
    def __init__(self) -> None:
        self._open: dict[int, tuple[Core, PreparedRequest]] = {}
        self.is_closed = False

    def close(self) -> None:
        """Cancels the requests that are open. It is safe from any thread, at any time."""
        self.is_closed = True
        for core, job in self._open.copy().values():
            core.abort(job)
            self._forget(job)

    def _submit(self, core: Core, job: PreparedRequest, listener: Listener) -> None:
        self._open[job.submit.request_id] = core, job  # first, in case of Ctrl-C
        core.frontend.dispatcher.submit(job, listener)
        if self.is_closed:  # meanwhile, and perhaps too early for the engine to have heard of it
            core.abort(job)

    def _forget(self, job: PreparedRequest) -> None:
        self._open.pop(job.submit.request_id, None)


class Call(_Requests, ABC):
    """Requests that are awaited whole: `start`, then `receive` until `is_done`, then `close`."""

    @abstractmethod
    def start(self, core: Core, post: Callable[[Generation], None]) -> None: ...

    @abstractmethod
    def receive(self, core: Core, generation: Generation) -> None: ...

    @property
    @abstractmethod
    def result(self) -> Any: ...

    @property
    def is_done(self) -> bool:
        return not self._open

    def _submit_whole(self, core: Core, job: PreparedRequest, post: Callable[[Generation], None]) -> None:
        self._submit(core, job, lambda generation, _: post(generation) if generation.ended else None)


class PinCall(Call):
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self._arguments = arguments
        self._tokens = 0

    def start(self, core: Core, post: Callable[[Generation], None]) -> None:
        self._submit_whole(core, core.frontend.preparer.prepare_pin(read_prefix(self._arguments), ""), post)

    def receive(self, core: Core, generation: Generation) -> None:
        self._forget(generation.job)
        if generation.error:
            raise generation.error
        self._tokens = len(generation.prompt)

    @property
    def result(self) -> int:
        return self._tokens


class BatchCall(Call):
    """`generate` or `chat`. Every item is checked before any runs."""

    def __init__(self, batch: Batch, *, progress: bool, return_exceptions: bool) -> None:
        super().__init__()
        self._batch = batch
        self._shows_progress = progress
        self._returns_exceptions = return_exceptions
        self._progress: ProgressBar | None = None
        self._items: dict[int, tuple[int, Item]] = {}  # by request id, each with its place in the list
        self._results: list[Reply | Exception | None] = []

    def start(self, core: Core, post: Callable[[Generation], None]) -> None:
        core.frontend.dispatcher.check_open()
        unread = self._batch.split()
        self._results = [None] * len(unread)
        if self._shows_progress:
            self._progress = ProgressBar(len(unread))
        jobs = [self._prepare(core, index, each) for index, each in enumerate(unread)]
        for job in filter(None, jobs):
            try:
                self._submit_whole(core, job, post)
            except EngineError as error:
                self._forget(job)
                self._fail(self._items.pop(job.submit.request_id)[0], error)

    def receive(self, core: Core, generation: Generation) -> None:
        self._forget(generation.job)
        index, item = self._items.pop(generation.id)
        try:
            reply = _finish(core, generation, item, [choice.take().scores for choice in generation.choices])
        except Exception as error:  # a validator may raise anything
            self._fail(index, error)
        else:
            self._record(index, reply)

    @property
    def result(self) -> Any:
        return self._results if self._batch.is_list else self._results[0]

    def close(self) -> None:
        super().close()
        if self._progress:
            self._progress.close()

    def _prepare(self, core: Core, index: int, unread: Unread) -> PreparedRequest | None:
        if self.is_closed:
            return None
        try:
            item = unread.read()
            job = core.frontend.prepare(item.request, batch_size=len(self._results))
        except Exception as error:
            if isinstance(error, RequestError) and unread.has_own_options:  # so any field may be its own
                error.item = unread.name
            self._fail(index, error)
            return None
        self._items[job.submit.request_id] = index, item
        return job

    def _fail(self, index: int, error: Exception) -> None:
        if not self._returns_exceptions:
            raise error
        self._record(index, error)

    def _record(self, index: int, result: Reply | Exception) -> None:
        self._results[index] = result
        if self._progress:
            self._progress.add(result)


class Delta(NamedTuple):
    """What one step added to a choice."""

    generation: Generation
    choice: int
    output: Output
    is_last: bool


Update: TypeAlias = Delta | Exception | None  # None ends the stream


class StreamCall(_Requests):
    """`start`, then `receive` each update. What is posted refers to no stream, so a dropped one is freed."""

    def __init__(self, item: Item, post: Callable[[Update], None]) -> None:
        super().__init__()
        self._item = item
        self._post = post
        self._scores: defaultdict[int, list[Score]] = defaultdict(list)  # by choice

    def start(self, core: Core) -> None:
        post = self._post  # the listener must not keep the engine alive, by way of self

        def listen(generation: Generation, event: Event | None) -> None:
            # Taken here, since the reader of the stream would race with the next token.
            if isinstance(event, Generated):
                output = generation.choices[event.choice].take()
                post(Delta(generation, event.choice, output, generation.ended))
            elif generation.error:
                post(generation.error)

        self._submit(core, core.frontend.prepare(self._item.request), listen)

    def receive(self, core: Core, update: Update) -> Piece | None:
        if isinstance(update, Exception):
            raise update
        if update is None:
            return None
        generation = update.generation
        piece = make_piece(generation.request, update.choice, update.output)
        self._scores[update.choice] += piece.logprobs or ()
        if not update.is_last:
            return piece
        self._forget(generation.job)
        scores = [self._scores[index] for index in range(len(generation.choices))]
        try:
            reply = _finish(core, generation, self._item, scores)
        except ParseError as error:
            self._post(error)  # after the last of the text
            return piece
        self.close()
        return replace(piece, reply=reply)

    def close(self) -> None:
        super().close()
        self._post(None)

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Ctrl-C and a task's cancellation count too."""
        try:
            yield
        except BaseException:
            self.close()
            raise


def _finish(core: Core, generation: Generation, item: Item, scores: Sequence[Sequence[Score]]) -> Reply:
    if generation.error:
        raise labelled_error(generation.request, generation.error)
    core.frontend.read_ahead.offer(generation)
    choices = make_completions(generation, scores)
    failure = item.format.parse_each(choices) if item.format else None
    reply = make_reply(generation, choices)
    if failure:
        failure.reply, failure.item = reply, item.request.item
        raise failure
    return reply
