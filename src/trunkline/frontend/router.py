"""Sends commands to the engine, and hands each of its events to whoever waits for it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from trunkline.errors import EngineError, RequestError, TrunklineError
from trunkline.frontend.generation import Generation, Listener
from trunkline.frontend.journal import Journal
from trunkline.frontend.misses import describe_miss
from trunkline.frontend.prepare import Job
from trunkline.messages import (
    Abort,
    Command,
    Done,
    Event,
    Explain,
    Failed,
    Flush,
    Flushed,
    Generated,
    ListPins,
    Locate,
    Pins,
    Prefilled,
    Report,
    Stats,
    Survey,
    Unpin,
)
from trunkline.records import NamedPin, Speculation
from trunkline.text.tokenizer import Tokenizer

_Answer = TypeVar("_Answer", bound=Event)


class PinBudgetError(RequestError):
    """A named pin that the budget cannot hold."""


class NotFiniteError(EngineError):
    """The model's output for one request was not a number. The engine goes on."""


class Router:
    """Safe from any thread. Listeners run on the thread that calls `dispatch`, and must not block."""

    def __init__(self, send: Callable[[Command], None], tokenizer: Tokenizer) -> None:
        self._send = send
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._generations: dict[int, Generation] = {}
        self._questions: dict[int, Future[Any]] = {}
        self._submit_times: dict[int, float] = {}
        self.journals: defaultdict[str, Journal] = defaultdict(Journal)
        self.waiting_by_tenant: Counter[str] = Counter()
        self.stats = Stats()
        self.on_flushed: list[Callable[[str], None]] = []  # told of a tenant that another replica flushed
        self.last_report_time = time.monotonic()
        self.closed_because: str | None = None

    def submit(self, job: Job, listener: Listener) -> Generation:
        generation = Generation(job, self._tokenizer, listener)
        with self._lock:
            self._check_open()
            self._generations[generation.id] = generation
            self._submit_times[generation.id] = time.monotonic()
            self.waiting_by_tenant[job.request.tenant] += 1
            self._send(job.submit)
        return generation

    def abort(self, job: Job) -> None:
        """Harmless if the job has ended, or was never submitted."""
        with self._lock:
            if generation := self._generations.get(job.submit.request_id):
                self._forget(generation)
                self._send(Abort(generation.id))

    def ask(self, command: Flush | Unpin | ListPins) -> Future[list[NamedPin]]:
        """The answer holds the pins that the engine listed; none for a flush."""
        if isinstance(command, Flush):
            self._tokenizer.forget(command.tenant)
        return self._ask(command)

    def inquire(self, command: Explain | Survey | Locate, answer: type[_Answer]) -> Future[_Answer]:
        """The answer is the engine's own event."""
        return self._ask(command)

    def dispatch(self, report: Report) -> None:
        for tenant in [event.tenant for event in report.events if isinstance(event, Flushed)]:
            for forget in (self._tokenizer.forget, *self.on_flushed):  # unlocked, since they may call back
                forget(tenant)
        with self._lock:
            self.stats = report.stats
            self.last_report_time = time.monotonic()
            for event in report.events:
                if isinstance(event, Flushed):
                    self._erase_journal(event.tenant)
                elif generation := self._generations.get(event.request_id):
                    self._apply(generation, event)
                elif answer := self._questions.pop(event.request_id, None):
                    _settle(answer, event)

    def close(self, reason: str) -> None:
        """Fails everything that is open, and everything that comes later."""
        with self._lock:
            self.closed_because = self.closed_because or reason
            for generation in list(self._generations.values()):
                self._fail(generation, EngineError(reason))
            while self._questions:
                self._questions.popitem()[1].set_exception(EngineError(reason))

    def _ask(self, command: Flush | Unpin | ListPins | Explain | Survey | Locate) -> Future[Any]:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # a command that has been sent cannot be cancelled
        with self._lock:
            self._check_open()
            self._questions[command.request_id] = answer
            if isinstance(command, Flush):
                self._erase_journal(command.tenant)
            self._send(command)
        return answer

    def _erase_journal(self, tenant: str) -> None:
        """The sums stay. Text goes, and open requests will bring none."""
        self.journals[tenant].recent.clear()
        for generation in self._generations.values():
            if generation.request.tenant == tenant:
                self._submit_times.pop(generation.id, None)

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
                generation.speculation += Speculation(1, choice.token_count - before)
            if choice.finish_reason is not None:
                self._end_choice(generation, event)
        elif isinstance(event, Prefilled):
            self._finish_prompt(generation, event)
        elif isinstance(event, Failed):
            kind = PinBudgetError if event.cause == "pin_budget" else NotFiniteError
            self._fail(generation, kind(event.message))
            return
        generation.listener(generation, event)

    def _finish_prompt(self, generation: Generation, event: Prefilled) -> None:
        job = generation.job
        generation.cache, generation.prompt_scores = event.cache, event.prompt_scores
        generation.miss = describe_miss(event.miss, job, self._tokenizer)
        # Pins and reading ahead ask for no token, and are nobody's wait.
        if job.submit.sampling.max_tokens and (submitted_at := self._submit_times.get(generation.id)):
            self.journals[job.request.tenant].add(generation, submitted_at)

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
        self._submit_times.pop(generation.id, None)
        if generation.waiting:
            self._leave_queue(generation)

    def _leave_queue(self, generation: Generation) -> None:
        generation.waiting = False
        self.waiting_by_tenant[generation.request.tenant] -= 1

    def _check_open(self) -> None:
        if self.closed_because is not None:
            raise EngineError(self.closed_because)


def _settle(answer: Future[Any], event: Event) -> None:
    match event:
        case Failed():
            answer.set_exception(EngineError(event.message))
        case Pins():
            answer.set_result(event.pins)
        case Done():
            answer.set_result([])
        case _:
            answer.set_result(event)
