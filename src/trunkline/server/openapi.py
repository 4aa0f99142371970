"""Describes the routes in /openapi.json: bodies by the kinds that check them, and replies by their shapes."""

from collections.abc import Collection
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI

from trunkline.frontend.fields import FieldType
from trunkline.server.replies import schemas

_TYPES: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    None: "null",
}


def operation(
    reply: schemas.Shape, body: FieldType | None = None, *, runs: bool = False, errors: Collection[int] = ()
) -> dict[str, Any]:
    """A route's `openapi_extra`. `runs` says that it runs the model.

    FastAPI cannot tell for itself: routes read their own bodies, to bound the size and keep the loop free.
    """
    content = _json(_schema(reply))
    if body and body.schema and "stream" in body.schema.get("properties", ()):
        content["text/event-stream"] = {"schema": _schema(schemas.EVENT)}
    statuses = [*errors, *[400, 413, 429] * bool(body), *[500] * runs, 503]
    request = {"requestBody": {"required": True, "content": _json(body.schema)}} if body else {}
    return {**request, "responses": {"200": {"content": content}, **{str(status): {} for status in statuses}}}


def finish_spec(app: FastAPI, *, has_keys: bool) -> None:
    """Adds what depends on a route's place and on the server's keys."""
    spec = app.openapi()
    for path, operations in spec["paths"].items():
        error = _schema(schemas.ANTHROPIC_ERROR if path.startswith("/v1/messages") else schemas.ERROR)
        for each in operations.values():
            responses = each["responses"]
            responses.pop("422", None)  # FastAPI's own refusal, which no route can give
            if "security" in each:
                responses["401" if has_keys else "403"] = {}
                if not has_keys:
                    del each["security"]
            for status in responses.keys() - {"200"}:
                responses[status] = {"description": HTTPStatus(int(status)).phrase, "content": _json(error)}
    spec["components"].pop("schemas", None)  # the 422's


def _json(schema: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _schema(shape: schemas.Shape) -> dict[str, Any]:
    match shape:
        case dict():
            properties = {key.removesuffix("?"): _schema(value) for key, value in shape.items()}
            required = [key for key in shape if not key.endswith("?")]
            return {"type": "object", "properties": properties, "required": required}
        case list([item]):
            return {"type": "array", "items": _schema(item)}
        case tuple():
            return {"anyOf": [_schema(each) for each in shape]}
        case str():
            return {"const": shape}
    return {"type": _TYPES[shape]}
