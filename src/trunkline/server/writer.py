"""What a protocol supplies to a reply: its words."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.messages import Progress
from trunkline.server.errors import error_body

# ASCII only: some clients split a stream at every Unicode line break.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def to_json(body: Any) -> bytes:
    return _encode(body).encode()


def sse(body: Any) -> bytes:
    return b"data: %b\n\n" % to_json(body)


class Writer(ABC):
    """One reply: `whole`, or a stream made of the rest. `position` is a prompt's place in the request."""

    keep_alive = b": keep-alive\n\n"

    @abstractmethod
    def whole(self, generations: Sequence[Generation]) -> Any: ...

    def opening(self) -> bytes:
        return b""

    def progress(self, position: int, progress: Progress) -> bytes:
        return b""

    @abstractmethod
    def output(self, generations: Sequence[Generation], position: int, choice: int, *, last: bool) -> bytes:
        """What is new in one choice. `last` marks the whole reply's final output."""

    def ending(self, generations: Sequence[Generation]) -> bytes:
        return b"data: [DONE]\n\n"

    def failure(self, error: TrunklineError) -> bytes:
        return sse(error_body(error)) + b"data: [DONE]\n\n"
