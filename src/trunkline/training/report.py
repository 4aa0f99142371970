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
    """Each reply gives, for every token but its last, the accepted length of the draft that follows it."""
    accepted = [count for reply in replies for count in reply]
    reached = [sum(count >= step for count in accepted) for step in range(steps + 1)]
    accuracy = [reached[step + 1] / max(reached[step], 1) for step in range(steps)]
    return HeldOut(len(replies), len(accepted), accuracy, len(accepted) / sum(map(_verifying_steps, replies)))


def _verifying_steps(accepted: list[int]) -> int:
    """Decoding skips the tokens that it accepts, so drafts start mostly where the last one failed."""
    at = steps = 0
    while at < len(accepted):
        at += min(accepted[at], REPORTED_STEPS) + 1
        steps += 1
    return steps
