"""What the scheduler asks of the runner, and what it answers."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from trunkline.records import Sampling, Score, Slots, Tokens

MAX_RUNNING = 256  # sequences at once, and so also the most tokens sampled in one step
MAX_DRAFTED = 512  # in one step, for all sequences together
MAX_SPAN_CHECKPOINTS = 8  # that one step may take in the middle of its spans


def awaited_token(sample_index: int) -> int:
    """The negative id that stands for a token which the previous step samples.

    It is for a step that is planned before that token is known. The mapping is its own inverse.
    """
    return -1 - sample_index


class StepBudget(NamedTuple):
    """The most prompt tokens in one step."""

    alone: int
    with_decodes: int  # smaller, for a step that samples a token which some request is waiting for


class DraftNeeds(NamedTuple):
    """What each decoding sequence should be given for its draft."""

    depth: int
    slots: int
    recalled_tokens: int = 0  # of its namespace's earlier outputs


@dataclass(slots=True)
class DraftSlots:
    """KV slots for the tokens drafted after a one-token span, which the same step verifies."""

    slots: list[int]  # outside the tree, so the runner may write anything there
    uniforms: list[float]  # for sampling after 1, 2, ... draft tokens, as deep as the draft may go
    earlier_outputs: Tokens | None = None  # a negative id follows each


class StateNeeds(NamedTuple):
    """For a model with sequence state (recurrent or sliding-window), which cannot be rewound."""

    slots: int  # working states, one for each running sequence
    checkpoint_tokens: int  # the KV slots that hold one copy of a state
    interval: int  # tokens between regular checkpoints


@dataclass(slots=True)
class StateUse:
    """The working state that a span continues, and advances to its end."""

    slot: int
    source: int | Slots | None = None  # to fill it from first: another working slot, or a checkpoint
    checkpoints: list[tuple[int, Slots]] = field(default_factory=list)  # to take: position and slots
    tentative: bool = False  # the slot stays as it is, until the draft has been verified


@dataclass(slots=True)
class SampleRequest:
    """Choose one token from the logits at a span's last position."""

    sampling: Sampling
    uniform: float  # in [0, 1): all the randomness of this sample
    history: Tokens | None = None  # prompt and output, given when `sampling.penalized`
    prompt_length: int = 0
    owner: tuple[int, int] = (0, 0)  # request and choice
    back: int = 0  # how many positions before the span's last it is taken from
    mask: bytes | None = None  # from the grammar: a bit for each token, set if it is allowed
    tokens_owed: int = 0  # positive while the output is short of `sampling.min_tokens`


class MaskQuery(NamedTuple):
    """Which tokens does a request's grammar allow after `output`?"""

    request_id: int
    choice: int
    sampling: Sampling
    output: Tokens


class Masker(Protocol):
    def masks(self, queries: Sequence[MaskQuery]) -> list[Future[bytes]]:
        """Waits only for as long as simple grammars take. A future has an exception if its grammar failed."""

    def forget(self, request_id: int) -> None:
        """The request has ended."""


@dataclass(slots=True)
class Span:
    """Run `tokens` at positions start, start + 1, ..., each attending to all before it.

    Unless it has draft slots, the next step's plan may overwrite a span and its samples. So after the
    launch, only the number of samples and their `sampling` may be read.
    """

    slots: Slots  # the sequence's slot table, for positions 0 to end
    start: int
    tokens: Tokens  # the last may be an `awaited_token`
    write_from: int  # earlier positions have their KV already, and are replayed read-only
    samples: list[SampleRequest] = field(default_factory=list)
    score_targets: Tokens | None = None  # score these tokens as what follows the span's leading positions
    score_top: int = 0
    context: Tokens | None = None  # the sequence's tokens, at least to the span's end; valid during launch
    draft_slots: DraftSlots | None = None
    state: StateUse | None = None  # with this, a span may have no tokens and only take a checkpoint
    long_rope: bool = False  # see `Namespace.long_rope`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Accepted(NamedTuple):
    """The draft matched the previous token, so that token's KV is written and one more is sampled."""

    slot: int  # that holds the previous token's KV
    token: int
    score: Score | None


@dataclass(slots=True)
class StepResult:
    """Samples are numbered through the step's spans in order."""

    tokens: list[int]  # for each sample; NOT_FINITE if its logits held NaN or infinity
    sample_scores: dict[int, Score] = field(default_factory=dict)  # by sample, where asked for
    span_scores: dict[int, list[Score]] = field(default_factory=dict)  # by span, where asked for
    accepted: dict[int, list[Accepted]] = field(default_factory=dict)  # by span, where a draft was verified
    wants_drafts: bool = True  # if not, the next step need not offer slots for any


NOT_FINITE = -1
