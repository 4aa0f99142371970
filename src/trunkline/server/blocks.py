"""Replies that are a list of blocks, each opened, filled and closed in turn, as in Messages and Responses."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from fastapi import Response

from trunkline.frontend.generation import Generation
from trunkline.frontend.prepare import Job
from trunkline.server.exchange import StreamedReply, StreamWriter, WholeReply, sse
from trunkline.server.service import Call
from trunkline.text.reply import Part

Events: TypeAlias = Iterator[dict[str, Any]]


class BlockWriter(StreamWriter):
    def __init__(self) -> None:
        self._index = -1
        self._block: Part | None = None  # the open one, with all of its text so far

    def reply(self, call: Call, job: Job, fields: Mapping[str, Any]) -> Response:
        return (
            StreamedReply(call, [job], self) if fields.get("stream") else WholeReply(call, [job], self.whole)
        )

    def output(self, generations: Sequence[Generation], position: int, choice: int, *, last: bool) -> bytes:
        (only,) = generations[0].choices
        parts = only.new_parts
        only.take()
        return self._frame(self._continue(parts))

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
    def whole(self, generations: Sequence[Generation]) -> dict[str, Any]: ...

    @abstractmethod
    def _open(self, block: Part) -> Events: ...

    @abstractmethod
    def _fill(self, block: Part, new_text: str) -> Events: ...

    @abstractmethod
    def _close(self, block: Part) -> Events: ...

    @abstractmethod
    def _end(self, generation: Generation) -> Events: ...
