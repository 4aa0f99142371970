"""The same greedy requests, sent cold, on a cached prefix and in batches: how many replies change?"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from trunkline.background import in_background
from trunkline.bench.client import Server, TimedReply, total_cached
from trunkline.bench.comparison import Figure, Progress, option, silent
from trunkline.bench.prompts import PromptSource
from trunkline.bench.texts import CHATS, DOCUMENT


@dataclass(frozen=True, slots=True)
class ConsistencyResult:
    replies: int
    # The numbers of the requests whose reply was not the cold one.
    changed_when_cached: list[int]
    changed_when_batched: list[int]
    # These show whether the server did as it was asked. None if it does not say.
    reused_cold: int | None
    reused_cached: int | None

    def figures(self) -> list[Figure]:
        changed = {*self.changed_when_cached, *self.changed_when_batched}
        return [
            Figure("replies", "Greedy replies", self.replies),
            Figure("changed_cached", "Changed by a cache hit", len(self.changed_when_cached)),
            Figure("changed_batched", "Changed in a batch", len(self.changed_when_batched)),
            Figure("changed", "Changed by either", len(changed)),
            Figure("reused_cold", "Prompt tokens reused when cold", self.reused_cold),
            Figure("reused_cached", "Prompt tokens reused when cached", self.reused_cached),
        ]


@dataclass(frozen=True, slots=True)
class Consistency:
    """How many greedy replies change between cold, cached and batched."""

    replies: int = option(24, "Numbered questions after one document.", min=2)
    users: int = option(8, "Requests at once, in a batch.", min=2)
    output_tokens: int = option(128, "The most in a reply.")

    def typical_request(self) -> tuple[int, int]:
        return 32, self.output_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> ConsistencyResult:
        def ask(number: int, **fields: object) -> TimedReply:
            text = f"{DOCUMENT}\n\nRequest {number}: {CHATS[number % len(CHATS)]}"
            return server.chat(text, self.output_tokens, **fields)

        # llama.cpp keeps a request from its cache by `cache_prompt`, and vLLM and SGLang by a new salt.
        numbers = range(1, self.replies + 1)
        cold = [ask(number, cache_prompt=False, cache_salt=secrets.token_hex()) for number in numbers]

        ask_cached = partial(ask, cache_prompt=True, cache_salt=secrets.token_hex())
        ask_cached(0)
        cached = [ask_cached(number) for number in numbers]
        when_cached = _changed(cold, cached)
        progress(f"  {len(when_cached)} of {self.replies} changed by a cache hit")

        ask_batched = partial(ask, cache_prompt=True, cache_salt=secrets.token_hex())
        batched: list[TimedReply] = []
        for first in range(0, self.replies, self.users):
            batch = [in_background(partial(ask_batched, number)) for number in numbers[first:][: self.users]]
            batched += [future.result() for future in batch]
        when_batched = _changed(cold, batched)
        progress(f"  {len(when_batched)} of {self.replies} changed in a batch")
        return ConsistencyResult(
            self.replies, when_cached, when_batched, total_cached(cold), total_cached(cached)
        )


def _changed(cold: Sequence[TimedReply], again: Sequence[TimedReply]) -> list[int]:
    pairs = enumerate(zip(cold, again, strict=True), start=1)
    return [number for number, (first, second) in pairs if first.text != second.text]
