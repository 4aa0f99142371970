"""A request in the scheduler, and the sequence of tokens that each of its choices is."""

import secrets
import struct
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from trunkline.cache.miss_diagnosis import ArrivalMatch
from trunkline.cache.path import Path
from trunkline.cache.tree import ReuseRecord
from trunkline.messages import ReadAheadRequest, Submit
from trunkline.plan import NOT_FINITE, Span
from trunkline.records import CacheUsage, Namespace, PackedScores, PinRequest, Tokens

_Prompted = TypeVar("_Prompted", Submit, ReadAheadRequest)
_pack = struct.Struct("<qq").pack


class ScheduledRequest:
    """Choice 0 computes the prompt and draws every choice's first token. The others then look it up."""

    def __init__(
        self,
        submit: Submit,
        arrival: int,
        *,
        checkpoints: bool = False,
        long_rope_after: int | None = None,
        is_reading: bool = False,
    ) -> None:
        self.id = submit.request_id
        self.submit = submit
        self.sampling = submit.sampling
        self.prompt_length = len(submit.prompt)
        self.arrival = arrival
        self.is_reading = is_reading
        # A reading must claim nothing in the shared store, or other replicas' requests would wait for it.
        self.asks_storage = submit.use_cache and not is_reading
        self.namespace = submit.namespace
        if not submit.use_cache:
            private = Namespace(submit.namespace.tenant, secrets.token_hex())
            self.namespace = private.with_long_rope() if submit.namespace.long_rope else private
        self.long_rope_after = long_rope_after
        self.seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed % 2**64
        self.last_tokens = self.sampling.stop_tokens | {NOT_FINITE}
        self.pins = pins_of(submit, checkpoints=checkpoints)
        self.reuse = ReuseRecord()
        self.arrival_match: ArrivalMatch | None = None  # unless it is to leave no trail
        self.started = False
        self.flushed = False  # while it was open, so that nothing of it is kept
        self.prefilled = False
        self.reported_tokens = 0  # of the prompt, in the last `Progress`
        self.scored_until = 0  # positions planned for prompt log-probabilities
        self.prompt_scores = None if self.sampling.prompt_logprobs is None else PackedScores()
        self.sequences = [Sequence(self, 0, submit.prompt[:])]

    def uniform(self, choice: int, produced: int) -> float:
        # A function of the position alone, so that no way of planning steps can change it.
        return (xxh3_64_intdigest(_pack(choice, produced), self.seed) >> 11) * 2.0**-53

    def leave_no_trace(self) -> None:
        """At a flush. Only a pin that it names outlasts it."""
        self.flushed = True
        self.arrival_match = None
        self.pins = tuple(pin for pin in self.pins if pin.name is not None)

    def outranks(self, other: "ScheduledRequest") -> bool:
        same_tenant = self.namespace.tenant == other.namespace.tenant
        return same_tenant and self.submit.priority < other.submit.priority

    def cache_usage(self, pinned_tokens: int) -> CacheUsage:
        """Whatever had to be run again comes off the slowest sources first."""
        cached = max(0, self.prompt_length - max(1, self.reuse.computed))  # its last token always runs
        device = min(self.reuse.device, cached)
        host = min(self.reuse.host, cached - device)
        disk = min(self.reuse.disk, cached - device - host)
        shared = min(self.reuse.shared, cached - device - host - disk)
        return CacheUsage(device, cached - device - host - disk - shared, host, disk, pinned_tokens, shared)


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
    span: Span | None = None  # for one output token, and filled in anew for each
    mask: Future[bytes] | None = None  # for its next draw, once its grammar has been asked
    samples_left: int = field(init=False)  # that are not planned yet
    samples_in_flight: int = 0
    sample_index: int = 0  # of its newest draw, within that step
    backlog: int = 0  # tokens left to compute, when last looked at
    passed_over: int = 0
    queued: bool = False
    preempted: bool = False
    ended: bool = False
    released: bool = False  # a step after it has ended, if it leaves a checkpoint
    age_rank: tuple[int, int] = field(init=False)  # lower is older

    def __post_init__(self) -> None:
        self.age_rank = (self.request.arrival, self.choice)
        # Even a request for no tokens draws one, which shows that its state is finite.
        self.samples_left = max(1, self.request.sampling.max_tokens) - (self.choice > 0)

    @property
    def produced(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def namespace(self) -> Namespace:
        """Its request's, until it grows past the length at which the rotary factors change."""
        namespace, line = self.request.namespace, self.request.long_rope_after
        return namespace.with_long_rope() if line is not None and len(self.tokens) > line else namespace

    def span_end(self, start: int, most: int) -> int:
        end, request = min(len(self.tokens), start + most), self.request
        if start < request.scored_until and not request.prefilled:
            return min(end, request.scored_until)  # recomputed after a preemption, and scored before it
        return end
