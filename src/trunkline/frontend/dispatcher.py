"""Sends commands to the engine, and hands each of its events to whoever waits for it."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from trunkline.errors import EngineError, GenerationError, GrammarError, PinBudgetError, TrunklineError
from trunkline.frontend.generation import Generation, Listener
from trunkline.frontend.journal import Journal
from trunkline.frontend.misses import describe_miss
from trunkline.frontend.pins.directory import PinDirectory
from trunkline.frontend.prepare import PreparedRequest, new_request_id
from trunkline.messages import (
    Abort,
    Command,
    Done,
    Event,
    Failed,
    Flush,
    Flushed,
    Generated,
    Prefilled,
    Progress,
    Question,
    ReadAheadRequest,
    Report,
    Stats,
)
from trunkline.records import FlushEpochs, SpeculationCounts
from trunkline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_Answer = TypeVar("_Answer", bound=Event)
_ERROR_BY_CAUSE: dict[str, type[TrunklineError]] = {
    "pin_budget": PinBudgetError,
    "grammar": GrammarError,
    "not_finite": GenerationError,
    "internal": GenerationError,
}


class EventDispatcher:
    """Safe from any thread. Listeners run on the thread that calls `dispatch`, and must not block."""

    def __init__(self, send: Callable[[Command], None], tokenizer: Tokenizer) -> None:
        self._send = send
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._generations: dict[int, Generation] = {}
        self._questions: dict[int, Future[Any]] = {}
        self.journals: defaultdict[str, Journal] = defaultdict(Journal)
        self.waiting_by_tenant: Counter[str] = Counter()
        self.epochs = FlushEpochs()
        self.stats = Stats()
        self.pins = PinDirectory()
        self.on_flush: list[Callable[[str], None]] = []  # each erases what it holds of a tenant's text
        self.last_report_time = time.monotonic()
        self.closed_because: str | None = None

    def submit(self, job: PreparedRequest, listener: Listener) -> Generation:
        generation = Generation(job, self._tokenizer, listener)
        with self._lock:
            self.check_open()
            generation.epoch = self.epochs[generation.namespace.tenant]
            self._generations[generation.id] = generation
            self.waiting_by_tenant[job.request.tenant] += 1
            self._send(replace(job.submit, epoch=generation.epoch))
        return generation

    def read_ahead(self, generation: Generation, turn: ReadAheadRequest) -> None:
        with self._lock:
            self.check_open()
            if self.epochs.is_current(generation):
                self._send(replace(turn, epoch=generation.epoch))

    def abort(self, job: PreparedRequest) -> None:
        """Harmless if the job has ended, or was never submitted."""
        with self._lock:
            if generation := self._generations.get(job.submit.request_id):
                self._forget(generation)
                self._send(Abort(generation.id))

    def ask(self, command: Question, kind: type[_Answer]) -> Future[_Answer]:
        """The engine's answer, which is an event of that `kind`, or else an `EngineError`."""
        answer: Future[_Answer] = Future()
        answer.set_running_or_notify_cancel()  # a command that has been sent cannot be cancelled
        with self._lock:
            self.check_open()
            self._questions[command.request_id] = answer
            if isinstance(command, Flush):  # under the lock, so that no request gets between the two
                self._next_epoch(command.tenant)
            self._send(command)
        return answer

    def flush(self, tenant: str) -> Future[Done]:
        answer = self.ask(Flush(new_request_id(), tenant), Done)
        self._call_on_flush(tenant)
        return answer

    def open_pins(self, tenant: str) -> dict[str, Generation]:
        """The named pins that are being computed."""
        with self._lock:
            ours = [each for each in self._generations.values() if each.namespace.tenant == tenant]
        return {pin.name: each for each in ours for pin in each.job.submit.pins if pin.name is not None}

    def dispatch(self, report: Report) -> None:
        events = report.events
        self.pins.update(report.pins)  # first, so that a pin can be named as soon as its request is answered
        for event in events:
            if isinstance(event, Flushed):  # on another replica
                with self._lock:
                    self._next_epoch(event.tenant)
                self._call_on_flush(event.tenant)
        with self._lock:
            self.stats = report.stats
            self.last_report_time = time.monotonic()
            for event in events:
                if generation := self._generations.get(event.request_id):
                    self._apply_or_fail(generation, event)
                elif answer := self._questions.pop(event.request_id, None):
                    if isinstance(event, Failed):
                        answer.set_exception(_as_error(event))
                    else:
                        answer.set_result(event)

    def close(self, reason: str) -> None:
        """Fails everything that is open, and everything that comes later."""
        with self._lock:
            self.closed_because = self.closed_because or reason
            for generation in list(self._generations.values()):
                self._fail(generation, EngineError(reason))
            while self._questions:
                self._questions.popitem()[1].set_exception(EngineError(reason))

    def _next_epoch(self, tenant: str) -> None:
        self.epochs[tenant] += 1
        self.journals[tenant].erase_text()

    def _call_on_flush(self, tenant: str) -> None:
        for forget in self.on_flush:  # without the lock, since they may call back
            forget(tenant)

    def _apply_or_fail(self, generation: Generation, event: Event) -> None:
        """An error in one reply fails only that reply."""
        try:
            self._apply(generation, event)
        except Exception as error:
            logger.exception("a reply could not be read")
            if generation.id in self._generations:
                self._send(Abort(generation.id))
                self._fail(generation, GenerationError(f"the reply could not be read: {error!r}"))

    def _apply(self, generation: Generation, event: Event) -> None:
        if generation.waiting:
            self._leave_queue(generation)
        if isinstance(event, Generated):
            choice = generation.choices[event.choice]
            if choice.finish_reason is not None:  # sent before the engine heard of a stop string
                return
            before = choice.token_count
            choice.add(event)
            if event.verified:  # a stop string may have cut its tokens short
                generation.speculation += SpeculationCounts(1, choice.token_count - before)
            if choice.finish_reason is not None:
                self._end_choice(generation, event)
        elif isinstance(event, Progress):
            generation.progress = event
        elif isinstance(event, Prefilled):
            self._finish_prompt(generation, event)
        elif isinstance(event, Failed):
            self._fail(generation, _as_error(event))
            return
        generation.listener(generation, event)

    def _finish_prompt(self, generation: Generation, event: Prefilled) -> None:
        job = generation.job
        generation.cache = replace(event.cache, truncated_messages=job.truncated_messages)
        generation.prompt_scores = event.prompt_scores
        generation.miss = describe_miss(event.miss, job, self._tokenizer)
        # A request for no tokens only sets a pin, and has no time to first token.
        if job.submit.sampling.max_tokens and self.epochs.is_current(generation):
            self.journals[job.request.tenant].add(generation)

    def _end_choice(self, generation: Generation, event: Generated) -> None:
        if event.finish_reason is None:
            self._send(Abort(generation.id, event.choice))
        generation.open_choices -= 1
        if generation.ended:
            self._forget(generation)

    def _fail(self, generation: Generation, error: TrunklineError) -> None:
        generation.error = error
        self._forget(generation)
        generation.listener(generation, None)

    def _forget(self, generation: Generation) -> None:
        del self._generations[generation.id]
        if generation.waiting:
            self._leave_queue(generation)

    def _leave_queue(self, generation: Generation) -> None:
        generation.waiting = False
        self.waiting_by_tenant[generation.request.tenant] -= 1

    def check_open(self) -> None:
        if self.closed_because is not None:
            raise EngineError(self.closed_because)


def _as_error(failure: Failed) -> TrunklineError:
    return _ERROR_BY_CAUSE.get(failure.cause, EngineError)(failure.message)
