"""Compiles grammars and computes their masks on threads of its own, so that a slow one delays nobody else."""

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
_WAIT_SECONDS_A_MASK = 0.00025
_QUICK_THREADS = 4  # a grammar takes one of these until it has shown that it is slow


@dataclass(eq=False)
class _Guide:
    """One request's grammar, and the masks that it is yet to give."""

    matchers: Matchers | None = None
    asked: deque[tuple[MaskQuery, Future[bytes]]] = field(default_factory=deque)
    working: bool = False
    slow: bool = False  # as its last mask was


class Grammars:
    def __init__(self, source: ModelSource, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self._vocab_size = vocab_size
        self._vocabulary: LLTokenizer | str
        try:  # at start-up, since it holds the interpreter's lock for a second or two
            self._vocabulary = load_vocabulary(source, vocab_size, eos_tokens)
        except (StartupError, ValueError) as error:  # the model still serves requests without a grammar
            self._vocabulary = f"grammars cannot be used with this model's tokenizer: {error}"
        self._guides: dict[int, _Guide] = {}
        self._lock = threading.Lock()
        self._quick = ThreadPoolExecutor(_QUICK_THREADS, "trunkline-masks")
        self._slow = ThreadPoolExecutor(1, "trunkline-slow-masks")

    def masks(self, queries: Sequence[MaskQuery]) -> list[Future[bytes]]:
        masks, expected = [Future[bytes]() for _ in queries], []
        with self._lock:
            for query, mask in zip(queries, masks, strict=True):
                guide = self._guides.setdefault(query.request_id, _Guide())
                guide.asked.append((query, mask))
                if not guide.slow:
                    expected.append(mask)
                if not guide.working:
                    guide.working = True
                    (self._slow if guide.slow else self._quick).submit(self._work, guide)
        wait(expected, _QUICK_SECONDS + _WAIT_SECONDS_A_MASK * len(expected))
        return masks

    def forget(self, request_id: int) -> None:
        with self._lock:
            if guide := self._guides.pop(request_id, None):
                guide.asked.clear()

    def _work(self, guide: _Guide) -> None:
        """The slow take turns on one thread, a mask at a time."""
        while asked := self._next(guide):
            query, mask = asked
            if not mask.set_running_or_notify_cancel():
                continue
            started = time.thread_time()
            try:
                answer = self._mask(guide, query)
            except BaseException as error:  # a panic in the library is no `Exception`
                mask.set_exception(error.with_traceback(None))
                continue
            guide.slow = time.thread_time() - started > _QUICK_SECONDS
            mask.set_result(answer)
            if guide.slow:
                self._slow.submit(self._work, guide)
                return

    def _next(self, guide: _Guide) -> tuple[MaskQuery, Future[bytes]] | None:
        with self._lock:
            guide.working = bool(guide.asked)
            return guide.asked.popleft() if guide.asked else None

    def _mask(self, guide: _Guide, query: MaskQuery) -> bytes:
        if isinstance(self._vocabulary, str):
            raise GrammarError(self._vocabulary)
        guide.matchers = guide.matchers or Matchers(self._vocabulary, self._vocab_size, query.sampling)
        return guide.matchers.mask_after(query.choice, query.output)
