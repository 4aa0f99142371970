"""Routes that inspect a request of any protocol without running it: cache explanation and tokenizing."""

from array import array
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.misses import describe_miss
from trunkline.frontend.request import Request
from trunkline.messages import Explain, Explained
from trunkline.server.anthropic.routes import MESSAGES_BODY, read_messages
from trunkline.server.openai.routes import CHAT_BODY, COMPLETION_BODY, read_chat, read_completion
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.encoding import json_response
from trunkline.server.replies.writer import cache_summary
from trunkline.server.responses.routes import RESPONSES_BODY, read_responses
from trunkline.server.service import Authorized, HttpCall, RequestReader, with_body
from trunkline.server.sglang import GENERATE_BODY, read_generate

router = APIRouter()

_MAX_TOKENIZED = 2**18  # tokens; the context instead, if that is longer
_ANY_BODY = ft.any_of(CHAT_BODY, COMPLETION_BODY, MESSAGES_BODY, RESPONSES_BODY, GENERATE_BODY)
# llama.cpp's flags, which may only have the values that describe what /tokenize does.
_LLAMA_CPP_FLAGS = {"add_special": True, "parse_special": True, "with_pieces": False}
_TOKENIZER_FLAGS = ft.record({name: ft.unsupported(value) for name, value in _LLAMA_CPP_FLAGS.items()})
_TOKENIZED = ft.reply(count=ft.INTEGER, max_model_len=ft.INTEGER, tokens=ft.list_of(ft.INTEGER))
_DETOKENIZED = ft.reply(prompt=ft.STRING)
_DETOKENIZE = ft.record(
    {"model": ft.STRING, "tokens": ft.TOKEN_IDS, "skip_special_tokens": ft.BOOLEAN}, required=["tokens"]
)

# What tells a Messages body from a chat body. Both have "messages".
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "output_config", "output_format", "context_management")
_ANTHROPIC_BLOCK_SUFFIXES = (
    *("tool_use", "tool_result", "tool_addition", "tool_removal"),
    *("thinking", "document", "search_result", "compaction", "fallback"),
)
_ANTHROPIC_CHOICES = ("auto", "any", "tool", "none")
_OPENAI_ROLES = ("developer", "tool", "function")
_OPENAI_KEYS = ("tool_calls", "function_call", "reasoning_content", "refusal", "function", "custom")


@router.post("/v1/cache/explain", tags=["Cache"], openapi_extra=operation(schemas.EXPLANATION, _ANY_BODY))
async def explain(call: Authorized) -> dict[str, Any]:
    """Says how much of a request of any protocol is cached now, and why no more is. Changes nothing."""
    job = await call.read_body(lambda body: call.frontend.preparer.prepare(_read_any_request(body, call)))
    answer = await call.ask_engine(Explain(job.submit), Explained)
    cache = replace(answer.cache, truncated_messages=job.truncated_messages)
    return {
        "prompt_tokens": len(job.submit.prompt),
        "cached_tokens": answer.cache.cached_tokens,
        "cache": cache_summary([cache], describe_miss(answer.miss, job, call.frontend.tokenizer)),
    }


@router.post("/tokenize", tags=["Operations"], openapi_extra=operation(_TOKENIZED, _ANY_BODY))
@with_body
def tokenize(call: HttpCall, body: Any) -> Response:
    """Returns the tokens of the prompt in a request of any protocol."""
    frontend = call.frontend
    context = frontend.info.max_model_len
    limit = max(context, _MAX_TOKENIZED)
    _TOKENIZER_FLAGS.check(body, "")
    request = _read_any_request(body, call)
    if isinstance(request.prompt, array):
        _check_count(request.prompt, request.prompt_field, limit)
    tokens = frontend.preparer.tokenize(request, limit)
    return json_response({"count": len(tokens), "max_model_len": context, "tokens": tokens})


@router.post("/detokenize", tags=["Operations"], openapi_extra=operation(_DETOKENIZED, _DETOKENIZE))
@with_body
def detokenize(call: HttpCall, body: Any) -> Response:
    """Returns the text of `tokens`, special ones included unless `skip_special_tokens` is true."""
    frontend = call.frontend
    fields = _DETOKENIZE.check(body, "")
    tokens = fields["tokens"]
    _check_count(tokens, "tokens", max(frontend.info.max_model_len, _MAX_TOKENIZED))
    skips = fields.get("skip_special_tokens", False)
    return json_response({"prompt": frontend.detokenize(tokens, "tokens", skip_special_tokens=skips)})


def _check_count(tokens: Sized, field: str, limit: int) -> None:
    if len(tokens) > limit:
        raise RequestError(f"{field} has {len(tokens)} ids, where the limit is {limit}", field)


def _read_any_request(body: Any, call: HttpCall) -> Request:
    read = _find_reader(ft.OBJECT.check(body, ""), call.http.headers)
    _, (request, *others) = read(body, call.tenant)
    if others:
        field = request.prompt_field
        raise RequestError(f"{field} must be one prompt here, not a list", field)
    return request


def _find_reader(body: Mapping[str, Any], headers: Mapping[str, str]) -> RequestReader:
    if body.get("messages") is not None:
        return read_messages if "anthropic-version" in headers or _is_anthropic(body) else read_chat
    if body.get("input") is not None:
        return read_responses
    if body.get("text") is not None or body.get("input_ids") is not None:
        return read_generate
    return read_completion


def _is_anthropic(body: Mapping[str, Any]) -> bool:
    """A body that is valid in both protocols counts as OpenAI's."""
    if any(body.get(name) is not None for name in _ANTHROPIC_FIELDS):
        return True
    messages, tools, choice = _objects(body["messages"]), _objects(body.get("tools")), body.get("tool_choice")
    entries = messages + tools
    if any(each.get("role") in _OPENAI_ROLES or any(map(each.get, _OPENAI_KEYS)) for each in entries):
        return False  # even with Anthropic's blocks, which the chat route accepts too
    block_types = (block.get("type") for message in messages for block in _objects(message.get("content")))
    if (
        any("input_schema" in tool for tool in tools)
        or (isinstance(choice, dict) and choice.get("type") in _ANTHROPIC_CHOICES)
        or any(isinstance(kind, str) and kind.endswith(_ANTHROPIC_BLOCK_SUFFIXES) for kind in block_types)
    ):
        return True
    # `thinking` is Anthropic's field, but the chat route accepts it too, so the rest must be plain.
    is_plain = not body.get("tools") and all(
        each.get("role") in ("user", "assistant") and each.keys() <= {"role", "content"} for each in messages
    )
    return body.get("thinking") is not None and is_plain


def _objects(value: Any) -> list[dict[str, Any]]:
    """Returns the objects in a value that should be a list but has not been checked yet."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
