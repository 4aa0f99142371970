"""Greedy replies to real prompts: decode speed, and how much of each draft is accepted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

from trunkline.bench.client import Server, TimedReply, in_background
from trunkline.bench.comparison import Figure, Progress, silent
from trunkline.bench.prompts import PromptSource
from trunkline.bench.speculation_prompts import CHATS, EDITS

WORK = {"chat": CHATS, "edit": EDITS}


@dataclass(frozen=True, slots=True)
class Batches:
    work: str
    users: int
    # For one user, from each reply's first token to its last. For more, prompts are included.
    tokens_per_second: float | None
    acceptance_length: float | None  # None if the server verified no draft, or does not say


@dataclass(frozen=True, slots=True)
class SpeculationResult:
    batches: list[Batches]

    def figures(self) -> list[Figure]:
        figures = []
        for found in self.batches:
            key, label = f"{found.work}_{found.users}", f"{found.work.title()}, {found.users} at once"
            figures += [
                Figure(f"speed_{key}", f"{label}, tokens/s", found.tokens_per_second, "higher"),
                Figure(f"acceptance_{key}", f"{label}, acceptance length", found.acceptance_length),
            ]
        return figures


@dataclass(frozen=True, slots=True)
class SpeculationWorkload:
    work: tuple[str, ...] = tuple(WORK)
    users: tuple[int, ...] = (1,)
    output_tokens: int = 128

    def typical_request(self) -> tuple[int, int]:
        return 32, self.output_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> SpeculationResult:
        batches = []
        for work in self.work:
            for users in self.users:
                batches.append(self._measure(server, work, users))
                progress(f"  {work}, {users} at once: {batches[-1].tokens_per_second or 0:.1f} tokens/s")
        return SpeculationResult(batches)

    def _measure(self, server: Server, work: str, users: int) -> Batches:
        texts, replies = cycle(WORK[work]), []
        tokens, seconds = 0, 0.0
        for _ in range(-(-len(WORK[work]) // users)):
            chats = [partial(server.chat, text, self.output_tokens) for text in islice(texts, users)]
            asked = list(map(in_background, chats))
            batch = [future.result() for future in asked]
            began = batch[0].first_token_at if users == 1 else min(reply.sent_at for reply in batch)
            tokens += sum(reply.output_tokens for reply in batch) - (users == 1)
            seconds += max(reply.last_token_at for reply in batch) - began
            replies += batch
        return Batches(work, users, tokens / seconds if seconds else None, _acceptance_length(replies))


def _acceptance_length(replies: Sequence[TimedReply]) -> float | None:
    steps = sum(reply.verifying_steps for reply in replies)
    tokens = sum(reply.verifying_steps * reply.acceptance_length for reply in replies)
    return tokens / steps if steps else None
