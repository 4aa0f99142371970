"""Encodes replies as JSON and as server-sent events, whole or in pieces."""

import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeAlias

from starlette.responses import Response

# ASCII only, since some clients split a stream at every Unicode line break. Iterators are written as lists.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode
DONE = b"data: [DONE]\n\n"
BATCH = 64  # items of a list that are written in one call. A token with 20 alternatives is one item.

# One event's bytes: all at once, or in pieces between which other streams can go on.
EventBytes: TypeAlias = bytes | Iterator[bytes]


@dataclass(frozen=True)
class LargeItems:
    """Marks a list whose items are each large enough to be written in pieces."""

    items: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def to_json(body: Any) -> bytes:
    return _encode(body).encode()


def json_pieces(value: Any) -> Iterator[bytes]:
    """Encodes in small pieces. If a long list is an iterator, its items are also made and freed in pieces."""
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
        yield value if isinstance(value, bytes) else to_json(value)  # bytes are JSON already


def json_response(body: Any) -> Response:
    return Response(b"".join(json_pieces(body)), media_type="application/json")


def sse(body: Any) -> bytes:
    return b"data: %b\n\n" % to_json(body)


def named_sse(event: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), sse(event))


def sse_pieces(body: Any) -> Iterator[bytes]:
    return chain([b"data: "], json_pieces(body), [b"\n\n"])
