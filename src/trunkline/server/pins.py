"""The routes that create, show and delete named pins: /v1/prefixes."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from starlette.convertors import PathConvertor, register_url_convertor

from trunkline.frontend import fields as ft
from trunkline.frontend.generation import Generation
from trunkline.frontend.pins.prefix import PREFIX, Prefix, read_prefix
from trunkline.frontend.prepare import new_request_id
from trunkline.messages import Pins, Progress, Unpin
from trunkline.records import NamedPin
from trunkline.server.models.erasing import unpin_everywhere
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.encoding import DONE, json_response, sse
from trunkline.server.replies.sending import generation_response
from trunkline.server.replies.writer import ReplyWriter, progress_summary
from trunkline.server.service import Authorized, HttpCall, with_body

router = APIRouter(tags=["Pins"])


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # Starlette's stops at a line break, and would take "a\n" for "a"


register_url_convertor("text", _AnyText())
_PINNED = ft.reply(["model"], name=ft.STRING, tokens=ft.INTEGER, model=ft.STRING)


@router.post("/v1/prefixes", openapi_extra=operation(_PINNED, PREFIX, runs_model=True, errors=[409]))
@with_body
def pin_prefix(call: HttpCall, body: Any) -> Response:
    """Computes a prompt, or a chat's first messages, and keeps it. Replaces any pin of the same name."""
    return pin_response(call, read_prefix(body), stream=bool(body.get("stream")))


def pin_response(call: HttpCall, prefix: Prefix, *, stream: bool = False) -> Response:
    job = call.frontend.preparer.prepare_pin(prefix, call.tenant)
    model = call.frontend.settings.model_name if call.service.models.extras else None
    return generation_response(call, [job], _PinWriter(prefix.name, model), {"stream": stream})


class _PinWriter(ReplyWriter):
    """A stream has an event for each step of progress, and then the usual reply."""

    awaits_admission = True

    def __init__(self, name: str, model: str | None) -> None:
        self._name = name
        self._model = {"model": model} if model else {}

    def whole(self, generations: Sequence[Generation]) -> dict[str, Any]:
        return {"name": self._name, "tokens": len(generations[0].prompt), **self._model}

    def progress(self, position: int, progress: Progress) -> bytes:
        return sse({"name": self._name, "prompt_progress": progress_summary(progress)})

    def output(self, generations: Sequence[Generation], position: int, choice: int, *, last: bool) -> bytes:
        return b""

    def ending(self, generations: Sequence[Generation]) -> bytes:
        return sse(self.whole(generations)) + DONE


@router.get("/v1/prefixes", openapi_extra=operation(schemas.PINS, errors=[400, 404]))
async def list_prefixes(call: Authorized, model: str | None = None) -> Response:
    """Lists the caller's named pins, and how far those that are being computed have come."""
    served = await call.language_model(model)
    if served.info is None and served.settings.has_storage:  # only an engine can find its stored pins
        await call.hold_language_model(model)
    open_pins = served.frontend.dispatcher.open_pins(call.tenant) if served.is_running else {}
    computing = [{"name": name, **progress_summary(each.progress)} for name, each in open_pins.items()]

    def write() -> Response:
        pins = list(map(_summary, served.pins.of(call.tenant)))
        return JSONResponse({"object": "list", "data": pins, "computing": computing})

    return await run_in_threadpool(write)


@router.get("/v1/prefixes/{name:text}", openapi_extra=operation(schemas.PIN, errors=[400, 404]))
async def get_prefix(name: str, call: Authorized, model: str | None = None) -> Response:
    """Returns a pin, with the messages or the prompt that it was made from."""
    frontend = await call.hold_language_model(model)
    listed = frontend.dispatcher.pins.find(call.tenant, name)
    return await run_in_threadpool(
        lambda: json_response(_summary(listed.pin) | frontend.preparer.pins.source_of(listed))
    )


@router.delete("/v1/prefixes", openapi_extra=operation(schemas.DELETED_PINS, errors=[400, 404]))
async def unpin_all(
    call: Authorized, name: str | None = None, model: str | None = None, all_models: str = "false"
) -> dict[str, Any]:
    """Removes all of the caller's pins, those without names too, and lists the named ones.

    With `name`, it removes that one alone: a query can hold a name, such as `..`, that a path cannot.
    """
    if name is not None:
        return await unpin_prefix(name, call, model, all_models)
    pins = await _unpin(call, None, model, all_models)
    return {"object": "list", "data": pins, "deleted": True}


@router.delete("/v1/prefixes/{name:text}", openapi_extra=operation(schemas.DELETED_PIN, errors=[400, 404]))
async def unpin_prefix(
    name: str, call: Authorized, model: str | None = None, all_models: str = "false"
) -> dict[str, Any]:
    """Removes a pin. Its tokens stay cached until they are evicted or flushed.

    `all_models=true` also removes it from the other models, and from what other weights have stored.
    """
    pins = await _unpin(call, name, model, all_models)
    if not pins:
        raise HTTPException(404, f"there is no pin named {name!r}")
    return {**pins[0], "deleted": True}


def _is_true(all_models: str) -> bool:
    """Parsed here, because FastAPI's validation error is not in the protocol's format."""
    return bool(ft.one_of("true", "false").check(all_models.lower(), "all_models") == "true")


async def _unpin(
    call: HttpCall, name: str | None, model: str | None, all_models: str
) -> list[dict[str, Any]]:
    if _is_true(all_models):
        return list(map(_summary, await unpin_everywhere(call.service.models, call.tenant, name)))
    await call.hold_language_model(model)
    answer = await call.ask_engine(Unpin(new_request_id(), call.tenant, name), Pins)
    return list(map(_summary, answer.pins))


def _summary(pin: NamedPin) -> dict[str, Any]:
    return {"name": pin.name, "tokens": len(pin.tokens), "ttl": pin.ttl, "keep": pin.keep}
