"""Routes for operators: health, readiness and metrics, at the paths that vLLM uses."""

import asyncio
import time

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from trunkline.errors import EngineError
from trunkline.frontend import fields as ft
from trunkline.frontend.prepare import new_request_id
from trunkline.messages import CatchUp, CaughtUp
from trunkline.server.openapi import operation
from trunkline.server.service import Authorized, Public

router = APIRouter(tags=["Operations"])

STALL_SECONDS = 60.0  # one step of a large model on a small CPU can take tens of seconds
_OK = ft.reply(status=ft.one_of("ok"))


@router.get("/health", openapi_extra=operation(_OK))
@router.head("/health", include_in_schema=False)
async def health(service: Public) -> dict[str, str]:
    """Returns 200 while each loaded engine's steps advance, and 503 otherwise."""
    if reason := service.models.pool.closed_because:
        raise EngineError(reason)
    for engine in service.models.engines:
        silence = time.monotonic() - engine.dispatcher.last_report_time
        if silence > STALL_SECONDS:
            raise EngineError(f"the engine has not finished a step for {silence:.0f} seconds")
    return {"status": "ok"}


@router.get("/ready", openapi_extra=operation(_OK))
@router.head("/ready", include_in_schema=False)
async def ready(service: Public) -> dict[str, str]:
    """Returns 200 while the server is healthy and accepts new work, and 503 otherwise."""
    if refusal := service.drain.refusal():
        raise refusal
    return await health(service)


@router.post("/fleet/catch_up", include_in_schema=False)
async def catch_up(call: Authorized) -> dict[str, bool]:
    """Called by a fleet's router: applies the caller's pins and flushes that wait in the shared store."""
    if reason := call.service.models.pool.closed_because:
        raise EngineError(reason)
    exchanged = call.service.settings.shared_cache is not None  # an unloaded model catches up as it starts
    for engine in call.service.models.engines:
        answer = engine.dispatcher.ask(CatchUp(new_request_id(), call.tenant), CaughtUp)
        exchanged &= (await asyncio.wrap_future(answer)).exchanged
    return {"exchanged": exchanged}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Public) -> Response:
    """Returns the metrics in Prometheus's text format."""
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)
