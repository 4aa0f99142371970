"""Questions about stored sequences, answered in the same way for the disk and the shared store."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Protocol

from trunkline.messages import EXCERPT_TOKENS
from trunkline.records import CHECKPOINT, NamedPin, Namespace, Tokens, with_checkpoint
from trunkline.tier_jobs import Divergence, KeptPrefix, Load, Locate
from trunkline.tiers.segments import ID_BYTES, SEGMENT_TOKENS, Segment, cut


class SegmentMatch(NamedTuple):
    segment: Segment  # as it is stored
    length: int  # how many of its leading tokens were asked for

    @property
    def end(self) -> int:
        return self.segment.start + self.length


def end_of(path: list[SegmentMatch]) -> int:
    return path[-1].end if path else 0


class SegmentStore(Protocol):
    def match(self, tenant: str, wanted: Iterable[Segment]) -> list[SegmentMatch]:
        """The stored path that shares the most leading tokens with `wanted`."""

    def children_of(self, tenant: str, parent: bytes, opening: bytes) -> list[bytes]:
        """The ids of some segments under `parent` that begin with the ids `opening`, best first."""

    def checkpoint_hints(self, tenant: str, segments: list[Segment], size: int) -> Iterable[int]:
        """The positions inside `segments`, deepest first, at which a checkpoint of `size` tokens begins."""


@dataclass(frozen=True, slots=True)
class StoredPaths:
    store: SegmentStore
    fingerprint: bytes
    checkpoint_tokens: int

    def cut(self, namespace: Namespace, tokens: Tokens, start: int = 0) -> Iterator[Segment]:
        """From the segment that holds position `start`."""
        return islice(cut(self.fingerprint, namespace, tokens), start // SEGMENT_TOKENS, None)

    def match(self, namespace: Namespace, tokens: Tokens, start: int = 0) -> list[SegmentMatch]:
        return self.store.match(namespace.tenant, self.cut(namespace, tokens, start))

    def deepest_start(self, job: Locate, matched: int, start: int) -> int:
        """The best place to start, from `start` on, given that the KV of `matched` tokens is stored."""
        if matched <= start or not (size := self.checkpoint_tokens):
            return max(start, matched)
        segments = list(self.cut(job.namespace, with_checkpoint(job.tokens[:matched], 1), start))
        for at in self.store.checkpoint_hints(job.namespace.tenant, segments, size):
            if at <= start:
                break
            # Eviction may have left only the first part of a checkpoint.
            if end_of(self.match(job.namespace, with_checkpoint(job.tokens[:at], size), at)) == at + size:
                return at
        return start

    def divergence(self, job: Load | Locate, path: list[SegmentMatch]) -> Divergence:
        """How the store goes on where `path`, the match of the job's tokens, ends."""
        if (known := end_of(path)) in (0, len(job.tokens)):
            return Divergence(known)
        (last, length), instead = path[-1], array("i")
        parent, opening = last.parent, last.ids[: length * ID_BYTES]
        while len(instead) < EXCERPT_TOKENS:
            if len(opening) == SEGMENT_TOKENS * ID_BYTES:
                parent, opening = Segment.under(parent, 0, opening).key, b""
            children = self.store.children_of(job.namespace.tenant, parent, opening)
            branches = (_before_checkpoint(ids[len(opening) :]) for ids in children)
            if (branch := next(filter(None, branches), None)) is None:
                break
            instead += branch
            opening += branch.tobytes()
            if len(opening) < SEGMENT_TOKENS * ID_BYTES:
                break
        return Divergence(known, instead[:EXCERPT_TOKENS])

    def of_pin(self, model: bytes, pin: NamedPin) -> Iterator[Tokens]:
        """The stored paths that a pin needs: its tokens, and any checkpoint at or just before their end.

        Another model's checkpoints are of unknown size, so a run of them is followed until it ends.
        """
        yield pin.tokens
        match = replace(self, fingerprint=model).match
        for end in pin.checkpoint_positions(0):
            size, head = SEGMENT_TOKENS, pin.tokens[:end]
            while (matched := end_of(match(pin.namespace, with_checkpoint(head, size)))) == end + size:
                size *= 4
            if matched > end:
                yield with_checkpoint(head, matched - end)

    def kept_lengths(
        self, keep: Iterable[KeptPrefix], pins: Iterable[tuple[bytes, NamedPin]]
    ) -> dict[Segment, int]:
        """The segments that an erase keeps, and how much of each. `pins` come with their fingerprints."""
        lengths: dict[Segment, int] = {}

        def add(model: bytes, namespace: Namespace, tokens: Tokens) -> None:
            for segment, length in self.store.match(namespace.tenant, cut(model, namespace, tokens)):
                lengths[segment] = max(length, lengths.get(segment, 0))

        for prefix in keep:
            add(self.fingerprint, prefix.namespace, prefix.tokens)
        for model, pin in pins:
            for tokens in self.of_pin(model, pin):
                add(model, pin.namespace, tokens)
        return lengths


def _before_checkpoint(ids: bytes) -> Tokens:
    tokens = array("i", ids)
    return tokens[: tokens.index(CHECKPOINT)] if CHECKPOINT in tokens else tokens
