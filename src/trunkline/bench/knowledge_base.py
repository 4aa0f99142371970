"""Several users ask about one new document, each arriving while the others are still being served."""

import statistics
import time
from dataclasses import dataclass
from functools import partial

from trunkline.background import in_background
from trunkline.bench.client import Server, total_cached
from trunkline.bench.comparison import Figure, Progress, option, silent
from trunkline.bench.prompts import PromptSource


@dataclass(frozen=True, slots=True)
class KnowledgeBaseResult:
    seconds: float  # from the first user's request to the last token of any
    first_token_seconds: list[float]  # for each user, from their own request
    computed_tokens: int | None
    minimum_tokens: int

    def figures(self) -> list[Figure]:
        waits = self.first_token_seconds
        return [
            Figure("seconds", "Until all are done, s", self.seconds, "lower"),
            Figure("first_token_median", "First token, median, s", statistics.median(waits), "lower"),
            Figure("first_token_max", "First token, longest, s", max(waits), "lower"),
            Figure("computed_tokens", "Prompt tokens computed", self.computed_tokens, "lower"),
            Figure("minimum_tokens", "The fewest possible", self.minimum_tokens),
        ]


@dataclass(frozen=True, slots=True)
class KnowledgeBase:
    """Users arrive in quick succession and ask about one new document."""

    users: int = option(8, "Each asks one question.")
    gap_seconds: float = option(0.25, "Between users.", flags=["--gap"], metavar="SECONDS")
    document_tokens: int = option(4096, "The prefix that they share.")
    question_tokens: int = option(32, "Each user's own.")
    answer_tokens: int = option(64, "Decoded for each user.")

    def typical_request(self) -> tuple[int, int]:
        return self.document_tokens + self.question_tokens, self.answer_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> KnowledgeBaseResult:
        document = prompts.generate(self.document_tokens)
        asked = [document + prompts.generate(self.question_tokens) for _ in range(self.users)]
        began, pending = time.perf_counter(), []
        for user, prompt in enumerate(asked):
            time.sleep(max(0, began + user * self.gap_seconds - time.perf_counter()))
            pending.append(in_background(partial(server.complete, prompt, self.answer_tokens)))
        replies = [future.result() for future in pending]
        seconds = max(reply.last_token_at for reply in replies) - began
        progress(f"  all done after {seconds:.2f} s")
        prompt_tokens, cached = sum(reply.prompt_tokens for reply in replies), total_cached(replies)
        return KnowledgeBaseResult(
            seconds=seconds,
            first_token_seconds=[reply.first_token_seconds for reply in replies],
            computed_tokens=None if cached is None else prompt_tokens - cached,
            minimum_tokens=self.document_tokens + self.users * self.question_tokens,
        )
