"""OpenAI's Responses route, without stored state, and the fields that it reads."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.chat.conversation import MAX_MESSAGES, TEMPLATE_FIELDS, read_conversation
from trunkline.frontend.chat.tools import merge_tools
from trunkline.frontend.request import SHARED_OPTION_FIELDS, Options, Request
from trunkline.frontend.unsupported import request_body
from trunkline.server.openai.prompt_cache import PROMPT_CACHE_FIELDS, is_prewarm, with_prompt_cache
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.preparing import Caller, PreparedBody
from trunkline.server.replies.sending import generation_response
from trunkline.server.responses.items import ITEM, STORED, TEXT_OPTIONS, InputItem, join_items
from trunkline.server.responses.replies import ResponseWriter
from trunkline.server.responses.tools import TOOL_CHOICE, TOOLS, FunctionTool
from trunkline.server.service import Authorized, HttpCall, with_body

router = APIRouter(tags=["OpenAI"])

_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_ECHOED_DEFAULTS = {"parallel_tool_calls": True, "tool_choice": "auto"}

RESPONSES_BODY = request_body(
    {
        "model": ft.STRING,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt"], STORED),
        "input": ft.string_or(
            ft.converted(ft.TEXT, lambda text: [InputItem([{"role": "user", "content": [{"text": text}]}])]),
            ft.list_of(ITEM, 1, MAX_MESSAGES),
        ),
        "instructions": ft.TEXT,
        "tools": TOOLS,
        "tool_choice": TOOL_CHOICE,
        "text": TEXT_OPTIONS,
        "metadata": ft.OBJECT,
        "stream": ft.BOOLEAN,
        **TEMPLATE_FIELDS,
        **PROMPT_CACHE_FIELDS,
        **SHARED_OPTION_FIELDS,
    },
    required=["input"],
)


@router.post("/v1/responses", openapi_extra=operation(schemas.RESPONSE, RESPONSES_BODY, runs_model=True))
@with_body
def create_response(call: HttpCall, body: Any) -> Response:
    """Answers a conversation that is sent whole."""
    return generation_response(call, *prepare_response(call, body))


@router.post("/v1/responses/input_tokens", openapi_extra=operation(schemas.INPUT_TOKENS, RESPONSES_BODY))
async def count_input_tokens(call: Authorized) -> dict[str, Any]:
    """Counts the prompt's tokens, even if they exceed the context."""
    return {"object": "response.input_tokens", "input_tokens": await call.count_prompt(read_responses)}


def prepare_response(call: Caller, body: Any) -> PreparedBody:
    fields, requests = read_responses(body, call.tenant)
    jobs = list(call.prepare(requests))
    model, echoed = call.frontend.settings.model_name, _echoed(body, fields)
    writer = ResponseWriter(model, echoed, _functions(fields), prewarm=is_prewarm(fields))
    return PreparedBody(jobs, writer, fields)


def read_responses(body: Any, tenant: str) -> tuple[dict[str, Any], list[Request]]:
    fields = RESPONSES_BODY.check(body, "")
    for item in fields["input"]:
        fields |= {name: fields.get(name, {}) | changes for name, changes in item.settings.items()}
    tools = [{"function": each.definition, "source": each.source} for each in _functions(fields)]
    conversation = read_conversation({**fields, "messages": _translate_input(fields), "tools": tools})
    renamed = {"response_format": fields.get("text", {}).get("format")}
    options = Options.pick(with_prompt_cache(fields | renamed, conversation.marks), "text.format")
    return fields, [Request(conversation, options, tenant, "input")]


def _functions(fields: Mapping[str, Any]) -> list[FunctionTool]:
    """Returns the functions in `tools`, and those that input items define."""
    listed = (function for group in fields.get("tools", ()) for function in group)
    added = (function for item in fields["input"] for function in item.functions)
    return merge_tools(listed, added, lambda function: function.definition["name"])


def _echoed(body: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request's fields that a response repeats."""
    echoed = {
        **{name: body.get(name) for name in _ECHOED},
        **{name: body[name] if name in fields else default for name, default in _ECHOED_DEFAULTS.items()},
        "tools": [body["tools"][index] for index, group in enumerate(fields.get("tools", [])) if group],
    }
    if "prompt_cache_options" in fields:
        given, defaults = body["prompt_cache_options"], {"mode": "implicit", "ttl": "30m"}
        echoed["prompt_cache_options"] = {key: given.get(key) or value for key, value in defaults.items()}
    return {name: ft.check_json_size(value, name) for name, value in echoed.items()}


def _translate_input(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    messages = join_items(fields["input"])
    if instructions := fields.get("instructions"):
        messages.insert(0, {"role": "system", "content": [{"text": instructions}], "source": "instructions"})
    if not messages:
        raise RequestError("input has no message", "input")
    return messages
