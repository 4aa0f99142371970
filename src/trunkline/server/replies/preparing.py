"""What each protocol makes of a body before anything is sent. The routes and `trunkline batch` share it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import Request
from trunkline.frontend.startup import Frontend
from trunkline.server.replies.writer import ReplyWriter


class Caller(Protocol):
    """Whoever sent a body: an `HttpCall`, or a batch."""

    @property
    def tenant(self) -> str: ...

    @property
    def frontend(self) -> Frontend: ...

    def prepare(self, requests: Sequence[Request]) -> Iterator[PreparedRequest]: ...


class PreparedBody(NamedTuple):
    jobs: list[PreparedRequest]  # one for each prompt
    writer: ReplyWriter
    fields: Mapping[str, Any]
