"""What a protocol supplies to a reply: its words."""

import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeAlias

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.messages import Progress
from trunkline.server.errors import error_body

# ASCII only: some clients split a stream at every Unicode line break. An iterator or an array is a list.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode
BATCH = 64  # items of a list that are written in one call. A token with 20 alternatives is one item.

# The bytes of one event: at once, or in pieces that are each quick to make, so that streams go on between.
EventBytes: TypeAlias = bytes | Iterator[bytes]


@dataclass(frozen=True)
class LargeItems:
    """A list whose every item may be long to write."""

    items: Iterable[Any]


def to_json(body: Any) -> bytes:
    return _encode(body).encode()


def json_pieces(value: Any) -> Iterator[bytes]:
    """Pass a long list as an iterator, and its items are also made and freed a few at a time."""
    if isinstance(value, dict) and value:
        for index, (key, each) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", to_json(key))
            yield from json_pieces(each)
        yield b"}"
    elif isinstance(value, LargeItems):
        yield b"["
        for index, item in enumerate(value.items):
            yield b"," if index else b""
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, list | array | Iterator):
        items, separator = iter(value), b""
        yield b"["
        while batch := list(islice(items, BATCH)):
            yield separator + to_json(batch)[1:-1]
            separator = b","
        yield b"]"
    else:
        yield to_json(value)


def sse(body: Any) -> bytes:
    return b"data: %b\n\n" % to_json(body)


def sse_pieces(body: Any) -> Iterator[bytes]:
    return chain([b"data: "], json_pieces(body), [b"\n\n"])


class ReplyWriter(ABC):
    """One reply: `whole`, or a stream made of the rest. `position` is a prompt's place in the request."""

    keep_alive = b": keep-alive\n\n"
    parses_arguments = False  # whether the protocol gives a call's arguments as an object, and not as text

    @abstractmethod
    def whole(self, generations: Sequence[Generation]) -> Any:
        """What `json_pieces` takes."""

    def opening(self) -> bytes:
        return b""

    def progress(self, position: int, progress: Progress) -> bytes:
        return b""

    @abstractmethod
    def output(
        self, generations: Sequence[Generation], position: int, choice: int, *, last: bool
    ) -> EventBytes:
        """What is new in one choice. `last` marks the whole reply's final output."""

    def ending(self, generations: Sequence[Generation]) -> bytes:
        return b"data: [DONE]\n\n"

    def failure(self, error: TrunklineError) -> bytes:
        return sse(error_body(error)) + b"data: [DONE]\n\n"
