"""Sends commands to the engine, and hands each of its events to whoever waits for it."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

from trunkline.errors import EngineError, RequestError, TrunklineError
from trunkline.frontend.generation import Generation, Listener
from trunkline.frontend.prepare import Job
from trunkline.messages import (
    Abort,
    Command,
    Event,
    Failed,
    Flush,
    Generated,
    ListPins,
    Pins,
    Prefilled,
    Report,
    Stats,
    Unpin,
)
from trunkline.records import NamedPin, Speculation
from trunkline.text.tokenizer import Tokenizer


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
        self._questions: dict[int, Future[list[NamedPin]]] = {}
        self.waiting_by_tenant: Counter[str] = Counter()
        self.stats = Stats()
        self.last_report_time = time.monotonic()
        self.closed_because: str | None = None

    def submit(self, job: Job, listener: Listener) -> Generation:
        generation = Generation(job, self._tokenizer, listener)
        with self._lock:
            self._check_open()
            self._generations[generation.id] = generation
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
        answer: Future[list[NamedPin]] = Future()
        answer.set_running_or_notify_cancel()  # a command that has been sent cannot be cancelled
        with self._lock:
            self._check_open()
            self._questions[command.request_id] = answer
            self._send(command)
        return answer

    def dispatch(self, report: Report) -> None:
        with self._lock:
            self.stats = report.stats
            self.last_report_time = time.monotonic()
            for event in report.events:
                if generation := self._generations.get(event.request_id):
                    self._apply(generation, event)
                elif answer := self._questions.pop(event.request_id, None):
                    if isinstance(event, Failed):
                        answer.set_exception(EngineError(event.message))
                    else:
                        answer.set_result(event.pins if isinstance(event, Pins) else [])

    def close(self, reason: str) -> None:
        """Fails everything that is open, and everything that comes later."""
        with self._lock:
            self.closed_because = self.closed_because or reason
            for generation in list(self._generations.values()):
                self._fail(generation, EngineError(reason))
            while self._questions:
                self._questions.popitem()[1].set_exception(EngineError(reason))

    def _apply(self, generation: Generation, event: Event) -> None:
        if generation.waiting:
            self._leave_queue(generation)
        if isinstance(event, Generated):
            choice = generation.choices[event.choice]
            if choice.finish_reason is not None:  # sent before the engine heard of a stop string
                return
            choice.add(event)
            if event.verified:
                generation.speculation += Speculation(1, len(event.tokens))
            if choice.finish_reason is not None:
                self._end_choice(generation, event)
        elif isinstance(event, Prefilled):
            generation.cache, generation.prompt_scores = event.cache, event.prompt_scores
        elif isinstance(event, Failed):
            kind = PinBudgetError if event.cause == "pin_budget" else NotFiniteError
            self._fail(generation, kind(event.message))
            return
        generation.listener(generation, event)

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
