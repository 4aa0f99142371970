"""Many long conversations that together outgrow the cache, after SGLang's multi-turn benchmark."""

import statistics
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial

import numpy as np

from trunkline.background import in_background
from trunkline.bench.client import Server, TimedReply, total_cached
from trunkline.bench.comparison import Figure, Progress, option, silent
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
        overall, seconds = self.overall, self.seconds
        return [
            Figure("hit_rate", "Hit rate", overall.hit_rate, "higher"),
            Figure("ideal_hit_rate", "Ideal hit rate", overall.ideal_hit_rate),
            Figure("first_token_mean", "First token, mean, s", overall.first_token_mean_seconds, "lower"),
            Figure(
                "first_token_median", "First token, median, s", overall.first_token_median_seconds, "lower"
            ),
            Figure("first_token_p90", "First token, P90, s", overall.first_token_p90_seconds, "lower"),
            Figure("input_tokens_per_second", "Input tokens/s", overall.prompt_tokens / seconds, "higher"),
            Figure("output_tokens_per_second", "Output tokens/s", self.output_tokens / seconds, "higher"),
            Figure("requests_per_second", "Requests/s", self.requests / seconds, "higher"),
            Figure("seconds", "Duration, s", seconds, "lower"),
        ]


@dataclass(slots=True)
class _Client:
    history: TokenPrompt  # with the turn that is being answered
    round: int = 0


@dataclass(frozen=True, slots=True)
class Multiturn:
    """Hit rate and time to first token over many long conversations."""

    clients: int = option(80, "Independent conversations.")
    rounds: int = option(10, "Turns in each.")
    turn_tokens: int = option(2048, "New prompt tokens in each turn.")
    output_tokens: int = option(1, "Of each reply, which joins the conversation.")
    in_flight: int = option(4, "The most requests at once.")
    rate: float = option(16.0, "Requests a second, with exponential gaps. 0: no gaps.", metavar="R")
    shuffle: bool = option(True, "Take waiting clients in random order.")
    barrier: bool = option(True, "Finish each round before the next begins.")

    def typical_request(self) -> tuple[int, int]:
        return self.turn_tokens, self.output_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> MultiturnResult:
        ready = deque(_Client(TokenPrompt.of([])) for _ in range(self.clients))
        following: deque[_Client] = deque() if self.barrier else ready
        running: dict[Future[tuple[TimedReply, list[int]]], _Client] = {}
        replies: list[list[TimedReply]] = [[] for _ in range(self.rounds)]
        began = time.perf_counter()
        while ready or running:
            if ready and len(running) < self.in_flight:
                if self.shuffle:
                    ready.rotate(int(prompts.random.integers(len(ready))))
                client = ready.popleft()
                client.history += prompts.generate(self.turn_tokens)
                running[in_background(partial(self._ask, server, client.history))] = client
                time.sleep(prompts.random.exponential(1 / self.rate) if self.rate else 0)
            can_send = ready and len(running) < self.in_flight
            for future in wait(running, 0 if can_send else None, FIRST_COMPLETED).done:
                client = running.pop(future)
                reply, reply_ids = future.result()
                replies[client.round].append(reply)
                if len(replies[client.round]) == self.clients:
                    progress(f"  round {client.round + 1} of {self.rounds} done")
                client.round += 1
                if client.round < self.rounds:
                    client.history += self._fit_reply(reply_ids, prompts)
                    following.append(client)
            if not ready and not running:
                ready.extend(following)
                following.clear()
        return self._summarize(replies, began)

    def _ask(self, server: Server, prompt: TokenPrompt) -> tuple[TimedReply, list[int]]:
        reply = server.complete(prompt, self.output_tokens, return_token_ids=True)
        return reply, reply.token_ids or server.tokenize(reply.text)

    def _fit_reply(self, ids: list[int], prompts: PromptSource) -> TokenPrompt:
        """Pads or cuts the reply, since text may not tokenize back to the length that all servers get."""
        reply = TokenPrompt.of(ids[: self.output_tokens])
        missing = self.output_tokens - reply.length
        return reply + prompts.generate(missing) if missing else reply

    def _summarize(self, replies: list[list[TimedReply]], began: float) -> MultiturnResult:
        everything = [reply for of_round in replies for reply in of_round]
        # All earlier turns but for the last output token, which never went through the model.
        exchange_tokens = self.turn_tokens + self.output_tokens
        reusable = [self.clients * max(0, number * exchange_tokens - 1) for number in range(self.rounds)]
        is_reported = total_cached(everything) is not None
        return MultiturnResult(
            seconds=max(reply.last_token_at for reply in everything) - began,
            requests=len(everything),
            output_tokens=sum(reply.output_tokens for reply in everything),
            overall=_round_figures(everything, sum(reusable), is_reported),
            rounds=[
                _round_figures(*of_round, is_reported) for of_round in zip(replies, reusable, strict=True)
            ],
        )


def _round_figures(replies: list[TimedReply], reusable_tokens: int, is_reported: bool) -> RoundFigures:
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
