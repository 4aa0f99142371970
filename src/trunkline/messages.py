"""What the front end and the engine's process say to each other.

The front end sends commands. The engine sends a report after each step, and one a second while it is idle.
Silence therefore means that steps are not advancing. Most are tuples, which are the quickest to pickle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from trunkline.records import (
    CacheUsage,
    NamedPin,
    Namespace,
    PinKey,
    PinRequest,
    Sampling,
    Score,
    SpeculationCounts,
    Tokens,
)

MAX_CHOICES = 128
# On the device, for each tenant. Overlapping pins cost no budget, but each has its tokens.
MAX_PIN_NAMES = 256
MAX_READ_AHEADS = 256  # waiting, for each tenant
EXCERPT_TOKENS = 48  # of a text that is quoted to people


@dataclass(frozen=True, slots=True)
class Submit:
    """Generate `choices` continuations of one prompt.

    The sender has checked that the prompt is not empty, that its ids and those in `sampling` are in
    the vocabulary, and that prompt plus `max_tokens` is within `EngineInfo.max_model_len`.
    At most one of its pins has a name.
    """

    request_id: int
    prompt: Tokens
    sampling: Sampling
    choices: int = 1
    namespace: Namespace = field(default_factory=Namespace)
    use_cache: bool = True
    priority: int = 0  # lower goes first, among one tenant's requests
    pins: tuple[PinRequest, ...] = ()
    boundaries: tuple[int, ...] = ()  # ascending positions at which a later prompt is likely to diverge
    # From a caller that knows all of its prompts and sends them sorted: the ascending positions at which
    # later ones branch off. What leads up to them is evicted last, and checkpoints are taken only there.
    forks: tuple[int, ...] | None = None
    batch_size: int = 1  # the prompts that its caller sent together, this one included
    prefix: str | None = None  # the named pin that the prompt begins with, if the caller named one
    prefix_tokens: int = 0  # its length
    epoch: int | None = None  # see `FlushEpochs`; if the sender keeps none, the engine stamps it on arrival


@dataclass(frozen=True, slots=True)
class ReadAheadRequest:
    """Compute how a chat's next turn will begin, if and when there is room. It is not answered."""

    prompt: Tokens  # checked as a `Submit`'s is
    namespace: Namespace
    follows: int  # the id of the request that produced the reply
    known: int = 0  # leading tokens which that request computed. If they have left memory, this is dropped.
    boundaries: tuple[int, ...] = ()
    # Leading tokens of a named pin. Storage may have them, so they are never computed for this.
    pinned: int = 0
    epoch: int = 0  # that request's


class Abort(NamedTuple):
    """Stop a request, or one choice that has produced a token. Its events may still be on their way."""

    request_id: int
    choice: int | None = None


class Flush(NamedTuple):
    """Erase a tenant's unpinned state from every tier. Answered by `Done` or `Failed`."""

    request_id: int
    tenant: str


class Unpin(NamedTuple):
    """Remove a named pin, or without a name all pins.

    Answered by `Pins`, the named ones removed, or by `Failed` if that cannot be stored.
    """

    request_id: int
    tenant: str
    name: str | None
    all_models: bool = False  # also those stored under other fingerprints


class Explain(NamedTuple):
    """What would this request find cached now? Answered by `Explained`, and changes nothing."""

    submit: Submit

    @property
    def request_id(self) -> int:
        return self.submit.request_id


class TakeSnapshot(NamedTuple):
    """Answered by `SnapshotTaken`, some steps later if the tenant's part of the tree is large."""

    request_id: int
    tenant: str


class LookUpPrefix(NamedTuple):
    """Answered by `PrefixFound`: the prefix with this digest in a snapshot, if it is still cached."""

    request_id: int
    tenant: str
    digest: int
    length: int


class CatchUp(NamedTuple):
    """Exchange a tenant's flushes and pins with the other replicas now. Answered by `CaughtUp`."""

    request_id: int
    tenant: str


@dataclass(frozen=True, slots=True)
class Stop:
    """Drop open requests, write what the disk tier lacks, and exit."""


Question: TypeAlias = Flush | Unpin | Explain | TakeSnapshot | LookUpPrefix | CatchUp
Command: TypeAlias = Submit | ReadAheadRequest | Abort | Question | Stop


class Progress(NamedTuple):
    """Sent when a request leaves the queue, and again whenever more of its prompt is computed."""

    request_id: int
    total: int
    cached: int
    processed: int  # includes `cached`


MissReason = Literal["new", "diverged", "evicted", "no_checkpoint"]


class Miss(NamedTuple):
    """Why a prompt's reuse ended at `at_token`."""

    reason: MissReason
    at_token: int
    known_tokens: int  # how far the prompt is the same as an earlier sequence
    instead: Tokens  # that sequence's next tokens, if it had any


class Prefilled(NamedTuple):
    """Sent once for each request, before any `Generated`."""

    request_id: int
    cache: CacheUsage
    prompt_scores: Sequence[Score] | None  # for prompt[1:], if asked for
    miss: Miss | None = None


@dataclass(slots=True)
class Generated:
    """More tokens of one choice. A stop token is included, as the last."""

    request_id: int
    choice: int
    tokens: list[int]  # empty only when max_tokens is 0
    scores: list[Score] | None
    finish_reason: Literal["stop", "length"] | None
    verified: bool = False  # whether they come from a step that verified a draft


class Failed(NamedTuple):
    """The whole request has ended without an answer."""

    request_id: int
    cause: Literal["pin_budget", "grammar", "not_finite", "not_erased", "not_stored", "internal"]
    message: str

    @classmethod
    def over_pin_budget(cls, request_id: int, tokens: int, used: int, budget: int, names: int) -> "Failed":
        message = (
            f"a pin of {tokens} tokens does not fit: {used} of the pin budget's {budget} tokens are in use, "
            f"by named pins ({names} of at most {MAX_PIN_NAMES}) "
            "or by those of prefix_length and cache_control. "
            'Raise --pin-budget or --cache-size, or give the pin keep: "disk"'
        )
        return cls(request_id, "pin_budget", message)

    @classmethod
    def no_room_on_disk(cls, request_id: int, tokens: int, cause: str) -> "Failed":
        return cls(request_id, "pin_budget", f"a pin of {tokens} tokens cannot be kept on disk: {cause}")

    @classmethod
    def not_finite(cls, request_id: int) -> "Failed":
        advice = "--dtype bfloat16 or float32 has more range than float16"
        return cls(request_id, "not_finite", f"the model's logits were not finite; {advice}")

    @classmethod
    def not_stored(cls, request_id: int, cause: str) -> "Failed":
        message = f"the change to the named pins was not stored, and so not made: {cause}"
        return cls(request_id, "not_stored", message)

    @classmethod
    def not_erased(cls, request_id: int) -> "Failed":
        cause = "the disk refused to delete its files or the shared store is not erased yet"
        return cls(request_id, "not_erased", f"memory is flushed, but {cause}; see the server's log")

    @classmethod
    def internal(cls, request_id: int, error: Exception) -> "Failed":
        message = f"the engine could not run this request ({type(error).__name__}); see the server's log"
        return cls(request_id, "internal", message)


class Done(NamedTuple):
    request_id: int


class Flushed(NamedTuple):
    """Another replica was flushed. The tenant's epoch has advanced, and the front end must follow."""

    request_id: int
    tenant: str


class Pins(NamedTuple):
    request_id: int
    pins: list[NamedPin]


class Explained(NamedTuple):
    request_id: int
    cache: CacheUsage
    miss: Miss | None


class SnapshotBlock(NamedTuple):
    """A run of tokens in the tree that has no fork and looks the same throughout."""

    id: int  # the digest of the prefix that ends with its first token, so it lasts while the block grows
    digest: int  # of the prefix that ends with its last token
    parent: int | None
    start: int
    end: int
    weight: int  # its tokens and all of those under it
    tier: str
    frontier: int  # where its computed KV ends
    pinned: bool
    requests: int  # that hold it now
    salted: bool
    checkpoints: list[int]
    quote: Tokens  # how it begins
    before: Tokens  # what leads up to it, since its first character may begin there


class TreeSnapshot(NamedTuple):
    blocks: list[SnapshotBlock]  # only some of a large tree's; parents come before their children
    tokens: int
    device_tokens: int  # with the slots of checkpoints
    host_tokens: int


class SnapshotTaken(NamedTuple):
    request_id: int
    snapshot: TreeSnapshot


class PrefixFound(NamedTuple):
    request_id: int
    prefix: tuple[Namespace, Tokens] | None
    block: int | None = None  # the id of the block with its last token, if the latest snapshot has it


class CaughtUp(NamedTuple):
    """This replica has applied the others' flushes and pins, and has published its own."""

    request_id: int
    exchanged: bool  # false if there is no store, or it is away


Answer: TypeAlias = Done | Pins | Explained | SnapshotTaken | PrefixFound | CaughtUp
Event: TypeAlias = Progress | Prefilled | Generated | Failed | Flushed | Answer


class Stats(NamedTuple):
    """The engine's state after the events that it is sent with. A tuple, since every step sends one."""

    prefill_tokens: int = 0  # since start-up: prompt tokens that went through the model
    preemptions: int = 0  # since start-up
    verified_steps: int = 0  # since start-up
    verified_tokens: int = 0  # that those steps produced
    running: int = 0
    waiting: int = 0
    read_aheads: int = 0  # begun or not; they count as neither running nor waiting
    locked_tokens: int = 0  # held by live requests
    device_tokens: int = 0
    host_tokens: int = 0
    pinned_tokens: int = 0

    @property
    def speculation(self) -> SpeculationCounts:
        return SpeculationCounts(self.verified_steps, self.verified_tokens)


class PlainTokens(NamedTuple):
    """A step's `Generated` events that have one token and nothing else, in columns: far cheaper to send."""

    request_ids: list[int]
    choices: list[int]
    tokens: list[int]


class Report(NamedTuple):
    packed: Sequence[Event | PlainTokens]  # `events` unpacks these
    stats: Stats
    pins: Sequence[tuple[PinKey, NamedPin | None]] = ()  # the names that have changed; None if removed

    @property
    def events(self) -> list[Event]:
        events: list[Event] = []
        for event in self.packed:
            if isinstance(event, PlainTokens):
                rows = zip(*event, strict=True)
                events += [Generated(request, choice, [token], None, None) for request, choice, token in rows]
            else:
                events.append(event)
        return events


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """The engine's first message, once it can serve."""

    backend: str  # such as "cpu (avx2, 2 threads)"
    dtype: str
    cache_tokens: int
    host_cache_tokens: int
    page_size: int
    max_model_len: int
    vocab_size: int
    eos_tokens: frozenset[int]  # from config.json and generation_config.json
    checkpoint_tokens: int = 0  # the slots that one checkpoint takes; 0 if the model needs none
    has_disk_tier: bool = False
    unclaimed_bytes: int = 0  # the RAM of its tiers, which the system hands over only as they fill
