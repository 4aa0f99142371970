"""SGLang's native routes, as far as its benchmark clients and its router use them."""

import secrets
from array import array
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response

from trunkline import __version__
from trunkline.frontend import fields as ft
from trunkline.frontend import request
from trunkline.frontend.generation import Generation
from trunkline.frontend.unsupported import request_body
from trunkline.server.models.erasing import flush_everywhere
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.encoding import EventBytes, LargeItems, sse, sse_pieces
from trunkline.server.replies.sending import generation_response
from trunkline.server.replies.writer import ReplyWriter, cache_and_speculation
from trunkline.server.service import Authorized, HttpCall, Public, with_body
from trunkline.text.reply import text_of

router = APIRouter(tags=["SGLang"])

_LONG_OUTPUT_TOKENS = 2**15  # written in about two milliseconds
_OPTIONS = {**request.SHARED_OPTION_FIELDS, "add_special_tokens": request.OPTION_FIELDS["add_special_tokens"]}
_FIELDS = {
    "text": request.PROMPTS,
    "input_ids": request.PROMPTS,
    "sampling_params": request_body(_OPTIONS),
    "stream": ft.BOOLEAN,
    "return_token_ids": ft.BOOLEAN,  # they are always returned
    **_OPTIONS,
}
GENERATE_BODY = ft.with_either("text", "input_ids", request_body(_FIELDS))


class _GenerateWriter(ReplyWriter):
    """As in SGLang, each streamed chunk holds all of a prompt's output so far."""

    keep_alive = b"\n"  # SGLang's clients parse every other line as JSON, comments too

    def __init__(self, prompts: int, *, is_batch: bool) -> None:
        self._id = secrets.token_hex(16)
        self._is_batch = is_batch
        self._texts = [""] * prompts
        self._tokens = [array("i") for _ in range(prompts)]

    def whole(self, generations: Sequence[Generation]) -> Any:
        bodies = (self._body(generation, position) for position, generation in enumerate(generations))
        return LargeItems(bodies) if self._is_batch else next(bodies)

    def output(
        self, generations: Sequence[Generation], position: int, choice: int, *, last: bool
    ) -> EventBytes:
        body = self._body(generations[position], position)
        return sse_pieces(body) if len(body["output_ids"]) > _LONG_OUTPUT_TOKENS else sse(body)

    def _body(self, generation: Generation, position: int) -> dict[str, Any]:
        output = generation.choices[0].take()
        self._texts[position] += text_of(output.parts, "text")
        self._tokens[position].fromlist(output.tokens)
        cache = generation.cache
        stored = cache.disk + cache.shared
        details = {"device": cache.device + cache.in_flight, "host": cache.host, "storage": stored}
        return {
            "text": self._texts[position],
            "output_ids": self._tokens[position],
            "index": position,
            "meta_info": {
                "id": f"{self._id}-{position}",
                "finish_reason": output.finish_reason and {"type": output.finish_reason},
                "prompt_tokens": len(generation.prompt),
                "completion_tokens": generation.output_tokens,
                "cached_tokens": cache.cached_tokens,
                "cached_tokens_details": details,
            },
            **cache_and_speculation([generation]),
        }


@router.post("/generate", openapi_extra=operation(schemas.GENERATED, GENERATE_BODY, runs_model=True))
@with_body
def generate(call: HttpCall, body: Any) -> Response:
    """Continues `text` or `input_ids`, one prompt or a list."""
    fields, requests = read_generate(body, call.tenant)
    writer = _GenerateWriter(len(requests), is_batch=request.is_prompt_list(body[requests[0].prompt_field]))
    return generation_response(call, call.prepare(requests), writer, fields)


def read_generate(body: Any, tenant: str) -> tuple[dict[str, Any], list[request.Request]]:
    fields = GENERATE_BODY.check(body, "")
    options = request.Options.pick({"max_tokens": 128, **fields, **fields.get("sampling_params", {})})
    name = "text" if "text" in fields else "input_ids"
    return fields, request.each_prompt(fields[name], options, tenant, name)


@router.post("/flush_cache", openapi_extra=operation(ft.reply(flushed=ft.BOOLEAN)))
async def flush_cache(call: Authorized) -> dict[str, bool]:
    """Erases the caller's unpinned state from every tier, for every model."""
    await flush_everywhere(call.service.models, call.tenant)
    return {"flushed": True}


@router.get("/server_info", openapi_extra=operation(schemas.SERVER_INFO))
async def server_info(service: Public) -> dict[str, Any]:
    """Describes the first model, and the sizes that the engine chose."""
    settings, info = service.settings, service.models.first.info
    assert info is not None  # the first model has been loaded at start-up
    return {
        "version": __version__,
        "model_path": settings.model,
        "served_model_name": settings.model_name,
        "backend": info.backend,
        "dtype": info.dtype,
        "context_length": info.max_model_len,
        "vocab_size": info.vocab_size,
        "max_total_num_tokens": info.cache_tokens,
        "host_cache_tokens": info.host_cache_tokens,
        "page_size": info.page_size,
        "dp_size": 1,
        "tp_size": 1,
    }
