"""OpenAI's Responses route, without stored state, and the fields that it reads."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend.conversation import (
    CACHE_CONTROL,
    CHAT_FIELDS,
    MAX_MESSAGES,
    MEDIA_PART,
    content_of,
    read_conversation,
)
from trunkline.frontend.fields import (
    BOOLEAN,
    OBJECT,
    STRING,
    Kind,
    converted,
    list_of,
    one_of,
    record,
    string_or,
    unsupported,
    variant,
)
from trunkline.frontend.prepare import Job
from trunkline.frontend.request import OPTION_FIELDS, SHARED_OPTION_FIELDS, Options, Request
from trunkline.frontend.tools import HOLDS_SCHEMA, response_format
from trunkline.server import shapes
from trunkline.server.exchange import reply
from trunkline.server.openai import RETENTION_FIELDS, read_retention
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
    text = record({"text": STRING, "cache_control": CACHE_CONTROL}, ["text"])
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
        "function_call": record({**_CALL_FIELDS, "arguments": STRING}, ["call_id", "name"]),
        "custom_tool_call": record({**_CALL_FIELDS, "input": STRING}, ["call_id", "name", "input"]),
        **dict.fromkeys(["function_call_output", "custom_tool_call_output"], _RESULT),
        "additional_tools": record({"tools": TOOLS}, ["tools"]),
        "item_reference": Kind(_refuse_state, None),
    },
    default="message",
)
_BODY = record(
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
        "parallel_tool_calls": BOOLEAN,
        "reasoning": record({"effort": STRING}),
        "text": record({"format": response_format(HOLDS_SCHEMA)}),
        "max_output_tokens": OPTION_FIELDS["max_tokens"],
        "metadata": OBJECT,
        "stream": BOOLEAN,
        "chat_template_kwargs": CHAT_FIELDS["chat_template_kwargs"],
        **RETENTION_FIELDS,
        **SHARED_OPTION_FIELDS,
        "background": unsupported(False),
        "top_logprobs": unsupported(0),
    },
    required=["input"],
)


@router.post("/v1/responses", openapi_extra=operation(shapes.RESPONSE, _BODY, runs=True))
async def create_response(call: Authorized) -> Response:
    """Answers a conversation that is sent whole."""

    def read(body: Any) -> tuple[ResponseWriter, Job, bool]:
        fields = _BODY.check(body, "")
        groups = fields.get("tools", [])
        echoed = {
            **{name: body.get(name) for name in _ECHOED},
            **{name: body[name] if name in fields else default for name, default in _ECHOED_DEFAULTS.items()},
            "tools": [body["tools"][index] for index, group in enumerate(groups) if group],
        }
        functions = [
            function
            for holder in (fields, *fields["input"])
            for group in holder.get("tools", ())
            for function in group
        ]
        job = call.prepare(_read_request(fields, functions, call.tenant))
        return ResponseWriter(call.service.model_name, echoed, functions), job, fields.get("stream", False)

    writer, job, stream = await call.translate(read)
    return reply(call, [job], writer, stream=stream)


def _read_request(fields: Mapping[str, Any], functions: Sequence[Function], tenant: str) -> Request:
    conversation = read_conversation(
        {
            **fields,
            "messages": _translate_input(fields),
            "tools": [{"function": each.definition, "source": each.source} for each in functions],
            "reasoning_effort": fields.get("reasoning", {}).get("effort"),
            "separate_reasoning": True,
        }
    )
    options = {
        **read_retention(fields),
        **fields,
        "max_tokens": fields.get("max_output_tokens"),
        "response_format": fields.get("text", {}).get("format"),
    }
    return Request(conversation, Options.pick(options), tenant, "input", "text.format")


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
