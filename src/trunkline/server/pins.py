"""The routes that create, list and delete named pins: /v1/prefixes."""

from typing import Any

from fastapi import APIRouter, HTTPException, Response
from starlette.convertors import PathConvertor, register_url_convertor

from trunkline.frontend import fields as ft
from trunkline.frontend.prepare import new_request_id
from trunkline.frontend.request import PREFIX, Prefix, read_prefix
from trunkline.messages import ListPins, Pins, Unpin
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.sending import WholeResponse
from trunkline.server.service import Authorized, HttpCall, with_body

router = APIRouter(tags=["Pins"])


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # Starlette's stops at a line break, and would take "a\n" for "a"


register_url_convertor("text", _AnyText())
_PINNED = ft.reply(name=ft.STRING, tokens=ft.INTEGER)


@router.post("/v1/prefixes", openapi_extra=operation(_PINNED, PREFIX, runs_model=True, errors=[409]))
@with_body
def pin_prefix(call: HttpCall, body: Any) -> Response:
    """Computes a prompt, or a chat's first messages, and keeps it. Replaces any pin of the same name."""
    return pin_response(call, read_prefix(body))


def pin_response(call: HttpCall, prefix: Prefix) -> Response:
    job = call.service.frontend.preparer.prepare_pin(prefix, call.tenant)
    return WholeResponse(call, [job], lambda _: {"name": prefix.name, "tokens": len(job.submit.prompt)})


@router.get("/v1/prefixes", openapi_extra=operation(schemas.PINS))
async def list_prefixes(call: Authorized) -> dict[str, Any]:
    """Lists the caller's named pins."""
    pins = await _ask(call, ListPins(new_request_id(), call.tenant))
    return {"object": "list", "data": pins}


@router.delete("/v1/prefixes", openapi_extra=operation(schemas.DELETED_PINS, errors=[400, 404]))
async def unpin_all(call: Authorized, name: str | None = None, all_models: str = "false") -> dict[str, Any]:
    """Removes all of the caller's pins, those without names too, and lists the named ones.

    With `name`, it removes that one alone: a query can hold a name, such as `..`, that a path cannot.
    """
    if name is not None:
        return await unpin_prefix(name, call, all_models)
    pins = await _ask(call, Unpin(new_request_id(), call.tenant, None, _is_true(all_models)))
    return {"object": "list", "data": pins, "deleted": True}


@router.delete("/v1/prefixes/{name:text}", openapi_extra=operation(schemas.DELETED_PIN, errors=[400, 404]))
async def unpin_prefix(name: str, call: Authorized, all_models: str = "false") -> dict[str, Any]:
    """Removes a pin. Its tokens stay cached until they are evicted or flushed.

    `all_models=true` also removes it from what other weights, dtypes or quantizations have stored.
    """
    pins = await _ask(call, Unpin(new_request_id(), call.tenant, name, _is_true(all_models)))
    if not pins:
        raise HTTPException(404, f"there is no pin named {name!r}")
    return {**pins[0], "deleted": True}


def _is_true(all_models: str) -> bool:
    """Parsed here, because FastAPI's validation error is not in the protocol's format."""
    return bool(ft.one_of("true", "false").check(all_models.lower(), "all_models") == "true")


async def _ask(call: HttpCall, command: ListPins | Unpin) -> list[dict[str, Any]]:
    answer = await call.ask_engine(command, Pins)
    return [{"name": pin.name, "tokens": len(pin.tokens), "ttl": pin.ttl} for pin in answer.pins]
