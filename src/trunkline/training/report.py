"""How well a head drafts the model's greedy replies to held-out prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

REPORTED_STEPS = 2


@dataclass(frozen=True)
class HeldOut:
    prompts: int
    tokens: int
    accuracy: list[float]  # of each step, among drafts that were right until then
    acceptance_length: float  # with REPORTED_STEPS steps and top-k 1


def summarize(replies: Sequence[list[int]], steps: int) -> HeldOut:
    """Each reply gives, for every token but its last, how many are right in the draft that follows it."""
    rights = [right for reply in replies for right in reply]
    reached = [sum(right >= step for right in rights) for step in range(steps + 1)]
    accuracy = [reached[step + 1] / max(reached[step], 1) for step in range(steps)]
    return HeldOut(len(replies), len(rights), accuracy, len(rights) / sum(map(_verifying_steps, replies)))


def _verifying_steps(rights: list[int]) -> int:
    """Decoding skips the tokens that it accepts, so drafts start mostly where the last one failed."""
    at = steps = 0
    while at < len(rights):
        at += min(rights[at], REPORTED_STEPS) + 1
        steps += 1
    return steps
