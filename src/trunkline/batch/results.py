"""The output's lines, in OpenAI's format: `{"id", "custom_id", "response", "error"}`.

A result's `id` holds its request's digest, by which a later run knows whether the request has been edited.
Nothing else in an error is random either, so a later run can tell that it has been written already.
"""

import re
from typing import Any, NamedTuple

import pydantic_core
import xxhash

from trunkline.batch.endpoints import ENDPOINTS
from trunkline.batch.input_file import DIGEST_DIGITS, LineError
from trunkline.server.errors import as_client_error, status_of
from trunkline.server.replies.encoding import to_json

_ID_PREFIX = "batch_req_"
RESULT_START = b'{"id":"%b' % _ID_PREFIX.encode()
_OUR_ID = re.compile(f"{_ID_PREFIX}([0-9a-f]{{{DIGEST_DIGITS}}})")


class Recipient(NamedTuple):
    """What is needed of a request to write its result."""

    custom_id: str
    url: str
    digest: str

    def response(self, body: Any, status: int = 200) -> bytes:
        response = {"status_code": status, "request_id": f"req_{self.digest}", "body": body}
        return _encode(self.digest, self.custom_id, response, None)

    def failure(self, exception: BaseException) -> bytes:
        """With the status and the body that the server would give."""
        error = as_client_error(exception)
        return self.response(ENDPOINTS[self.url].error_body(error), status_of(error))


def line_failure(number: int, error: LineError) -> bytes:
    details = {"code": error.code, "message": str(error), "param": error.field, "line": number}
    digest = xxhash.xxh3_128_hexdigest(ascii(details).encode())[:DIGEST_DIGITS]
    return _encode(digest, error.custom_id, None, details)


def _encode(digest: str, custom_id: str | None, response: Any, error: Any) -> bytes:
    return to_json({"id": _ID_PREFIX + digest, "custom_id": custom_id, "response": response, "error": error})


class EarlierResult(NamedTuple):
    custom_id: str | None
    is_answer: bool
    digest: str | None = None  # of its request; None if another program wrote it
    model: str | None = None  # that answered


def parse_result(text: bytes) -> EarlierResult | None:
    """None if it is not a whole result."""
    try:
        result = pydantic_core.from_json(text)
    except ValueError:
        return None
    match result:
        case {"custom_id": str() as custom_id, "response": {"status_code": 200} as response}:
            ours = _OUR_ID.fullmatch(str(result.get("id")))
            model = body.get("model") if isinstance(body := response.get("body"), dict) else None
            return EarlierResult(custom_id, True, ours[1] if ours else None, model)
        case {"custom_id": str() | None, "response": {"status_code": int()} | None, "error": _}:
            return EarlierResult(result["custom_id"], False)
    return None
