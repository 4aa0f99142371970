"""Compiles grammars and computes their masks on other threads, so that a slow one delays nobody else."""

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from llguidance import LLTokenizer

from trunkline.errors import GrammarError, StartupError
from trunkline.plan import MaskQuery
from trunkline.runner.matching import Matchers, load_vocabulary
from trunkline.sources.source import ModelSource

_QUICK_SECONDS = 0.002  # of a core, for one mask; most take a tenth of this
_WAIT_SECONDS_PER_MASK = 0.00025
_QUICK_THREADS = 4  # a grammar takes one of these until it has shown that it is slow


@dataclass(eq=False)
class _RequestMasks:
    """One request's grammar, and the masks that are still to be computed."""

    matchers: Matchers | None = None
    pending: deque[tuple[MaskQuery, Future[bytes]]] = field(default_factory=deque)
    working: bool = False
    slow: bool = False  # whether its last mask was


class Grammars:
    def __init__(self, source: ModelSource, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self._vocab_size = vocab_size
        self._vocabulary: LLTokenizer | str
        try:  # at start-up, since it holds the interpreter's lock for a second or two
            self._vocabulary = load_vocabulary(source, vocab_size, eos_tokens)
        except (StartupError, ValueError) as error:  # the model still serves requests without a grammar
            self._vocabulary = f"grammars cannot be used with this model's tokenizer: {error}"
        self._requests: dict[int, _RequestMasks] = {}
        self._lock = threading.Lock()
        self._quick = ThreadPoolExecutor(_QUICK_THREADS, "trunkline-masks")
        self._slow = ThreadPoolExecutor(1, "trunkline-slow-masks")

    def masks(self, queries: Sequence[MaskQuery]) -> list[Future[bytes]]:
        masks, expected = [Future[bytes]() for _ in queries], []
        with self._lock:
            for query, mask in zip(queries, masks, strict=True):
                request = self._requests.setdefault(query.request_id, _RequestMasks())
                request.pending.append((query, mask))
                if not request.slow:
                    expected.append(mask)
                if not request.working:
                    request.working = True
                    (self._slow if request.slow else self._quick).submit(self._work, request)
        wait(expected, _QUICK_SECONDS + _WAIT_SECONDS_PER_MASK * len(expected))
        return masks

    def forget(self, request_id: int) -> None:
        with self._lock:
            if request := self._requests.pop(request_id, None):
                request.pending.clear()

    def _work(self, request: _RequestMasks) -> None:
        """Computes a request's pending masks. Slow grammars share one thread, and take turns by the mask."""
        while pending := self._next_query(request):
            query, mask = pending
            if not mask.set_running_or_notify_cancel():
                continue
            started = time.thread_time()
            try:
                answer = self._mask(request, query)
            except BaseException as error:  # a panic in the library is no `Exception`
                mask.set_exception(error.with_traceback(None))
                continue
            request.slow = time.thread_time() - started > _QUICK_SECONDS
            mask.set_result(answer)
            if request.slow:
                self._slow.submit(self._work, request)
                return

    def _next_query(self, request: _RequestMasks) -> tuple[MaskQuery, Future[bytes]] | None:
        with self._lock:
            request.working = bool(request.pending)
            return request.pending.popleft() if request.pending else None

    def _mask(self, request: _RequestMasks, query: MaskQuery) -> bytes:
        if isinstance(self._vocabulary, str):
            raise GrammarError(self._vocabulary)
        request.matchers = request.matchers or Matchers(self._vocabulary, self._vocab_size, query.sampling)
        return request.matchers.mask_after(query.choice, query.output)
