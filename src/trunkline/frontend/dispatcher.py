"""Sends commands to the engine, and hands each of its events to whoever waits for it."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from trunkline.errors import EngineError, GenerationError, GrammarError, PinBudgetError, TrunklineError
from trunkline.frontend.generation import Generation, Listener
from trunkline.frontend.journal import Journal
from trunkline.frontend.misses import describe_miss
from trunkline.frontend.prepare import PreparedRequest, new_request_id
from trunkline.messages import (
    Abort,
    CatchUp,
    Command,
    Done,
    Event,
    Explain,
    Failed,
    Flush,
    Flushed,
    Generated,
    ListPins,
    LookUpPrefix,
    Prefilled,
    ReadAheadRequest,
    Report,
    Stats,
    TakeSnapshot,
    Unpin,
)
from trunkline.records import SpeculationCounts
from trunkline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_Answer = TypeVar("_Answer", bound=Event)
_ERROR_BY_CAUSE: dict[str, type[TrunklineError]] = {
    "pin_budget": PinBudgetError,
    "grammar": GrammarError,
    "not_finite": GenerationError,
    "not_erased": EngineError,
    "not_stored": EngineError,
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
        self._flushes: Counter[str] = Counter()  # by tenant
        self.stats = Stats()
        self.on_flush: list[Callable[[str], None]] = []  # each erases what it holds of a tenant's text
        self.last_report_time = time.monotonic()
        self.closed_because: str | None = None

    def submit(self, job: PreparedRequest, listener: Listener) -> Generation:
        generation = Generation(job, self._tokenizer, listener)
        with self._lock:
            self._check_open()
            generation.flush_epoch = self._flushes[job.request.tenant]
            self._generations[generation.id] = generation
            self.waiting_by_tenant[job.request.tenant] += 1
            self._send(job.submit)
        return generation

    def read_ahead(self, reading: ReadAheadRequest) -> None:
        with self._lock:
            self._check_open()
            self._send(reading)

    def was_flushed(self, generation: Generation) -> bool:
        """Whether its tenant has flushed since it was submitted, so that nothing of it may be kept."""
        return generation.flush_epoch < self._flushes[generation.request.tenant]

    def abort(self, job: PreparedRequest) -> None:
        """Harmless if the job has ended, or was never submitted."""
        with self._lock:
            if generation := self._generations.get(job.submit.request_id):
                self._forget(generation)
                self._send(Abort(generation.id))

    def ask(
        self,
        command: Flush | Unpin | ListPins | Explain | TakeSnapshot | LookUpPrefix | CatchUp,
        kind: type[_Answer],
    ) -> Future[_Answer]:
        """The engine's answer, which is an event of that `kind`, or else an `EngineError`."""
        answer: Future[_Answer] = Future()
        answer.set_running_or_notify_cancel()  # a command that has been sent cannot be cancelled
        with self._lock:
            self._check_open()
            self._questions[command.request_id] = answer
            self._send(command)
        return answer

    def flush(self, tenant: str) -> Future[Done]:
        self._forget_text(tenant)
        return self.ask(Flush(new_request_id(), tenant), Done)

    def dispatch(self, report: Report) -> None:
        for event in report.events:
            if isinstance(event, Flushed):  # on another replica
                self._forget_text(event.tenant)
        with self._lock:
            self.stats = report.stats
            self.last_report_time = time.monotonic()
            for event in report.events:
                if isinstance(event, Flushed):
                    continue
                if generation := self._generations.get(event.request_id):
                    self._apply_or_fail(generation, event)
                elif answer := self._questions.pop(event.request_id, None):
                    _resolve_answer(answer, event)

    def close(self, reason: str) -> None:
        """Fails everything that is open, and everything that comes later."""
        with self._lock:
            self.closed_because = self.closed_because or reason
            for generation in list(self._generations.values()):
                self._fail(generation, EngineError(reason))
            while self._questions:
                self._questions.popitem()[1].set_exception(EngineError(reason))

    def _forget_text(self, tenant: str) -> None:
        """The journal's sums stay, and open requests will bring it no text."""
        with self._lock:
            self._flushes[tenant] += 1
            self.journals[tenant].erase_text()
        for forget in self.on_flush:  # unlocked, since they may call back
            forget(tenant)

    def _apply_or_fail(self, generation: Generation, event: Event) -> None:
        """Whatever goes wrong in reading one reply, the report's other events still reach theirs."""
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
        elif isinstance(event, Prefilled):
            self._finish_prompt(generation, event)
        elif isinstance(event, Failed):
            self._fail(generation, _as_error(event))
            return
        generation.listener(generation, event)

    def _finish_prompt(self, generation: Generation, event: Prefilled) -> None:
        job = generation.job
        generation.cache, generation.prompt_scores = event.cache, event.prompt_scores
        generation.miss = describe_miss(event.miss, job, self._tokenizer)
        # A pin asks for no token, and is nobody's wait.
        if job.submit.sampling.max_tokens and not self.was_flushed(generation):
            self.journals[job.request.tenant].add(generation, generation.submitted_at)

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

    def _check_open(self) -> None:
        if self.closed_because is not None:
            raise EngineError(self.closed_because)


def _as_error(failure: Failed) -> TrunklineError:
    return _ERROR_BY_CAUSE[failure.cause](failure.message)


def _resolve_answer(answer: Future[Any], event: Event) -> None:
    if isinstance(event, Failed):
        answer.set_exception(_as_error(event))
    else:
        answer.set_result(event)
