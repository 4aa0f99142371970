"""The URLs that a line may have, each answered by the server's own reader and writer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import Request, check_batch
from trunkline.frontend.startup import Frontend
from trunkline.server.anthropic.routes import prepare_message
from trunkline.server.errors import anthropic_error_body, error_body
from trunkline.server.openai.routes import prepare_chat, prepare_completion
from trunkline.server.replies.preparing import Caller, PreparedBody
from trunkline.server.responses.routes import prepare_response

TENANT = ""  # the one of a server without keys, whose disk tier and pins a batch can therefore share


class Endpoint(NamedTuple):
    prepare: Callable[[Caller, Any], PreparedBody]
    error_body: Callable[[Exception], dict[str, Any]]


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(prepare_chat, error_body),
    "/v1/completions": Endpoint(prepare_completion, error_body),
    "/v1/responses": Endpoint(prepare_response, error_body),
    "/v1/messages": Endpoint(prepare_message, anthropic_error_body),
}


@dataclass(frozen=True)
class _BatchCaller:
    frontend: Frontend
    tenant: str = TENANT

    def prepare(self, requests: Sequence[Request]) -> Iterator[PreparedRequest]:
        check_batch(requests)
        return self.frontend.prepare_each(requests)


def prepare_body(frontend: Frontend, url: str, body: dict[str, Any]) -> PreparedBody:
    """A reply is written whole, even if the body asks for a stream."""
    whole = body | {"stream": False} if body.get("stream") is True else body
    return ENDPOINTS[url].prepare(_BatchCaller(frontend), whole)
