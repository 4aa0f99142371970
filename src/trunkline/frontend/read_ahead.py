"""Computes finished turns in the form that the next turn will send them, while the engine is idle."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.frontend.prepare import Job, Preparer
from trunkline.frontend.router import Router
from trunkline.messages import Event
from trunkline.text.reply import as_message

_MAX_PENDING = 8


class ReadAhead:
    """Safe from any thread. Its own thread lives only while there is something to read."""

    def __init__(self, preparer: Preparer, router: Router) -> None:
        self._preparer = preparer
        self._router = router
        self._lock = threading.Lock()
        self._pending: deque[Generation] = deque(maxlen=_MAX_PENDING)
        self._callers = 0
        self._working = False
        self._job: Job | None = None
        self._job_over = threading.Event()
        router.on_flush += [self.forget, preparer.forget]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a real request. An interrupted reading keeps its finished chunks, and goes on afterwards."""
        with self._lock:
            self._callers += 1
            self._interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if self._pending and not self._callers and not self._working:
                    self._working = True
                    threading.Thread(target=self._work, name="trunkline-read-ahead", daemon=True).start()

    def offer(self, generation: Generation) -> None:
        """Call it while paused, with a generation that has ended well."""
        choice, *others = generation.choices
        if not others and self._preparer.may_rewrite(generation.job, choice.parts):
            with self._lock:
                if not self._router.was_flushed(generation):
                    self._pending.append(generation)

    def forget(self, tenant: str) -> None:
        """At a flush, which a later reading would undo."""
        with self._lock:
            for generation in [each for each in self._pending if each.request.tenant == tenant]:
                self._pending.remove(generation)
            if self._job is not None and self._job.request.tenant == tenant:
                self._interrupt()

    def _interrupt(self) -> None:
        if self._job is not None:
            self._router.abort(self._job)
            self._job = None
            self._job_over.set()

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._callers or not self._pending:
                    self._working = False
                    return
                generation = self._pending[-1]
            finished = True
            with contextlib.suppress(TrunklineError):  # the turn no longer fits, or the engine has stopped
                finished = self._read(generation)
            with self._lock:
                if finished and generation in self._pending:
                    self._pending.remove(generation)

    def _read(self, generation: Generation) -> bool:
        """False if it was interrupted."""
        (choice,) = generation.choices
        try:
            job = self._preparer.prepare_next_turn(
                generation.job, as_message(choice.parts), choice.all_tokens
            )
        finally:
            if self._router.was_flushed(generation):  # meanwhile, and its text has been remembered again
                self._preparer.forget(generation.request.tenant)
        if job is None:
            return True
        # The engine hears of another replica's flush before this process does.
        job = replace(job, submit=replace(job.submit, repeats=generation.id))
        with self._lock:
            if self._callers or generation not in self._pending:
                return False
            self._job_over.clear()
            reading = self._router.submit(job, self._listen)
            self._job = job
        self._job_over.wait()
        with self._lock:
            self._job = None
        return reading.ended

    def _listen(self, generation: Generation, event: Event | None) -> None:
        if generation.ended:
            self._job_over.set()
