"""`ReplyWriter`, with which each protocol formats its replies, and the parts that protocols share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.messages import Progress
from trunkline.records import CACHE_COUNTS, CacheUsage, SpeculationCounts
from trunkline.server.errors import error_body
from trunkline.server.replies.encoding import DONE, EventBytes, named_sse, sse
from trunkline.text.reply import ReplyPart

Events: TypeAlias = Iterator[dict[str, Any]]


class ReplyWriter(ABC):
    """Formats one reply: by `whole`, or as a stream by the other methods. `position` is a prompt's index."""

    keep_alive = b": keep-alive\n\n"
    parses_arguments = False  # whether the protocol gives a call's arguments as an object, and not as text
    awaits_admission = (
        False  # whether a stream starts only once the engine has it, so that a refusal has a status
    )

    @abstractmethod
    def whole(self, generations: Sequence[Generation]) -> Any:
        """Returns the body of a non-streamed reply, for `json_pieces` to encode."""

    def opening(self) -> bytes:
        return b""

    def progress(self, position: int, progress: Progress) -> bytes:
        return b""

    @abstractmethod
    def output(
        self, generations: Sequence[Generation], position: int, choice: int, *, last: bool
    ) -> EventBytes:
        """Returns the events for what is new in one choice. `last` marks the whole reply's final output."""

    def ending(self, generations: Sequence[Generation]) -> bytes:
        return DONE

    def failure(self, error: TrunklineError) -> bytes:
        return sse(error_body(error)) + DONE


class BlockWriter(ReplyWriter):
    """For a reply of blocks, each opened, filled and closed in turn, as in Messages and Responses."""

    def __init__(self) -> None:
        self._index = -1
        self._block: ReplyPart | None = None  # the open block, without its text
        self._pieces: list[str] = []  # its text so far

    def output(self, generations: Sequence[Generation], position: int, choice: int, *, last: bool) -> bytes:
        return self._encode_events(self._add_parts(generations[0].choices[0].take().parts))

    def ending(self, generations: Sequence[Generation]) -> bytes:
        cut = generations[0].choices[0].finish_reason == "length"
        return self._encode_events(chain(self._close_current(cut=cut), self._end(generations[0])))

    def _add_parts(self, parts: list[ReplyPart]) -> Events:
        for part in parts:
            if self._block is None or self._block.kind != part.kind:
                yield from self._close_current()
                self._index += 1
                self._block = part._replace(text="")
                yield from self._open(self._block)
            self._pieces.append(part.text)
            yield from self._fill(part)
            if part.kind == "call":  # a call arrives whole, and the client can run it at once
                yield from self._close_current()

    def _close_current(self, *, cut: bool = False) -> Events:
        if self._block is not None:
            block = self._block._replace(text="".join(self._pieces))
            self._block, self._pieces = None, []
            yield from self._close(block, cut=cut)

    def _encode_events(self, events: Iterable[dict[str, Any]]) -> bytes:
        return b"".join(map(named_sse, events))

    @abstractmethod
    def _open(self, block: ReplyPart) -> Events: ...

    @abstractmethod
    def _fill(self, part: ReplyPart) -> Events: ...

    @abstractmethod
    def _close(self, block: ReplyPart, *, cut: bool) -> Events: ...

    @abstractmethod
    def _end(self, generation: Generation) -> Events: ...


def cache_and_speculation(generations: Sequence[Generation]) -> dict[str, Any]:
    """Returns the two objects that every protocol's reply has beside its `usage`."""
    speculation = sum((generation.speculation for generation in generations), SpeculationCounts())
    miss = next((generation.miss for generation in generations if generation.miss), None)
    return {
        "cache": cache_summary([generation.cache for generation in generations], miss),
        "speculation": {"steps": speculation.steps, "acceptance_length": speculation.acceptance_length},
    }


def progress_summary(progress: Progress) -> dict[str, int]:
    return {"total": progress.total, "cache": progress.cached, "processed": progress.processed}


def cache_summary(usages: Sequence[CacheUsage], miss: dict[str, Any] | None) -> dict[str, Any]:
    sums = {name: sum(getattr(usage, name) for usage in usages) for name in CACHE_COUNTS}
    return {**sums, "miss": miss}
