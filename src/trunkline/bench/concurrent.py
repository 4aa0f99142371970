"""Several users with nothing in common are served at once: the speed of a batch's decode."""

import time
from dataclasses import dataclass
from functools import partial

from trunkline.background import in_background
from trunkline.bench.client import Server
from trunkline.bench.comparison import Figure, Progress, option, silent
from trunkline.bench.prompts import PromptSource


@dataclass(frozen=True, slots=True)
class ConcurrentResult:
    seconds: float  # from the requests to the last token of any, so with their prefill
    output_tokens: int

    def figures(self) -> list[Figure]:
        return [Figure("throughput", "Output in all, tokens/s", self.output_tokens / self.seconds, "higher")]


@dataclass(frozen=True, slots=True)
class Concurrent:
    """Different short requests arrive together."""

    users: int = option(8, "Each sends one request.")
    prompt_tokens: int = option(16, "Each user's own.")
    output_tokens: int = option(128, "Decoded for each user.")

    def typical_request(self) -> tuple[int, int]:
        return self.prompt_tokens, self.output_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> ConcurrentResult:
        asked = [prompts.generate(self.prompt_tokens) for _ in range(self.users)]
        began = time.perf_counter()
        pending = [in_background(partial(server.complete, prompt, self.output_tokens)) for prompt in asked]
        replies = [future.result() for future in pending]
        seconds = max(reply.last_token_at for reply in replies) - began
        progress(f"  all done after {seconds:.2f} s")
        return ConcurrentResult(seconds, sum(reply.output_tokens for reply in replies))
