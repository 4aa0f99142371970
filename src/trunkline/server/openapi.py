"""Builds /openapi.json from the field types of each route's body and reply."""

import threading
from collections.abc import Collection
from functools import cache
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from trunkline.frontend.fields import FieldType
from trunkline.server.replies import schemas


def operation(
    reply: FieldType, body: FieldType | None = None, *, runs_model: bool = False, errors: Collection[int] = ()
) -> dict[str, Any]:
    """Returns a route's `openapi_extra`.

    FastAPI cannot infer it: routes read their own bodies, to bound their size and keep the event loop free.
    """
    content, statuses, extra = _json_content(reply), [*errors], {}
    if body and body.schema:
        extra["requestBody"] = {"required": True, "content": _json_content(body)}
        statuses += [400, 404, 413, 429]
        if "stream" in body.schema.get("properties", ()):
            content["text/event-stream"] = {"schema": schemas.EVENT.schema}
    statuses += [500, 503] if runs_model else [503]
    return {**extra, "responses": {"200": {"content": content}, **{str(status): {} for status in statuses}}}


def serve_spec(app: FastAPI, *, has_keys: bool) -> None:
    """The spec takes a second to build, so that is left to a worker thread at the first request for it."""
    building = threading.Lock()

    @cache
    def content() -> bytes:
        return bytes(JSONResponse(_finished_spec(app, has_keys)).body)

    def answer(_: Request) -> Response:
        with building:
            return Response(content(), media_type="application/json")

    app.add_route("/openapi.json", answer, include_in_schema=False)


def _finished_spec(app: FastAPI, has_keys: bool) -> dict[str, Any]:
    """Fills in the error replies, which depend on a route's path and on whether the server has API keys."""
    spec = app.openapi()
    for path, operations in spec["paths"].items():
        error = _json_content(schemas.ANTHROPIC_ERROR if path.startswith("/v1/messages") else schemas.ERROR)
        for each in operations.values():
            responses = each["responses"]
            responses.pop("422", None)  # FastAPI's validation error, which no route returns
            if "security" in each:
                responses["401" if has_keys else "403"] = {}
                if not has_keys:
                    del each["security"]
            for status in responses.keys() - {"200"}:
                responses[status] = {"description": HTTPStatus(int(status)).phrase, "content": error}
    spec["components"].pop("schemas", None)  # only the 422 used them
    return spec


def _json_content(kind: FieldType) -> dict[str, Any]:
    return {"application/json": {"schema": kind.schema}}
