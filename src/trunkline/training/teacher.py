"""Runs conversations through an engine, and keeps what the model computed on the way."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.engine.assembly import assemble
from trunkline.engine.engine import POLL_SECONDS
from trunkline.errors import EngineError
from trunkline.messages import Abort, Failed, Generated, Submit
from trunkline.plan import Span
from trunkline.records import Sampling
from trunkline.runner.loading import open_runner
from trunkline.runner.runner import Trace
from trunkline.settings import Settings
from trunkline.sources.source import ModelSource
from trunkline.training.prompts import Conversation, Turn

STORED = torch.bfloat16  # residual streams overflow float16
_CACHE_TOKENS = 40_000
_CONVERSATIONS_AT_ONCE = 128


class Sample(NamedTuple):
    """A prompt and its reply. Row i of `features` is token i's; the last token was never run."""

    tokens: Tensor
    features: Tensor  # [tokens - 1, 3 * hidden size]
    hidden: Tensor  # [reply's tokens, hidden size]: the final state that each was sampled from

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)


class _OpenTurn:
    def __init__(self, conversation: Conversation, turn: Turn, width: int) -> None:
        self.conversation = conversation
        self.turn = turn
        self.output: list[int] = []
        self.features = torch.empty(len(turn.prompt) + turn.max_tokens, 3 * width, dtype=STORED)
        self.hidden = torch.empty(turn.max_tokens, width, dtype=STORED)
        self.rows = 0  # written in `features`

    @property
    def is_usable(self) -> bool:
        """Training needs a reply's first token to draft from, and its second to compare with."""
        return self.turn.recorded and len(self.output) >= 2

    def sample(self) -> Sample:
        tokens = torch.tensor([*self.turn.prompt, *self.output], dtype=torch.int32)
        return Sample(tokens, self.features[: len(tokens) - 1], self.hidden[: len(self.output)])


def feature_layers(layers: int) -> tuple[int, ...]:
    """Early, middle and late, as EAGLE-3 has them. A very shallow model repeats some."""
    return tuple(sorted(min(max(layer, 1), layers - 1) for layer in (2, layers // 2, layers - 3)))


class Teacher:
    def __init__(self, settings: Settings, source: ModelSource) -> None:
        runner = open_runner(settings, source)
        self.model = runner.model
        self.kernels = runner.kernels
        self.device = self.kernels.device
        self.aux_layers = runner.aux_layers = feature_layers(self.model.config.layers)
        self._engine, self.info = assemble(replace(settings, cache_tokens=_CACHE_TOKENS), source, runner)
        runner.watcher = self._record
        # Features are kept by slot, as keys and values are, because a cached prefix is not run again.
        self._features = torch.empty(_CACHE_TOKENS, 3 * self.model.config.hidden_size, dtype=STORED)
        self._requests: dict[int, _OpenTurn] = {}
        self._ids = count()

    @property
    def has_samples(self) -> bool:
        """Whether stopping now would give any."""
        return any(request.is_usable for request in self._requests.values())

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.embed(tokens.to(self.device, torch.int32)).float()

    def logits(self, hidden: Tensor) -> Tensor:
        activations = self.model.embed(torch.zeros(1, dtype=torch.int32, device=self.device))
        return self.model.logits(hidden.to(activations))

    def generate(
        self,
        conversations: Iterator[Conversation],
        stop_tokens: frozenset[int],
        random: Random,
        should_stop: Callable[[], bool],
    ) -> Iterator[Sample]:
        """The recorded turns. Those that `should_stop` cuts short are yielded unfinished."""
        sampling = Sampling(0, min_p=0.03, stop_tokens=stop_tokens | self.info.eos_tokens)
        while not should_stop():
            while len(self._requests) < _CONVERSATIONS_AT_ONCE and (new := next(conversations, None)):
                self._submit(new, next(new), sampling, random)
            if not self._requests:
                return
            for request in self._step():
                if request.is_usable:
                    yield request.sample()
                try:
                    turn = request.conversation.send(request.output)
                except StopIteration:
                    continue
                self._submit(request.conversation, turn, sampling, random)
        unfinished, self._requests = self._requests, {}
        for request_id in unfinished:
            self._engine.handle(Abort(request_id))
        self._engine.run_until_idle()
        yield from (request.sample() for request in unfinished.values() if request.is_usable)

    def _submit(self, conversation: Conversation, turn: Turn, sampling: Sampling, random: Random) -> None:
        request_id = next(self._ids)
        self._requests[request_id] = _OpenTurn(conversation, turn, self.model.config.hidden_size)
        seed = random.getrandbits(63)
        sampling = replace(sampling, max_tokens=turn.max_tokens, temperature=turn.temperature, seed=seed)
        self._engine.handle(Submit(request_id, turn.prompt, sampling))

    def _step(self) -> list[_OpenTurn]:
        """Runs one step, and returns the turns that ended in it."""
        if not self._engine.step():
            time.sleep(POLL_SECONDS)
        ended = []
        for event in self._engine.report().events:
            if isinstance(event, Failed):
                raise EngineError(event.message)
            if isinstance(event, Generated):
                self._requests[event.request_id].output += event.tokens
                if event.finish_reason:
                    ended.append(self._requests.pop(event.request_id))
        return ended

    def _record(self, spans: Sequence[Span], trace: Trace) -> None:
        layout, activations = trace
        if not layout.rows:  # a step may only copy a checkpoint
            return
        assert activations.features is not None
        slots = np.empty(layout.rows, np.int64)
        for span, first in zip(spans, layout.first_rows, strict=True):
            slots[first : first + len(span.tokens)] = span.slots[span.start : span.end]
        self._features[slots] = activations.features.to("cpu", STORED)
        samples = [(span, sample) for span in spans for sample in span.samples]
        hidden = activations.hidden[: len(samples)].to("cpu", STORED)
        for (span, sample), state in zip(samples, hidden, strict=True):
            request = self._requests.get(sample.owner[0])
            if request and request.turn.recorded:
                new = slice(request.rows, span.end)
                request.features[new] = self._features[span.slots[new]]
                request.hidden[span.end - len(request.turn.prompt)] = state
                request.rows = span.end
