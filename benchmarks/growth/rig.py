"""The real engine, scheduler and cache around a model that does nothing, and a stopwatch for them."""

import pickle
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from itertools import count
from statistics import fmean

import numpy as np

from trunkline.cache.eviction.policies import POLICIES
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.engine.engine import POLL_SECONDS, Engine
from trunkline.engine.garbage import StepGarbageCollector
from trunkline.engine.worker import GIL_SWITCH_SECONDS
from trunkline.messages import Command, Submit
from trunkline.plan import Span, StateNeeds, StepBudget, StepResult
from trunkline.records import Sampling, Tokens
from trunkline.scheduler.scheduler import Scheduler
from trunkline.tier_jobs import HostCopy
from trunkline.tiers.interface import Storage

VOCABULARY = 150_000


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """This thread's processor time, so that other programs count for little."""
    started = time.thread_time()
    work(*arguments)
    return time.thread_time() - started


class _Outputs:
    """With a look-ahead, a step ends only once the engine has had the chance to launch another."""

    def __init__(self, model: "IdleModel") -> None:
        self._model, self._spans, self._polls = model, model.spans, model.lookahead

    def ready(self) -> bool:
        self._polls -= 1
        return self._polls < 0 or self._spans is not self._model.spans

    def result(self) -> StepResult:
        return StepResult([VOCABULARY - 1] * sum([len(span.samples) for span in self._spans]))


class IdleModel:
    """Also stands for the host tier, which is empty."""

    on_cpu = True

    def __init__(self, lookahead: int) -> None:
        self.lookahead = lookahead
        self.spans: Sequence[Span] = ()  # of the last step

    def launch(self, spans: Sequence[Span]) -> _Outputs:
        self.spans = spans
        return _Outputs(self)

    def finish_deferred_writes(self) -> None:
        pass

    def submit(self, copy: HostCopy) -> None:
        raise AssertionError("there is no host tier")

    def finished(self) -> int:
        return 0


class Rig:
    def __init__(
        self,
        tokens: int,
        eviction: str = "adaptive",
        lookahead: int = 0,
        states: StateNeeds | None = None,
        storage: Storage | None = None,
    ) -> None:
        self.cache = PrefixCache(
            POLICIES[eviction](),
            time.monotonic,
            device_tokens=tokens,
            page_size=16,
            pin_tokens=tokens // 2,
            checkpoint_tokens=states.checkpoint_tokens if states else 0,
        )
        self.model = IdleModel(lookahead)
        scheduler = Scheduler(
            self.cache, StepBudget(alone=512, with_decodes=128), has_storage=bool(storage), states=states
        )
        self.engine = Engine(scheduler, self.model, self.model, storage)
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        self.collector = StepGarbageCollector()
        self.answered = False  # whether the last step had any event
        self._ids = count()
        self._random = np.random.default_rng(0)

    def text(self, length: int) -> Tokens:
        return array("i", self._random.integers(VOCABULARY - 1, size=length, dtype=np.int32).tobytes())

    def request(self, prompt: Tokens, max_tokens: int = 1) -> Submit:
        return Submit(next(self._ids), prompt, Sampling(max_tokens))

    def step(self) -> bool:
        """All that the engine's process does in one round, except for the socket."""
        advanced = self.engine.step()
        self.engine.snapshots.advance()
        report = self.engine.report()
        pickle.dumps(report)
        self.answered = bool(report.packed)
        self.collector.collect()
        return advanced

    def mean_step(self, steps: int) -> float:
        return fmean(seconds(self.step) for _ in range(steps))

    def finish(self) -> list[float]:
        """Steps until the engine is idle, and returns how long each took."""
        steps = []
        while self.engine.busy:
            steps.append(seconds(self.step))
        return steps

    def longest_step(self, command: Command) -> float:
        """Until the engine is idle again. By the wall clock, since a wait for a tier's thread counts too."""
        started = time.perf_counter()
        self.engine.handle(command)  # this delays the first step
        longest = 0.0
        while not longest or self.engine.busy:
            advanced = self.step()
            longest = max(longest, time.perf_counter() - started)
            if not advanced:
                time.sleep(POLL_SECONDS)
            started = time.perf_counter()
        return longest

    def serve(self, prompt: Tokens) -> list[float]:
        """How long a request's arrival took, and each of its steps."""
        return [seconds(self.engine.handle, self.request(prompt)), *self.finish()]
