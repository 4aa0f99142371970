"""Turns errors into HTTP replies, in the format of each route's protocol."""

import asyncio
import logging
import re
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline.errors import (
    ContextError,
    GenerationError,
    GrammarError,
    ModelLoadError,
    PinBudgetError,
    RequestError,
    TrunklineError,
    UnknownPinError,
)
from trunkline.server.http.request_record import record_of
from trunkline.server.other_routes import describe_unknown_path

_log = logging.getLogger(__name__)

_METHODS = ("GET", "HEAD", "POST", "DELETE")
_STATUS_BY_ERROR: dict[type, int] = {UnknownPinError: 404, PinBudgetError: 409}
_CODE_BY_STATUS = {
    401: "invalid_api_key",
    404: "not_found",
    409: "pin_budget_exceeded",
    413: "request_too_large",
    429: "rate_limit_exceeded",
}
_ANTHROPIC_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_KIND_BY_ERROR: dict[type, str] = {
    ContextError: "context_length_exceeded",
    GrammarError: "invalid_grammar",
    UnknownPinError: "unknown_pin",
}
_KIND_BY_STATUS = {
    **_CODE_BY_STATUS,
    403: "origin_not_allowed",
    405: "method_not_allowed",
    500: "server_error",
    503: "unavailable",
}
_TOP_FIELD = re.compile(r"[a-z_]{1,40}(\[\d+\])?(?=[.\[]|$)")  # deeper keys may be the client's own words


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, RequestError):
        return _STATUS_BY_ERROR.get(type(error), 400)
    return 500 if isinstance(error, GenerationError | ModelLoadError) else 503


def error_body(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    message, code = _message(error), _CODE_BY_STATUS.get(status)
    if isinstance(error, ContextError):
        message, code = _openai_too_long(error), "context_length_exceeded"
    kind = "invalid_request_error" if status < 500 else "server_error"
    param = (error.item or error.field) if isinstance(error, RequestError) else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    kind = _ANTHROPIC_TYPE_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = _anthropic_too_long(error) if isinstance(error, ContextError) else _message(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


def _message(error: Exception) -> str:
    return error.detail if isinstance(error, HTTPException) else str(error)


# Agents shorten their history only when they find these exact phrases, and some parse the numbers.
def _openai_too_long(error: ContextError) -> str:
    field, tokens, limit = error.field, error.tokens, error.limit
    if field in ("text", "input_ids"):  # SGLang's route
        text = f"The input ({tokens} tokens) is longer than the model's context length ({limit} tokens)."
    else:
        text = f"This model's maximum context length is {limit} tokens."
        text += f" However, your {field} resulted in {tokens} tokens."
    if not error.exact:
        text += " The count stopped early, so the true one is higher."
    text += f" With a reply, that exceeds the context window: please shorten {error.item or f'the {field}'}."
    return text


def _anthropic_too_long(error: ContextError) -> str:
    maximum = error.limit if error.tokens > error.limit else error.limit - 1  # a reply needs one token
    text = f"prompt is too long: {error.tokens} tokens > {maximum} maximum"
    return text if error.exact else f"{text} (counting stopped there)"


def kind_of_status(status: int) -> str:
    return _KIND_BY_STATUS.get(status, "invalid_request")


def record_error(scope: Scope, error: Exception) -> None:
    """Puts the error's kind in the request's log line."""
    record, status = record_of(scope), status_of(error)
    record.error = _KIND_BY_ERROR.get(type(error)) or kind_of_status(status)
    record.is_server_fault = status >= 500
    if isinstance(error, RequestError) and (field := _TOP_FIELD.match(error.item or error.field or "")):
        record.param = field[0]


def as_client_error(error: BaseException) -> TrunklineError:
    """Returns the error that the client gets for an exception, and logs it if it was unexpected.

    It takes any `BaseException`, since a panic in a Rust library is not an `Exception`.
    """
    if isinstance(error, TrunklineError):
        return error
    if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt | SystemExit):
        raise error
    _log.error("a request failed", exc_info=error)
    return GenerationError(f"the server failed on this request: {type(error).__name__}: {str(error)[:200]}")


class ErrorBoundary:
    """Answers unexpected exceptions in JSON. Starlette would use plain text, and uvicorn then disconnect."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def watch(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except BaseException as error:
            if started:
                raise
            await (await answer_error(Request(scope), as_client_error(error)))(scope, receive, send)


async def answer_error(request: Request, error: Exception) -> Response:
    record_error(request.scope, error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if status_of(error) == 405:  # Starlette would name only the methods of the path's first route
        headers = {"Allow": ", ".join(method for method in _METHODS if _takes_method(request, method))}
    elif status_of(error) == 404 and "app" in request.scope and "route" not in request.scope:
        error = HTTPException(404, describe_unknown_path(request.scope["path"], partial(_is_route, request)))
    write_body = anthropic_error_body if request.scope["path"].startswith("/v1/messages") else error_body
    return JSONResponse(write_body(error), status_of(error), headers)


def _is_route(request: Request, path: str) -> bool:
    scope = {**request.scope, "path": path}
    return any(route.matches(scope)[0] is not Match.NONE for route in request.app.routes)


def _takes_method(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)
