"""Replies that are a list of blocks, each opened, filled and closed in turn, as in Messages and Responses."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from trunkline.frontend.generation import Generation
from trunkline.server.writer import Writer, sse
from trunkline.text.reply import Part

Events: TypeAlias = Iterator[dict[str, Any]]


class BlockWriter(Writer):
    def __init__(self) -> None:
        self._index = -1
        self._block: Part | None = None  # the open one, with all of its text so far

    def output(self, generations: Sequence[Generation], position: int, choice: int, *, last: bool) -> bytes:
        return self._frame(self._continue(generations[0].choices[0].take().parts))

    def ending(self, generations: Sequence[Generation]) -> bytes:
        closing = self._frame(self._close(self._block)) if self._block else b""
        return closing + self._frame(self._end(generations[0]))

    def _continue(self, parts: list[Part]) -> Events:
        for part in parts:
            block = self._block
            if block is None or (block.kind, block.id) != (part.kind, part.id):
                if block is not None:
                    yield from self._close(block)
                self._index += 1
                block = part._replace(text="")
                yield from self._open(block)
            self._block = block._replace(text=block.text + part.text)
            yield from self._fill(self._block, part.text)

    def _frame(self, events: Events) -> bytes:
        return b"".join(b"event: %b\n%b" % (event["type"].encode(), sse(event)) for event in events)

    @abstractmethod
    def _open(self, block: Part) -> Events: ...

    @abstractmethod
    def _fill(self, block: Part, new_text: str) -> Events: ...

    @abstractmethod
    def _close(self, block: Part) -> Events: ...

    @abstractmethod
    def _end(self, generation: Generation) -> Events: ...
