"""What the scheduler asks of the runner and the tiers, and what they answer."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from trunkline.records import NamedPin, Namespace, Sampling, Score, Slots, Tokens

MAX_RUNNING = 256  # sequences at once, and so also the most draws that are planned for one step
MAX_DRAFTED = 512  # in one step, for all sequences together
MAX_SNAPSHOTS = 8  # checkpoints that one step takes in the middle of its spans


def awaited_token(draw_index: int) -> int:
    """Stands for the token that the previous step draws, in a step planned before that is known.

    The mapping is its own inverse.
    """
    return -1 - draw_index


class StepBudget(NamedTuple):
    """The most prompt tokens in one step."""

    alone: int
    shared: int  # when some request is waiting for this step's token


class SpareNeeds(NamedTuple):
    """What each decoding sequence should be given for its draft."""

    depth: int
    slots: int
    recalled_tokens: int = 0  # of its namespace's earlier outputs


@dataclass(slots=True)
class SpareRoom:
    """Leave to guess what follows a one-token span, and to verify the guess in the same step."""

    slots: list[int]  # private, and the runner's to write
    uniforms: list[float]  # for the draws after 1, 2, ... drafted tokens, as deep as the draft may go
    earlier_outputs: Tokens | None = None  # a negative id follows each


class StateNeeds(NamedTuple):
    """For a model that carries state, which cannot be rewound to an earlier token."""

    slots: int  # working states, one for each running sequence
    checkpoint_tokens: int  # the row slots that hold one copy of a state
    interval: int  # tokens between the checkpoints that nobody asked for


@dataclass(slots=True)
class StateUse:
    """The working state that a span continues, and advances to its end."""

    slot: int
    source: int | Slots | None = None  # to fill it from first: another working slot, or a checkpoint
    checkpoints: list[tuple[int, Slots]] = field(default_factory=list)  # to take, by position, start to end
    tentative: bool = False  # the slot stays as it is, until the runner is told which rows to keep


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
    """Run `tokens` at positions start, start + 1, ..., each attending to all before it.

    Unless the runner is given spare slots, the next step's plan may overwrite a span and its draws. So
    after the launch, only the number of draws and their `sampling` may be read.
    """

    slots: Slots  # for positions 0 to end
    start: int
    tokens: Tokens  # the last may be an `awaited_token`
    write_from: int  # earlier positions have their rows already, and are replayed read-only
    draws: list[Draw] = field(default_factory=list)
    score_targets: Tokens | None = None  # score these tokens as what follows the span's leading positions
    score_top: int = 0
    context: Tokens | None = None  # the sequence's tokens, at least to the span's end; valid during launch
    room: SpareRoom | None = None
    state: StateUse | None = None  # with this, a span may have no tokens and only take a checkpoint

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Accepted(NamedTuple):
    """The draft had the token drawn before this one, so its rows are written and one more is drawn."""

    slot: int  # that holds those rows
    token: int
    score: Score | None


@dataclass(slots=True)
class StepResult:
    """Draws are numbered through the step's spans in order."""

    tokens: list[int]  # for each draw; NOT_FINITE if its logits held NaN or infinity
    draw_scores: dict[int, Score] = field(default_factory=dict)  # by draw, where asked for
    span_scores: dict[int, list[Score]] = field(default_factory=dict)  # by span, where asked for
    accepted: dict[int, list[Accepted]] = field(default_factory=dict)  # by span, where a draft was verified


NOT_FINITE = -1


@dataclass(frozen=True, slots=True)
class HostCopy:
    """Move rows between the device and host tiers. These never fail, and take effect in order."""

    to_host: bool
    device_slots: Slots
    host_slots: Slots


@dataclass(slots=True, eq=False)
class Claim:
    """Goes with a look-up, and asks who is to compute what storage lacks. Storage fills in the answer."""

    waiting: bool = False  # another engine is at it: ask again
    end: int = 0  # or others may wait for us, up to this position
    wishes: list[int] = field(default_factory=list)  # where they would like checkpoints; replaced at any time
    closed: bool = False  # set by the scheduler: nothing more will be saved for it


@dataclass(slots=True, eq=False)
class Load:
    """Fill as many leading `slots` as storage can, with the rows of tokens[start:]."""

    namespace: Namespace
    tokens: Tokens
    start: int
    slots: Slots
    claim: Claim | None = None
    shared: int = 0  # set by storage: how many, at the end of those filled, came from other engines


@dataclass(frozen=True, slots=True, eq=False)
class Save:
    """Store the rows of `tokens`: the first lie in `device_slots`, the rest in `host_slots`."""

    namespace: Namespace
    tokens: Tokens
    device_slots: Slots
    host_slots: Slots
    claim: Claim | None = None  # for work in progress, whose rows no draw has yet shown to be finite


@dataclass(frozen=True, slots=True, eq=False)
class Erase:
    """Remove what storage holds for a tenant, earlier saves included, but for the `keep` prefixes."""

    tenant: str
    keep: list[tuple[Namespace, Tokens]]
    relayed: bool = False  # from another engine, which sees to what they share


@dataclass(slots=True, eq=False)
class Locate:
    """Find the deepest stored checkpoint within `tokens`. Storage fills in the answer."""

    namespace: Namespace
    tokens: Tokens
    checkpoint: int = 0  # its position, or 0
    matched: int = 0  # how many leading tokens storage knows, with or without one
    start: int = 0  # the asker can begin here without help
    claim: Claim | None = None


StorageJob: TypeAlias = Load | Save | Erase | Locate
ERASE_REFUSED = -1


class FlushNotice(NamedTuple):
    tenant: str


class PinNotice(NamedTuple):
    tenant: str
    name: str
    pin: NamedPin | None  # None removes it


Notice: TypeAlias = FlushNotice | PinNotice
