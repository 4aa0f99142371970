"""Greedy replies to real prompts: decode speed, and how much of each draft is accepted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

from trunkline.background import in_background
from trunkline.bench.client import Server, TimedReply
from trunkline.bench.comparison import Figure, Progress, option, silent
from trunkline.bench.prompts import PromptSource
from trunkline.bench.texts import CHATS, EDITS

WORK = {"chat": CHATS, "edit": EDITS}


@dataclass(frozen=True, slots=True)
class BatchFigures:
    work: str
    users: int
    # For one user, from each reply's first token to its last. For more, prompts are included.
    tokens_per_second: float | None
    acceptance_length: float | None  # None if the server verified no draft, or does not say


@dataclass(frozen=True, slots=True)
class SpeculationResult:
    batches: list[BatchFigures]

    def figures(self) -> list[Figure]:
        figures = []
        for batch in self.batches:
            key, label = f"{batch.work}_{batch.users}", f"{batch.work.title()}, {batch.users} at once"
            figures += [
                Figure(f"speed_{key}", f"{label}, tokens/s", batch.tokens_per_second, "higher"),
                Figure(f"acceptance_{key}", f"{label}, acceptance length", batch.acceptance_length),
            ]
        return figures


@dataclass(frozen=True, slots=True)
class SpeculationWorkload:
    """Decode speed and acceptance length on real text, best beside a server that does not speculate."""

    work: tuple[str, ...] = option(tuple(WORK), "Varied chats; editing a document.", metavar="chat,edit")
    users: tuple[int, ...] = option((1,), "Requests at once.", metavar="N,N")
    output_tokens: int = option(128, "The most in a reply.", min=2)

    def typical_request(self) -> tuple[int, int]:
        return 32, self.output_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> SpeculationResult:
        batches = []
        for work in self.work:
            for users in self.users:
                batches.append(self._measure(server, work, users))
                progress(f"  {work}, {users} at once: {batches[-1].tokens_per_second or 0:.1f} tokens/s")
        return SpeculationResult(batches)

    def _measure(self, server: Server, work: str, users: int) -> BatchFigures:
        texts, replies = cycle(WORK[work]), []
        chat = partial(server.chat, max_tokens=self.output_tokens, cache_prompt=False)
        tokens, seconds = 0, 0.0
        for _ in range(-(-len(WORK[work]) // users)):
            asked = [in_background(partial(chat, text)) for text in islice(texts, users)]
            batch = [future.result() for future in asked]
            began = batch[0].first_token_at if users == 1 else min(reply.sent_at for reply in batch)
            # For one user the clock starts at the first token, which therefore does not count.
            tokens += sum(reply.output_tokens for reply in batch) - (1 if users == 1 else 0)
            seconds += max(reply.last_token_at for reply in batch) - began
            replies += batch
        return BatchFigures(work, users, tokens / seconds if seconds else None, _acceptance_length(replies))


def _acceptance_length(replies: Sequence[TimedReply]) -> float | None:
    steps = sum(reply.verifying_steps for reply in replies)
    tokens = sum(reply.verifying_steps * reply.acceptance_length for reply in replies)
    return tokens / steps if steps else None
