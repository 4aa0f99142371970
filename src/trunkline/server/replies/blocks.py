"""Replies that are a list of blocks, each opened, filled and closed in turn, as in Messages and Responses."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

from trunkline.frontend.generation import Generation
from trunkline.server.replies.writer import ReplyWriter, named_sse
from trunkline.text.reply import ReplyPart

Events: TypeAlias = Iterator[dict[str, Any]]


class BlockWriter(ReplyWriter):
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
