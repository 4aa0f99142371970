"""Many long conversations that together outgrow the cache, after SGLang's multi-turn benchmark."""

import statistics
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from trunkline.bench.client import Server, TimedReply, in_background, total_cached
from trunkline.bench.comparison import Figure, Progress, silent
from trunkline.bench.prompts import PromptSource, TokenPrompt


@dataclass(frozen=True, slots=True)
class RoundFigures:
    """The figures of one round's requests, or of all."""

    prompt_tokens: int
    hit_rate: float | None
    ideal_hit_rate: float  # with a cache that forgets nothing
    first_token_mean_seconds: float
    first_token_median_seconds: float
    first_token_p90_seconds: float


@dataclass(frozen=True, slots=True)
class MultiturnResult:
    seconds: float
    requests: int
    output_tokens: int
    overall: RoundFigures
    rounds: list[RoundFigures]

    def figures(self) -> list[Figure]:
        turns, seconds = self.overall, self.seconds
        return [
            Figure("hit_rate", "Hit rate", turns.hit_rate, "higher"),
            Figure("ideal_hit_rate", "Ideal hit rate", turns.ideal_hit_rate),
            Figure("first_token_mean", "First token, mean, s", turns.first_token_mean_seconds, "lower"),
            Figure("first_token_median", "First token, median, s", turns.first_token_median_seconds, "lower"),
            Figure("first_token_p90", "First token, P90, s", turns.first_token_p90_seconds, "lower"),
            Figure("input_tokens_per_second", "Input tokens/s", turns.prompt_tokens / seconds, "higher"),
            Figure("output_tokens_per_second", "Output tokens/s", self.output_tokens / seconds, "higher"),
            Figure("requests_per_second", "Requests/s", self.requests / seconds, "higher"),
            Figure("seconds", "Duration, s", seconds, "lower"),
        ]


class _Conversation(NamedTuple):
    round: int
    history: TokenPrompt


class _Answered(NamedTuple):
    round: int
    prompt: TokenPrompt
    reply: TimedReply
    reply_ids: list[int]


@dataclass(frozen=True, slots=True)
class Multiturn:
    clients: int = 80
    rounds: int = 10
    turn_tokens: int = 2048
    output_tokens: int = 1
    in_flight: int = 4
    rate: float = 16.0  # requests a second, with exponential gaps; 0 leaves no gaps
    shuffle: bool = True
    barrier: bool = True  # a round begins only when the one before it has ended

    def typical_request(self) -> tuple[int, int]:
        return self.turn_tokens, self.output_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> MultiturnResult:
        ready = deque(_Conversation(0, TokenPrompt.of([])) for _ in range(self.clients))
        following: deque[_Conversation] = deque() if self.barrier else ready
        running: set[Future[_Answered]] = set()
        replies: list[list[TimedReply]] = [[] for _ in range(self.rounds)]
        began = time.perf_counter()
        while ready or running:
            if ready and len(running) < self.in_flight:
                number, history = self._take(ready, prompts)
                prompt = history + prompts.draw(self.turn_tokens)
                running.add(in_background(partial(self._ask, server, number, prompt)))
                time.sleep(prompts.random.exponential(1 / self.rate) if self.rate else 0)
            can_send = ready and len(running) < self.in_flight
            done, running = wait(running, 0 if can_send else None, FIRST_COMPLETED)
            for answered in (future.result() for future in done):
                replies[answered.round].append(answered.reply)
                if len(replies[answered.round]) == self.clients:
                    progress(f"  round {answered.round + 1} of {self.rounds} done")
                if answered.round + 1 < self.rounds:
                    following.append(_Conversation(answered.round + 1, self._history(answered, prompts)))
            if not ready and not running:
                ready.extend(following)
                following.clear()
        return self._sum_up(replies, began)

    def _take(self, ready: deque[_Conversation], prompts: PromptSource) -> _Conversation:
        if self.shuffle:
            ready.rotate(int(prompts.random.integers(len(ready))))
        return ready.popleft()

    def _ask(self, server: Server, number: int, prompt: TokenPrompt) -> _Answered:
        reply = server.complete(prompt, self.output_tokens, return_token_ids=True)
        return _Answered(number, prompt, reply, reply.token_ids or server.tokenize(reply.text))

    def _history(self, answered: _Answered, prompts: PromptSource) -> TokenPrompt:
        """Text does not always tokenize back to as many ids, and every server is owed the same lengths."""
        ids = answered.reply_ids[: self.output_tokens]
        history = answered.prompt + TokenPrompt.of(ids)
        return history + prompts.draw(missing) if (missing := self.output_tokens - len(ids)) else history

    def _sum_up(self, replies: list[list[TimedReply]], began: float) -> MultiturnResult:
        everything = [reply for of_round in replies for reply in of_round]
        # All earlier turns but for the last output token, which never went through the model.
        exchange_tokens = self.turn_tokens + self.output_tokens
        reusable = [self.clients * max(0, number * exchange_tokens - 1) for number in range(self.rounds)]
        is_reported = total_cached(everything) is not None
        return MultiturnResult(
            seconds=max(reply.last_token_at for reply in everything) - began,
            requests=len(everything),
            output_tokens=sum(reply.output_tokens for reply in everything),
            overall=_turns(everything, sum(reusable), is_reported),
            rounds=[_turns(*of_round, is_reported) for of_round in zip(replies, reusable, strict=True)],
        )


def _turns(replies: list[TimedReply], reusable_tokens: int, is_reported: bool) -> RoundFigures:
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    waits = [reply.first_token_seconds for reply in replies]
    return RoundFigures(
        prompt_tokens=prompt_tokens,
        hit_rate=(total_cached(replies) or 0) / prompt_tokens if is_reported else None,
        ideal_hit_rate=reusable_tokens / prompt_tokens,
        first_token_mean_seconds=statistics.fmean(waits),
        first_token_median_seconds=statistics.median(waits),
        first_token_p90_seconds=float(np.percentile(waits, 90)),
    )
