"""OpenAI's Responses route, without stored state, and the fields that it reads."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Response

from trunkline.errors import ContextError, RequestError
from trunkline.frontend.chat.conversation import MAX_MESSAGES, TEMPLATE_FIELDS, read_conversation
from trunkline.frontend.fields import (
    BOOLEAN,
    OBJECT,
    STRING,
    TEXT,
    check_free_json,
    converted,
    list_of,
    one_of,
    string_or,
)
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import LENGTH_FIELDS, SHARED_OPTION_FIELDS, Options, Request, read_length
from trunkline.frontend.unsupported import request_body
from trunkline.server.counting import count_prompt
from trunkline.server.openai.prompt_cache import PROMPT_CACHE_FIELDS, is_prewarm, with_prompt_cache
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.sending import reply
from trunkline.server.responses.items import ITEM, STORED, TEXT_OPTIONS, InputItem, join_items
from trunkline.server.responses.replies import ResponseWriter
from trunkline.server.responses.tools import TOOL_CHOICE, TOOLS, FunctionTool
from trunkline.server.service import Authorized

router = APIRouter(tags=["OpenAI"])

_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_ECHOED_DEFAULTS = {"parallel_tool_calls": True, "tool_choice": "auto"}

RESPONSES_BODY = request_body(
    {
        "model": STRING,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt"], STORED),
        "input": string_or(
            converted(TEXT, lambda text: [InputItem([{"role": "user", "content": [{"text": text}]}])]),
            list_of(ITEM, 1, MAX_MESSAGES),
        ),
        "instructions": TEXT,
        "tools": TOOLS,
        "tool_choice": TOOL_CHOICE,
        "text": TEXT_OPTIONS,
        "truncation": one_of("auto", "disabled"),
        "metadata": OBJECT,
        "stream": BOOLEAN,
        **TEMPLATE_FIELDS,
        **LENGTH_FIELDS,
        **PROMPT_CACHE_FIELDS,
        **SHARED_OPTION_FIELDS,
    },
    required=["input"],
)


@router.post("/v1/responses", openapi_extra=operation(schemas.RESPONSE, RESPONSES_BODY, runs=True))
async def create_response(call: Authorized) -> Response:
    """Answers a conversation that is sent whole."""

    def read(body: Any) -> tuple[ResponseWriter, PreparedRequest, bool]:
        fields, (request,) = read_responses(body, call.tenant)
        try:
            job = call.prepare(request)
        except ContextError as error:
            if fields.get("truncation") == "auto":  # on a prompt that fits it does nothing
                error.add_note("truncation: 'auto' is not supported, so nothing was dropped.")
            raise
        model, echoed = call.service.model_name, _echoed(body, fields)
        writer = ResponseWriter(model, echoed, _functions(fields), prewarm=is_prewarm(fields))
        return writer, job, fields.get("stream", False)

    writer, job, stream = await call.translate(read)
    return reply(call, [job], writer, stream=stream)


@router.post("/v1/responses/input_tokens", openapi_extra=operation(schemas.INPUT_TOKENS, RESPONSES_BODY))
async def count_input_tokens(call: Authorized) -> dict[str, Any]:
    """The length of the prompt that this body makes, even past the context."""
    return {"object": "response.input_tokens", "input_tokens": await count_prompt(call, read_responses)}


def read_responses(body: Any, tenant: str) -> tuple[dict[str, Any], list[Request]]:
    fields = RESPONSES_BODY.check(body, "")
    for item in fields["input"]:
        fields |= {name: fields.get(name, {}) | changes for name, changes in item.settings.items()}
    conversation = read_conversation(
        {
            **fields,
            "messages": _translate_input(fields),
            "tools": [{"function": each.definition, "source": each.source} for each in _functions(fields)],
        }
    )
    given = {
        **fields,
        "max_tokens": read_length(fields),
        "response_format": fields.get("text", {}).get("format"),
    }
    options = Options.pick(with_prompt_cache(given, conversation.marks))
    return fields, [Request(conversation, options, tenant, "input", "text.format")]


def _functions(fields: Mapping[str, Any]) -> list[FunctionTool]:
    """Those of `tools`, and those that items define. A later definition takes an earlier one's place."""
    listed = [function for group in fields.get("tools", ()) for function in group]
    added = {each.definition["name"]: each for item in fields["input"] for each in item.functions}
    listed = [added.pop(each.definition["name"], each) for each in listed]
    return [*listed, *added.values()]


def _echoed(body: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    echoed = {
        **{name: body.get(name) for name in _ECHOED},
        **{name: body[name] if name in fields else default for name, default in _ECHOED_DEFAULTS.items()},
        "tools": [body["tools"][index] for index, group in enumerate(fields.get("tools", [])) if group],
    }
    if "prompt_cache_options" in fields:
        given = body["prompt_cache_options"]
        echoed["prompt_cache_options"] = {
            "mode": given.get("mode") or "implicit",
            "ttl": given.get("ttl") or "30m",
        }
    return {name: check_free_json(value, name) for name, value in echoed.items()}


def _translate_input(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    messages = join_items(fields["input"])
    if instructions := fields.get("instructions"):
        messages.insert(0, {"role": "system", "content": [{"text": instructions}], "source": "instructions"})
    if not messages:
        raise RequestError("input has no message", "input")
    return messages
