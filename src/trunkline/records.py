"""Plain values that every package shares."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

# Token ids, typecode "i": compact, cheap to append to, and compared and sent at memory speed.
if TYPE_CHECKING:
    Tokens: TypeAlias = array[int]
else:
    Tokens = array  # not subscriptable before Python 3.12
# Indices into a KV pool, one for each token.
Slots: TypeAlias = NDArray[np.int32]
Keep: TypeAlias = Literal["device", "disk"]  # the tier that a named pin is charged to, and never leaves

# In the tree and in storage, a checkpoint is a run of this token, hung where its state was taken.
CHECKPOINT = -1
CACHE_SOURCES = ("device", "in_flight", "host", "disk", "shared")  # the fields of `CacheUsage` that add up
CACHE_COUNTS = (*CACHE_SOURCES, "pinned_tokens", "truncated_messages")
MAX_SALT_CHARS = 1024
MAX_PIN_CONTENT_BYTES = 2**26
MAX_TOP_LOGPROBS = 20  # alternatives for a token
# A request's system message or tools may be joined to a pinned one, and so replace up to this many of its
# last tokens: the markup that closes it.
PIN_CLOSING_TOKENS = 8
_LONG_ROPE_MARK = "/long-rope".rjust(MAX_SALT_CHARS + 1)  # too long for any caller's salt to end with


class Namespace(NamedTuple):
    """Requests share state only inside one namespace."""

    tenant: str = ""
    salt: str = ""

    @property
    def long_rope(self) -> bool:
        """Whether its keys are rotated by LongRoPE's long factors, which apply to whole long sequences."""
        return self.salt.endswith(_LONG_ROPE_MARK)

    @property
    def callers_salt(self) -> str:
        return self.salt.removesuffix(_LONG_ROPE_MARK)

    def with_long_rope(self) -> "Namespace":
        return self if self.long_rope else Namespace(self.tenant, self.salt + _LONG_ROPE_MARK)


class Stamped(Protocol):
    @property
    def namespace(self) -> Namespace: ...
    @property
    def epoch(self) -> int | None: ...


class FlushEpochs(Counter[str]):
    """Each tenant's epoch: how often it has been flushed, here or on another replica.

    The front end stamps each request with it, and both processes follow one rule: work from an older
    epoch runs to its end, but leaves nothing behind except a pin that it names.
    """

    def is_current(self, work: Stamped) -> bool:
        return work.epoch is None or work.epoch >= self[work.namespace.tenant]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose a request's tokens, and when to stop. Whoever builds one has checked its values."""

    max_tokens: int  # 0 computes the prompt and produces nothing
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_tokens: frozenset[int] = frozenset()  # the end-of-text ids too, unless they are to be ignored
    logprobs: int | None = None  # alternatives to report with each output token; None reports nothing
    prompt_logprobs: int | None = None  # the same for prompt tokens
    grammar: str | None = None  # in llguidance's format: the output must follow it
    reasoning_budget: "ReasoningBudget | None" = None
    min_tokens: int = 0  # until there are so many, a stop token is chosen only if the grammar allows no other
    # If given, all three penalties count this many last tokens, of the prompt too, as llama.cpp's do.
    penalty_window: int | None = None

    penalized: bool = field(init=False)
    adjusted: bool = field(init=False)  # whether a bias, a penalty or `min_tokens` changes its logits
    masked: bool = field(init=False)  # whether sampling each token waits for a mask of the tokens allowed
    bias_arrays: tuple[NDArray[np.int32], NDArray[np.float32]] | None = field(init=False, compare=False)
    stop_array: NDArray[np.int32] | None = field(init=False, compare=False)  # for `min_tokens` to hold back

    def __post_init__(self) -> None:
        """These fields are read for every token, so a property would be too slow."""
        penalized = bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
        object.__setattr__(self, "penalized", penalized and self.penalty_window != 0)
        object.__setattr__(self, "masked", self.grammar is not None or self.reasoning_budget is not None)
        bias = self.logit_bias
        arrays = (np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)) if bias else None
        object.__setattr__(self, "bias_arrays", arrays)
        stops = np.fromiter(self.stop_tokens, np.int32) if self.min_tokens and self.stop_tokens else None
        object.__setattr__(self, "stop_array", stops)
        object.__setattr__(self, "adjusted", bool(bias) or self.penalized or stops is not None)


class ReasoningBudget(NamedTuple):
    """If the output is still reasoning after `tokens` tokens, it is forced to close its reasoning."""

    tokens: int
    opener: str  # the text that starts reasoning; empty if the prompt already has it
    closer: str
    closing_tokens: tuple[int, ...]  # the closer, tokenized


class Score(NamedTuple):
    """A token's log-probability under the model itself, before bias, penalties and temperature."""

    logprob: float
    top: list[tuple[int, float]]  # (token, log-probability), likeliest first


class PackedScores(Sequence[Score]):
    """A run of scores in flat arrays: as objects, a million take a second to send, and long to free."""

    def __init__(self) -> None:
        self._logprobs = array("d")
        self._top_starts = array("q", [0])
        self._top_tokens = array("i")
        self._top_logprobs = array("d")

    def append(self, score: Score) -> None:
        self._logprobs.append(score.logprob)
        self._top_tokens.extend([token for token, _ in score.top])
        self._top_logprobs.extend([logprob for _, logprob in score.top])
        self._top_starts.append(len(self._top_tokens))

    def extend(self, scores: Iterable[Score]) -> None:
        for score in scores:
            self.append(score)

    def has_nan(self) -> bool:
        return bool(np.isnan(self._logprobs).any())

    def __len__(self) -> int:
        return len(self._logprobs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    @overload
    def __getitem__(self, index: int) -> Score: ...
    @overload
    def __getitem__(self, index: slice) -> list[Score]: ...
    def __getitem__(self, index: int | slice) -> Score | list[Score]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        top = slice(self._top_starts[position], self._top_starts[position + 1])
        pairs = zip(self._top_tokens[top], self._top_logprobs[top], strict=True)
        return Score(self._logprobs[position], list(pairs))


@dataclass(frozen=True, slots=True)
class CacheUsage:
    """Where the prompt tokens that a request did not compute came from."""

    device: int = 0
    in_flight: int = 0  # were still being computed or fetched for another request
    host: int = 0
    disk: int = 0
    pinned_tokens: int = 0
    shared: int = 0
    truncated_messages: int = 0  # left out of the prompt, by the front end

    @property
    def newly_pinned_tokens(self) -> int:
        """The tokens that were computed and pinned, which the protocols count as written to the cache."""
        return max(0, self.pinned_tokens - self.cached_tokens)

    @property
    def cached_tokens(self) -> int:
        return self.device + self.in_flight + self.host + self.disk + self.shared


@dataclass(frozen=True, slots=True)
class SpeculationCounts:
    """The steps that verified a draft, and the tokens that they produced."""

    steps: int = 0
    tokens: int = 0

    @property
    def acceptance_length(self) -> float | None:
        """Mean tokens for each verifying step, including the one that plain decoding would have given."""
        return self.tokens / self.steps if self.steps else None

    def __add__(self, other: "SpeculationCounts") -> "SpeculationCounts":
        return SpeculationCounts(self.steps + other.steps, self.tokens + other.tokens)


@dataclass(frozen=True, slots=True)
class PinRequest:
    """Keep a prompt's first `length` tokens.

    An unnamed pin is advisory, and keeps as much as the budget allows. A named pin is all or nothing,
    and replaces the tenant's pin of that name once its tokens are computed.
    """

    length: int
    ttl: float | None = 3600.0  # seconds after its last use; None is for ever
    name: str | None = None
    stored: bool = True  # whether a named pin comes back after a restart
    keep: Keep = "device"  # one that is kept on disk is the whole of its prompt
    content: bytes = b""  # see `NamedPin`

    def named_pin(self, namespace: Namespace, prompt: Tokens) -> "NamedPin":
        assert self.name is not None
        return NamedPin(namespace, self.name, prompt[: self.length], self.ttl, self.keep, self.content)


@dataclass(frozen=True, slots=True)
class NamedPin:
    namespace: Namespace
    name: str
    tokens: Tokens
    ttl: float | None
    keep: Keep = "device"
    content: bytes = b""  # what the tokens were made from. Only the front end reads it, and it may be empty.

    def checkpoint_positions(self, checkpoint_tokens: int) -> list[int]:
        """Where its checkpoints lie. It needs the first, and the others spare some prompts a prefill."""
        length = len(self.tokens)
        positions = [length]
        if self.keep == "device":  # a restart restores it by a request, whose last token has to run
            positions.append(length - 1)
        if self.content and length >= checkpoint_tokens + PIN_CLOSING_TOKENS:  # a short one is not worth it
            positions.append(length - PIN_CLOSING_TOKENS)
        return positions


class MemoryShare(NamedTuple):
    """How a server's other models bear on the size of one model's cache."""

    models: int = 1  # the most that may be loaded at once
    is_crowded: bool = False  # whether others are loaded now, and could make room
    promised_bytes: int = 0  # RAM that looks free, and that their caches will come to use
    wanted_tokens: int = 0  # what its context and its pins took when it was last loaded


ALONE = MemoryShare()
PinKey: TypeAlias = tuple[str, str]  # the tenant and the name


def first_of_each_name(pins: Iterable[NamedPin]) -> list[NamedPin]:
    by_name: dict[str, NamedPin] = {}
    for pin in pins:
        by_name.setdefault(pin.name, pin)
    return list(by_name.values())


def key_of_pin(pin: NamedPin) -> PinKey:
    return pin.namespace.tenant, pin.name


def with_checkpoint(tokens: Tokens, checkpoint_tokens: int) -> Tokens:
    """The key of the checkpoint that follows `tokens`."""
    return tokens + array("i", [CHECKPOINT]) * checkpoint_tokens


def common_length(first: Tokens | bytes, second: Tokens | bytes) -> int:
    """How many leading ids two runs of 32-bit token ids share."""
    ours, theirs = np.frombuffer(first, np.int32), np.frombuffer(second, np.int32)
    length = min(len(ours), len(theirs))
    differs = ours[:length] != theirs[:length]
    return int(differs.argmax()) if differs.any() else length
