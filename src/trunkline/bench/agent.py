"""An agent's loop, whose history grows by a reply and a tool's result each turn, and is edited once."""

import time
from dataclasses import dataclass
from functools import reduce
from operator import add

from trunkline.bench.client import Server, total_cached
from trunkline.bench.comparison import Figure, Progress, option, silent
from trunkline.bench.prompts import PromptSource


@dataclass(frozen=True, slots=True)
class AgentResult:
    seconds: float
    # These two are None if the server does not say.
    computed_tokens: int | None
    computed_at_edit: int | None
    minimum_tokens: int

    def figures(self) -> list[Figure]:
        return [
            Figure("seconds", "All turns, s", self.seconds, "lower"),
            Figure("computed_tokens", "Prompt tokens computed", self.computed_tokens, "lower"),
            Figure("computed_at_edit", "Of those, in the turn with the edit", self.computed_at_edit, "lower"),
            Figure("minimum_tokens", "The fewest possible", self.minimum_tokens),
        ]


@dataclass(frozen=True, slots=True)
class Agent:
    """An agent's turns, in one of which it shortens an old tool result."""

    turns: int = option(20, "Requests, one after another.", min=2)
    edit_turn: int = option(10, "The turn that replaces the result from half as many turns in.", min=2)
    system_tokens: int = option(1024, "Instructions and tools.")
    result_tokens: int = option(128, "Each turn's new input.")
    reply_tokens: int = option(
        16, "Decoded each turn. The history gets other tokens, as when reasoning is dropped."
    )

    def typical_request(self) -> tuple[int, int]:
        return self.system_tokens, self.reply_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> AgentResult:
        history = [prompts.generate(self.system_tokens)]  # and then a result and a reply for each turn
        began, replies, minimum, sent = time.perf_counter(), [], 0, 0
        for turn in range(1, self.turns + 1):
            history.append(prompts.generate(self.result_tokens))
            if turn == self.edit_turn:
                sent = 2 * (turn // 2) - 1
                history[sent] = prompts.generate(max(1, self.result_tokens // 8))
            minimum += sum(part.length for part in history[sent:])
            replies.append(server.complete(reduce(add, history), self.reply_tokens))
            sent = len(history)
            history.append(prompts.generate(self.reply_tokens))
        seconds = time.perf_counter() - began
        progress(f"  {self.turns} turns in {seconds:.1f} s")
        if total_cached(replies) is None:
            return AgentResult(seconds, None, None, minimum)
        computed = [reply.prompt_tokens - (reply.cached_tokens or 0) for reply in replies]
        at_edit = computed[self.edit_turn - 1] if self.edit_turn <= self.turns else None
        return AgentResult(seconds, sum(computed), at_edit, minimum)
