"""Health, readiness, metrics and the tokenizer, by vLLM's and Prometheus's habits."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from trunkline.errors import EngineError, RequestError
from trunkline.frontend.conversation import CHAT_FIELDS
from trunkline.frontend.fields import TOKEN_IDS, record, with_either
from trunkline.frontend.prepare import new_request_id
from trunkline.frontend.request import OPTION_FIELDS, PROMPT, Options, read_prompt_or_messages
from trunkline.messages import CatchUp, CaughtUp
from trunkline.server.service import Authorized, Public
from trunkline.server.spec import operation
from trunkline.server.writer import to_json

router = APIRouter(tags=["Operations"])

STALL_SECONDS = 60.0  # one step of a large model on a small CPU can take tens of seconds
_TOKENIZE_LIMIT = 2**18  # tokens; the context instead, if that is longer

_TOKENIZE = with_either(
    "prompt",
    "messages",
    record({"prompt": PROMPT, **CHAT_FIELDS, "add_special_tokens": OPTION_FIELDS["add_special_tokens"]}),
)
_TOKENIZED = {"count": int, "max_model_len": int, "tokens": [int]}
_DETOKENIZE = record({"tokens": TOKEN_IDS}, required=["tokens"])


@router.get("/health", openapi_extra=operation({"status": "ok"}))
@router.head("/health", include_in_schema=False)
async def health(service: Public) -> dict[str, str]:
    """200 while the engine's steps advance, and 503 otherwise."""
    if reason := service.frontend.router.closed_because:
        raise EngineError(reason)
    silence = time.monotonic() - service.frontend.router.last_report_time
    if silence > STALL_SECONDS:
        raise EngineError(f"the engine has not finished a step for {silence:.0f} seconds")
    return {"status": "ok"}


@router.get("/ready", openapi_extra=operation({"status": "ok"}))
@router.head("/ready", include_in_schema=False)
async def ready(service: Public, http: Request) -> dict[str, str]:
    """200 while the server is healthy and takes new work, and 503 otherwise."""
    if refusal := http.app.state.drain.refusal():
        raise refusal
    return await health(service)


@router.post("/fleet/catch_up", include_in_schema=False)
async def catch_up(call: Authorized) -> dict[str, bool]:
    """For a fleet's router: carries out the pins and flushes that the store has for the caller."""
    command = CatchUp(new_request_id(), call.tenant)
    answer = await asyncio.wrap_future(call.service.frontend.router.ask(command, CaughtUp))
    return {"exchanged": answer.exchanged}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Public) -> Response:
    """Prometheus's text format."""
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.post("/tokenize", openapi_extra=operation(_TOKENIZED, _TOKENIZE))
async def tokenize(call: Authorized) -> Response:
    """The tokens that a completion's `prompt` or a chat's `messages` would become."""
    frontend = call.service.frontend
    context = frontend.info.max_model_len

    def answer(body: Any) -> bytes:
        fields = _TOKENIZE.check(body, "")
        prompt, field = read_prompt_or_messages(fields), "prompt" if "prompt" in fields else "messages"
        tokens = frontend.preparer.tokenize(
            prompt, Options.pick(fields), field, max(context, _TOKENIZE_LIMIT)
        )
        return to_json({"count": len(tokens), "max_model_len": context, "tokens": tokens.tolist()})

    return Response(await call.translate(answer), media_type="application/json")


@router.post("/detokenize", openapi_extra=operation({"prompt": str}, _DETOKENIZE))
async def detokenize(call: Authorized) -> Response:
    """The text of `tokens`, special ones included."""
    frontend = call.service.frontend
    limit = max(frontend.info.max_model_len, _TOKENIZE_LIMIT)

    def answer(body: Any) -> bytes:
        tokens = _DETOKENIZE.check(body, "")["tokens"]
        if len(tokens) > limit:
            raise RequestError(f"tokens has {len(tokens)} ids, where the limit is {limit}", "tokens")
        frontend.preparer.check_vocabulary(tokens, "tokens")
        return to_json({"prompt": frontend.tokenizer.decode(tokens)})

    return Response(await call.translate(answer), media_type="application/json")
