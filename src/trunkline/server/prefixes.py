"""Named pins."""

import asyncio
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from trunkline.frontend.generation import Generation
from trunkline.frontend.prepare import new_request_id
from trunkline.frontend.request import PREFIX, read_prefix
from trunkline.messages import ListPins, Unpin
from trunkline.records import NamedPin
from trunkline.server.exchange import WholeReply
from trunkline.server.service import Authorized, takes

router = APIRouter(tags=["Pins"])


@router.post("/v1/prefixes", openapi_extra=takes(PREFIX))
async def pin_prefix(call: Authorized) -> Response:
    """Computes a prompt, or a chat's first messages, and keeps it. Replaces any pin of the same name."""
    preparer = call.service.frontend.preparer
    job = await call.translate(lambda body: preparer.prepare_pin(read_prefix(body), call.tenant))
    (pin,) = job.submit.pins

    def write(generations: Sequence[Generation]) -> dict[str, Any]:
        return {"name": pin.name, "tokens": pin.length}

    return WholeReply(call, [job], write)


@router.get("/v1/prefixes")
async def list_prefixes(call: Authorized) -> dict[str, Any]:
    """The caller's named pins."""
    pins = await asyncio.wrap_future(
        call.service.frontend.router.ask(ListPins(new_request_id(), call.tenant))
    )
    return {"object": "list", "data": [_describe(pin) for pin in pins]}


@router.delete("/v1/prefixes")
async def unpin_all(call: Authorized) -> dict[str, Any]:
    """Removes all of the caller's pins, those without names too, and lists the named ones."""
    pins = await asyncio.wrap_future(
        call.service.frontend.router.ask(Unpin(new_request_id(), call.tenant, None))
    )
    return {"object": "list", "data": [_describe(pin) for pin in pins], "deleted": True}


@router.delete("/v1/prefixes/{name:path}")
async def unpin_prefix(name: str, call: Authorized) -> dict[str, Any]:
    """Removes a pin. Its tokens stay cached until they are evicted or flushed."""
    command = Unpin(new_request_id(), call.tenant, name)
    pins = await asyncio.wrap_future(call.service.frontend.router.ask(command))
    if not pins:
        raise HTTPException(404, f"there is no pin named {name!r}")
    return {**_describe(pins[0]), "deleted": True}


def _describe(pin: NamedPin) -> dict[str, Any]:
    return {"name": pin.name, "tokens": len(pin.tokens), "ttl": pin.ttl}
