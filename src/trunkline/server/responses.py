"""OpenAI's Responses route, without stored state, and the fields that it reads."""

from collections.abc import Mapping
from typing import Any, NoReturn

from fastapi import APIRouter, Response

from trunkline.errors import ContextError, RequestError
from trunkline.frontend.conversation import (
    MARK_FIELDS,
    MAX_MESSAGES,
    MEDIA_PART,
    TEMPLATE_FIELDS,
    content_of,
    read_conversation,
)
from trunkline.frontend.fields import (
    BOOLEAN,
    OBJECT,
    STRING,
    Kind,
    check_free_json,
    converted,
    list_of,
    one_of,
    record,
    string_or,
    variant,
)
from trunkline.frontend.prepare import Job
from trunkline.frontend.refusals import request_body
from trunkline.frontend.request import LENGTH_FIELDS, SHARED_OPTION_FIELDS, Options, Request, read_length
from trunkline.frontend.tools import ARGUMENTS, HOLDS_SCHEMA, response_format
from trunkline.server import shapes
from trunkline.server.exchange import reply
from trunkline.server.prompt_cache import PROMPT_CACHE_FIELDS, is_prewarm, with_prompt_cache
from trunkline.server.responses_replies import ResponseWriter
from trunkline.server.responses_tools import TOOL_CHOICE, TOOLS, Function, read_call
from trunkline.server.service import Authorized
from trunkline.server.spec import operation

router = APIRouter(tags=["OpenAI"])

_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_ECHOED_DEFAULTS = {"parallel_tool_calls": True, "tool_choice": "auto"}


def _refuse_state(value: Any, name: str) -> NoReturn:
    advice = "this server stores no responses, so send the whole conversation as input"
    raise RequestError(f"{name} is not supported: {advice}", name)


def _texts(*types: str, **others: Kind) -> Kind:
    text = record({"text": STRING, **MARK_FIELDS}, ["text"])
    return content_of(variant("type", {**dict.fromkeys(["text", *types], text), **others}, default="text"))


_CALL_FIELDS = dict.fromkeys(["type", "call_id", "namespace", "name"], STRING)
_OUTPUT = _texts("input_text", "output_text", input_image=MEDIA_PART, input_file=MEDIA_PART)
_RESULT = record({"type": STRING, "call_id": STRING, "output": _OUTPUT}, ["call_id", "output"])
_ITEM = variant(
    "type",
    {
        "message": record(
            {
                "role": one_of("system", "developer", "user", "assistant"),
                "content": _texts("input_text", "output_text"),
            },
            ["role", "content"],
        ),
        "reasoning": record({"type": STRING, "content": _texts("reasoning_text")}),
        "function_call": record({**_CALL_FIELDS, "arguments": ARGUMENTS}, ["call_id", "name"]),
        "custom_tool_call": record({**_CALL_FIELDS, "input": STRING}, ["call_id", "name", "input"]),
        **dict.fromkeys(["function_call_output", "custom_tool_call_output"], _RESULT),
        "additional_tools": record({"tools": TOOLS}, ["tools"]),
        "item_reference": Kind(_refuse_state, None),
    },
    default="message",
)
RESPONSES_BODY = request_body(
    {
        "model": STRING,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt"], Kind(_refuse_state, None)),
        "input": string_or(
            converted(STRING, lambda text: [{"role": "user", "content": [{"text": text}]}]),
            list_of(_ITEM, 1, MAX_MESSAGES),
        ),
        "instructions": STRING,
        "tools": TOOLS,
        "tool_choice": TOOL_CHOICE,
        "text": record({"format": response_format(HOLDS_SCHEMA)}),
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


@router.post("/v1/responses", openapi_extra=operation(shapes.RESPONSE, RESPONSES_BODY, runs=True))
async def create_response(call: Authorized) -> Response:
    """Answers a conversation that is sent whole."""

    def read(body: Any) -> tuple[ResponseWriter, Job, bool]:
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


def read_responses(body: Any, tenant: str) -> tuple[dict[str, Any], list[Request]]:
    fields = RESPONSES_BODY.check(body, "")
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


def _functions(fields: Mapping[str, Any]) -> list[Function]:
    holders = (fields, *fields["input"])
    return [function for holder in holders for group in holder.get("tools", ()) for function in group]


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
    """Reasoning, text and calls that follow one another are one turn of the assistant's."""
    messages: list[dict[str, Any]] = []
    if instructions := fields.get("instructions"):
        messages.append({"role": "system", "content": [{"text": instructions}], "source": "instructions"})
    for index, item in enumerate(fields["input"]):
        source = f"input[{index}]"
        if "tools" in item:
            continue
        if "output" in item:
            result = {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({**result, "source": source})
            continue
        if item.get("role", "assistant") != "assistant":
            messages.append({**item, "source": source})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": [], "source": source})
        turn = messages[-1]
        if "call_id" in item:
            turn["tool_calls"].append(read_call(item))
        elif "role" in item:
            turn["content"] += item["content"]
        elif thought := "".join(part["text"] for part in item.get("content", [])):
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
    if not messages:
        raise RequestError("input has no message", "input")
    return messages
