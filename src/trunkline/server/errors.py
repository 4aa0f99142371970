"""Errors as HTTP replies, in the shape of each route's protocol."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match

from trunkline.errors import ContextError, GenerationError, PinBudgetError, RequestError

_METHODS = ("GET", "HEAD", "POST", "DELETE")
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


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, RequestError):
        return 409 if isinstance(error, PinBudgetError) else 400
    return 500 if isinstance(error, GenerationError) else 503


def error_body(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    code = "context_length_exceeded" if isinstance(error, ContextError) else _CODE_BY_STATUS.get(status)
    return {
        "error": {
            "message": error.detail if isinstance(error, HTTPException) else str(error),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": error.field if isinstance(error, RequestError) else None,
            "code": code,
        }
    }


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    kind = _ANTHROPIC_TYPE_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error_body(error)["error"]["message"]}}


async def answer_error(request: Request, error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    if status_of(error) == 405:  # Starlette would name only the methods of the path's first route
        headers = {"Allow": ", ".join(method for method in _METHODS if _is_routed(request, method))}
    shape = anthropic_error_body if request.scope["path"].startswith("/v1/messages") else error_body
    return JSONResponse(shape(error), status_of(error), headers)


def _is_routed(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)
