"""A request in the scheduler, and a sequence for each of its choices."""

import secrets
import struct
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from trunkline.cache.miss_diagnosis import ArrivalMatch
from trunkline.cache.path import Path
from trunkline.cache.tree import ReuseRecord
from trunkline.messages import ReadAheadRequest, Submit
from trunkline.plan import NOT_FINITE, Span
from trunkline.records import CacheUsage, Namespace, PackedScores, PinRequest, Tokens
from trunkline.tier_jobs import ReadResult

_Prompted = TypeVar("_Prompted", Submit, ReadAheadRequest)
_pack = struct.Struct("<qq").pack


class Status(IntEnum):
    WAITING = auto()  # it has never run
    PREEMPTED = auto()  # it waits again
    RUNNING = auto()
    FINISHING = auto()  # it has ended, but holds its path for one more step, to take a checkpoint
    FINISHED = auto()


class ScheduledRequest:
    """Choice 0 prefills the prompt and samples every choice's first token. The others then look it up."""

    def __init__(
        self,
        submit: Submit,
        arrival: int,
        *,
        checkpoints: bool = False,
        long_rope_after: int | None = None,
        is_read_ahead: bool = False,
    ) -> None:
        self.id = submit.request_id
        self.submit = submit
        self.sampling = submit.sampling
        self.prompt_length = len(submit.prompt)
        self.arrival = arrival
        self.epoch = submit.epoch
        self.is_read_ahead = is_read_ahead
        # Reading ahead must claim nothing in the shared store, or other replicas would wait for it.
        self.asks_storage = submit.use_cache and not is_read_ahead
        self.guesses_checkpoints = submit.use_cache and submit.forks is None  # for prompts yet unknown
        self.namespace = submit.namespace
        if not submit.use_cache:
            private = Namespace(submit.namespace.tenant, secrets.token_hex())
            self.namespace = private.with_long_rope() if submit.namespace.long_rope else private
        self.long_rope_after = long_rope_after
        self.seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed % 2**64
        self.stops = self.sampling.stop_tokens | {NOT_FINITE}  # the sampled values that end a sequence
        self.pins = pins_of(submit, checkpoints=checkpoints)
        self.named_pin = next((pin for pin in self.pins if pin.name is not None), None)
        self.saved_tokens = 0  # of that pin's prefill, from which it could go on after a restart
        self.reuse = ReuseRecord()
        self.arrival_match: ArrivalMatch | None = None  # if it uses the cache
        self.prefilled: CacheUsage | None = None  # what it reused, once the prompt has given finite logits
        self.reported_tokens = -1  # of the prompt, in the last `Progress`; -1 before the first
        self.scored_until = 0  # positions planned for prompt log-probabilities
        self.prompt_scores = None if self.sampling.prompt_logprobs is None else PackedScores()
        self.sequences = [Sequence(self, 0, submit.prompt[:])]

    def uniform(self, choice: int, produced: int) -> float:
        # A function of the position alone, so that no way of planning steps can change it.
        return (xxh3_64_intdigest(_pack(choice, produced), self.seed) >> 11) * 2.0**-53

    def outranks(self, other: "ScheduledRequest") -> bool:
        same_tenant = self.namespace.tenant == other.namespace.tenant
        return same_tenant and self.submit.priority < other.submit.priority


def in_its_namespace(submit: _Prompted, long_rope_after: int | None) -> _Prompted:
    """State computed with one set of rotary factors must never serve a prompt that needs the other."""
    if long_rope_after is None or len(submit.prompt) <= long_rope_after:
        return submit
    return replace(submit, namespace=submit.namespace.with_long_rope())


def pins_of(submit: Submit, *, checkpoints: bool) -> tuple[PinRequest, ...]:
    """A checkpoint has no logits, so one at a prompt's very end cannot serve that prompt again."""
    if not submit.use_cache:
        return ()
    last = len(submit.prompt) - 1
    whole = [pin for pin in submit.pins if checkpoints and pin.name is None and pin.length > last > 0]
    return (*submit.pins, *(replace(pin, length=last) for pin in whole))


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    request: ScheduledRequest
    choice: int
    tokens: Tokens  # prompt and output so far
    path: Path | None = None  # while it runs
    span: Span | None = None  # its last decode span, which the next step reuses
    mask: Future[bytes] | None = None  # for its next sample, once its grammar has been asked
    located: ReadResult | None = None  # storage's deepest checkpoint, until that has been acted on
    samples_left: int = field(init=False)  # that are not planned yet
    samples_in_flight: int = 0
    sample_index: int = 0  # of its newest sample, within that step
    uncomputed: int = 0  # tokens left to compute, when last counted
    passed_over: int = 0
    status: Status = Status.WAITING
    age_rank: tuple[int, int] = field(init=False)  # lower is older

    def __post_init__(self) -> None:
        self.age_rank = (self.request.arrival, self.choice)
        # Even a request for no tokens samples one, which shows that its state is finite.
        self.samples_left = max(1, self.request.sampling.max_tokens) - (self.choice > 0)

    @property
    def ended(self) -> bool:
        return self.status >= Status.FINISHING

    @property
    def produced(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def namespace(self) -> Namespace:
        """Its request's, until it grows past the length at which the rotary factors change."""
        namespace, limit = self.request.namespace, self.request.long_rope_after
        return namespace.with_long_rope() if limit is not None and len(self.tokens) > limit else namespace

    def span_end(self, start: int, most: int) -> int:
        end, request = min(len(self.tokens), start + most), self.request
        if start < request.scored_until and not request.prefilled:
            return min(end, request.scored_until)  # recomputed after a preemption, and scored before it
        return end
