"""Starts an embedding or rerank model's process, and feeds it requests in slices. Imports no torch."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from importlib.util import find_spec
from pathlib import Path

from trunkline.child_process import ChildProcess
from trunkline.errors import EngineError, GenerationError, RequestError, StartupError
from trunkline.retrieval.files import download
from trunkline.retrieval.messages import Failure, Outcome, Output, RetrievalInfo, Slice, TooLong
from trunkline.retrieval.slicing import Job, Slicer
from trunkline.settings import Settings
from trunkline.sources.kinds import ModelKind


class TextTooLongError(RequestError):
    """Each route words it in its own fields' names."""

    def __init__(self, index: int, size: str) -> None:
        super().__init__(f"text {index} is too long: {size}")
        self.index, self.size = index, size


def fetch(model: str) -> tuple[Path, int]:
    """Downloads the model if need be. Returns its folder, and the size of its weights in bytes."""
    if find_spec("sentence_transformers") is None:
        raise StartupError(f"{model} needs sentence-transformers: run `pip install 'trunkline[embeddings]'`")
    folder, weights = download(model)
    return folder, sum(path.stat().st_size for path in weights)


class RetrievalClient:
    """Starts the process at once; `wait_until_ready` precedes any call but `close`.

    While `is_generating()`, the model leaves most cores to the streams. It is called from another thread.
    """

    def __init__(
        self, settings: Settings, kind: ModelKind, is_generating: Callable[[], bool] = lambda: False
    ) -> None:
        self.settings = settings
        self._is_generating = is_generating
        self._child = ChildProcess("trunkline.retrieval.worker", f"the process of {settings.model_name}")
        self.process = self._child.process
        self._slicer = Slicer()
        self._changed = threading.Condition()  # guards `_slicer` and `_ending`
        self._ending: str | None = None
        self._receiving = threading.Lock()  # the connection must not be closed under its reader
        self._send((settings, kind))

    def wait_until_ready(self) -> None:
        with self._receiving:
            info: RetrievalInfo = self._child.receive_first()
        self.max_tokens, self.dimensions = info.max_tokens, info.dimensions
        threading.Thread(target=self._feed, name="trunkline-retrieval", daemon=True).start()

    def submit(self, job: Job) -> Future[list[Output]]:
        """Never blocks, and is safe from any thread. Cancelling the future drops the work that is left."""
        with self._changed:
            if self._ending is not None:
                raise EngineError(self._ending)
            self._slicer.jobs.append(job)
            self._changed.notify()
        return job.future

    def refuse_requests(self, reason: str) -> None:
        """Fails those that are open, and all that come later."""
        with self._changed:
            self._ending = self._ending or reason
            for job in self._slicer.jobs:
                with contextlib.suppress(InvalidStateError):
                    job.future.set_exception(EngineError(self._ending))
            self._changed.notify()

    def close(self) -> None:
        """Open requests fail. The process holds nothing worth saving, so it is killed."""
        self.refuse_requests(f"{self.settings.model_name} was unloaded")
        self.process.kill()
        self.process.wait()
        with self._receiving:
            self._child.connection.close()

    def _feed(self) -> None:
        while taken := self._next_slice():
            started = time.monotonic()
            try:
                with self._receiving:
                    self._send(Slice([job.items[index] for job, index in taken], self._is_generating()))
                    outcomes: list[Outcome] = self._child.receive()
            except EngineError as error:
                return self.refuse_requests(str(error))
            self._slicer.record(taken, time.monotonic() - started)
            for (job, index), outcome in zip(taken, outcomes, strict=True):
                with contextlib.suppress(InvalidStateError):  # it was cancelled, or has failed already
                    _deliver(job, index, outcome)

    def _next_slice(self) -> list[tuple[Job, int]]:
        """Waits for work. Empty once the client has ended."""
        with self._changed:
            while not (taken := self._slicer.take()) and self._ending is None:
                self._changed.wait()
            return taken

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the next `receive` tells how the process ended
            self._child.connection.send(message)


def _deliver(job: Job, index: int, outcome: Outcome) -> None:
    if isinstance(outcome, TooLong):
        job.future.set_exception(TextTooLongError(index, outcome.size))
    elif isinstance(outcome, Failure):
        job.future.set_exception(GenerationError(outcome.reason))
    else:
        job.outputs[index] = outcome
        if len(job.outputs) == len(job.items):
            job.future.set_result([output for _, output in sorted(job.outputs.items())])
