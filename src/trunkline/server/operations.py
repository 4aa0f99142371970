"""Health, readiness, metrics and the tokenizer, by vLLM's and Prometheus's habits."""

import asyncio
import time
from array import array
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from trunkline.errors import EngineError, RequestError
from trunkline.frontend.fields import BOOLEAN, TOKEN_IDS, record, unsupported
from trunkline.frontend.prepare import new_request_id
from trunkline.messages import CatchUp, CaughtUp
from trunkline.records import Tokens
from trunkline.server.any_protocol import ANY_BODY, read_any_request
from trunkline.server.openapi import operation
from trunkline.server.replies.writer import json_pieces, to_json
from trunkline.server.service import Authorized, Public

router = APIRouter(tags=["Operations"])

STALL_SECONDS = 60.0  # one step of a large model on a small CPU can take tens of seconds
_TOKENIZE_LIMIT = 2**18  # tokens; the context instead, if that is longer

# llama.cpp's, at the values that describe what this route does.
_TOKENIZER_FLAGS = record(
    {"add_special": unsupported(True), "parse_special": unsupported(True), "with_pieces": unsupported(False)}
)
_TOKENIZED = {"count": int, "max_model_len": int, "tokens": [int]}
_DETOKENIZE = record({"tokens": TOKEN_IDS, "skip_special_tokens": BOOLEAN}, required=["tokens"])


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


@router.post("/tokenize", openapi_extra=operation(_TOKENIZED, ANY_BODY))
async def tokenize(call: Authorized) -> Response:
    """The tokens that the prompt in a request of any protocol would become."""
    frontend = call.service.frontend
    context = frontend.info.max_model_len

    def answer(body: Any) -> bytes:
        _TOKENIZER_FLAGS.check(body, "")
        request = read_any_request(body, call)
        prompt, field, limit = request.prompt, request.prompt_field, max(context, _TOKENIZE_LIMIT)
        if isinstance(prompt, array):
            _check_count(prompt, field, limit)
        tokens = frontend.preparer.tokenize(prompt, request.options, field, limit)
        return b"".join(json_pieces({"count": len(tokens), "max_model_len": context, "tokens": tokens}))

    return Response(await call.translate(answer), media_type="application/json")


@router.post("/detokenize", openapi_extra=operation({"prompt": str}, _DETOKENIZE))
async def detokenize(call: Authorized) -> Response:
    """The text of `tokens`, special ones included unless `skip_special_tokens` is true."""
    frontend = call.service.frontend
    limit = max(frontend.info.max_model_len, _TOKENIZE_LIMIT)

    def answer(body: Any) -> bytes:
        fields = _DETOKENIZE.check(body, "")
        tokens = fields["tokens"]
        _check_count(tokens, "tokens", limit)
        frontend.preparer.check_vocabulary(tokens, "tokens")
        if fields.get("skip_special_tokens"):
            tokens = [token for token in tokens if token not in frontend.tokenizer.special_tokens]
        return to_json({"prompt": frontend.tokenizer.decode(tokens)})

    return Response(await call.translate(answer), media_type="application/json")


def _check_count(tokens: Tokens, field: str, limit: int) -> None:
    if len(tokens) > limit:
        raise RequestError(f"{field} has {len(tokens)} ids, where the limit is {limit}", field)
