"""What the scheduler asks of the runner and the tiers, and what they answer."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from trunkline.records import Namespace, Sampling, Score, Slots, Tokens

MAX_RUNNING = 256  # sequences at once, and so also the most draws in one step


def awaited_token(draw_index: int) -> int:
    """Stands for the token that the previous step draws, in a step planned before that is known.

    The mapping is its own inverse.
    """
    return -1 - draw_index


class StepBudget(NamedTuple):
    """The most prompt tokens in one step."""

    alone: int
    shared: int  # when some request is waiting for this step's token


@dataclass(slots=True)
class Draw:
    """Choose one token from the logits at a span's last position."""

    sampling: Sampling
    uniform: float  # in [0, 1): all of the draw's randomness
    history: Tokens | None = None  # prompt and output, given when `sampling.needs_history`
    prompt_length: int = 0
    owner: tuple[int, int] = (0, 0)  # request and choice
    back: int = 0  # how many positions before the span's last it is taken from


@dataclass(slots=True)
class Span:
    """Run `tokens` at positions start, start + 1, ..., each attending to all before it."""

    slots: Slots  # for positions 0 to end
    start: int
    tokens: Tokens  # the last may be an `awaited_token`
    write_from: int  # earlier positions have their rows already, and are replayed read-only
    draws: list[Draw] = field(default_factory=list)
    score_targets: Tokens | None = None  # score these tokens as what follows the span's leading positions
    score_top: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class StepResult:
    """Draws are numbered through the step's spans in order."""

    tokens: list[int]  # for each draw; NOT_FINITE if its logits held NaN or infinity
    draw_scores: dict[int, Score] = field(default_factory=dict)  # by draw, where asked for
    span_scores: dict[int, list[Score]] = field(default_factory=dict)  # by span, where asked for


NOT_FINITE = -1


@dataclass(frozen=True, slots=True)
class HostCopy:
    """Move rows between the device and host tiers. These never fail, and take effect in order."""

    to_host: bool
    device_slots: Slots
    host_slots: Slots


@dataclass(frozen=True, slots=True, eq=False)
class Load:
    """Fill as many leading `slots` as storage can, with the rows of tokens[start:]."""

    namespace: Namespace
    tokens: Tokens
    start: int
    slots: Slots


@dataclass(frozen=True, slots=True, eq=False)
class Save:
    """Store the rows of `tokens`: the first lie in `device_slots`, the rest in `host_slots`."""

    namespace: Namespace
    tokens: Tokens
    device_slots: Slots
    host_slots: Slots


@dataclass(frozen=True, slots=True, eq=False)
class Erase:
    """Remove what storage holds for a tenant, earlier saves included, but for the `keep` prefixes."""

    tenant: str
    keep: list[tuple[Namespace, Tokens]]


StorageJob: TypeAlias = Load | Save | Erase
ERASE_REFUSED = -1
