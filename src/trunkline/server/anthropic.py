"""Anthropic's routes, and the fields that they read."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from fastapi import APIRouter, Response

from trunkline.frontend.conversation import (
    CACHE_CONTROL,
    CHAT_FIELDS,
    MAX_MESSAGES,
    MEDIA_PART,
    TEXT_PART,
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
    unsupported,
    variant,
)
from trunkline.frontend.prepare import Job
from trunkline.frontend.request import OPTION_FIELDS, SHARED_OPTION_FIELDS, Options, Request
from trunkline.frontend.tools import HOLDS_SCHEMA, MAX_TOOLS, PARAMETERS, TOOL_NAME
from trunkline.server import shapes
from trunkline.server.anthropic_replies import MessageWriter
from trunkline.server.exchange import reply
from trunkline.server.service import Authorized
from trunkline.server.spec import operation
from trunkline.text.calls import Call, dump

router = APIRouter(tags=["Anthropic"])

_DEFAULT_TTL_SECONDS = 300.0
_COUNT_LIMIT = 2**20  # tokens: agents count to learn how far past the context they are
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _block(fields: Mapping[str, Kind], *required: str) -> Kind:
    return record({"type": STRING, **fields, "cache_control": CACHE_CONTROL}, required)


def _message(**blocks: Kind) -> Kind:
    return record({"role": STRING, "content": content_of(variant("type", blocks))}, ["content"])


_REFERENCE = converted(
    _block({"tool_name": STRING}, "tool_name"),
    lambda it: {**it, "text": f"You can call {it['tool_name']}.\n"},
)
_RESULT = content_of(
    variant(
        "type", {"text": TEXT_PART, "tool_reference": _REFERENCE, "image": MEDIA_PART, "document": MEDIA_PART}
    )
)
_MESSAGE = variant(
    "role",
    {
        "system": _message(text=TEXT_PART),
        "user": _message(
            text=TEXT_PART,
            tool_result=_block(
                {"tool_use_id": STRING, "content": _RESULT, "is_error": BOOLEAN}, "tool_use_id"
            ),
        ),
        "assistant": _message(
            text=TEXT_PART,
            thinking=_block({"thinking": STRING}, "thinking"),
            redacted_thinking=_block({}),
            tool_use=_block({"id": STRING, "name": STRING, "input": OBJECT}, "id", "name", "input"),
        ),
    },
)
_TOOL = record(
    {
        "type": one_of("custom"),
        "name": TOOL_NAME,
        "description": STRING,
        "input_schema": PARAMETERS,
        "strict": BOOLEAN,
        "cache_control": CACHE_CONTROL,
    },
    required=["name", "input_schema"],
)
_CHOICE = record({"type": STRING, "name": TOOL_NAME, "disable_parallel_tool_use": BOOLEAN})
_NAMED_CHOICE = record({"type": STRING, "name": TOOL_NAME}, ["name"])
_BODY = record(
    {
        "model": STRING,
        "messages": list_of(_MESSAGE, 1, MAX_MESSAGES),
        "system": content_of(TEXT_PART),
        "tools": list_of(_TOOL, 0, MAX_TOOLS),
        "tool_choice": variant("type", {**dict.fromkeys(_TOOL_CHOICES, _CHOICE), "tool": _NAMED_CHOICE}),
        "thinking": record({"type": STRING}, ["type"]),
        "output_config": record({"format": HOLDS_SCHEMA}),
        "output_format": HOLDS_SCHEMA,
        "cache_control": CACHE_CONTROL,
        "max_tokens": OPTION_FIELDS["max_tokens"],
        "stop_sequences": OPTION_FIELDS["stop"],
        "stream": BOOLEAN,
        "chat_template_kwargs": CHAT_FIELDS["chat_template_kwargs"],
        **SHARED_OPTION_FIELDS,
        "mcp_servers": unsupported([]),
    },
    required=["messages"],
)


@router.post("/v1/messages", openapi_extra=operation(shapes.MESSAGE, _BODY, runs=True))
async def create_message(call: Authorized) -> Response:
    """Answers a chat."""

    def read(body: Any) -> tuple[Job, bool]:
        fields = _BODY.check(body, "")
        return call.prepare(_read_request(fields, call.tenant)), fields.get("stream", False)

    job, stream = await call.translate(read)
    return reply(call, [job], MessageWriter(call.service.model_name), stream=stream)


@router.post("/v1/messages/count_tokens", openapi_extra=operation({"input_tokens": int}, _BODY))
async def count_tokens(call: Authorized) -> dict[str, int]:
    """The length of the prompt that this body makes, even past the context."""
    frontend = call.service.frontend

    def count(body: Any) -> int:
        request = _read_request(_BODY.check(body, ""), call.tenant)
        return frontend.preparer.count(request, max(frontend.info.max_model_len, _COUNT_LIMIT))

    return {"input_tokens": await call.translate(count)}


def _read_request(fields: Mapping[str, Any], tenant: str) -> Request:
    messages = []
    if any(part["text"] for part in fields.get("system", [])):
        messages.append({"role": "system", "content": fields["system"], "source": "system"})
    for index, message in enumerate(fields["messages"]):
        messages += ({**each, "source": f"messages[{index}]"} for each in _translate(message))
    choice, last = fields.get("tool_choice", {"type": "auto"}), messages[-1]
    thinks = fields.get("thinking", {}).get("type", "disabled") != "disabled"
    conversation = read_conversation(
        {
            **fields,
            "messages": messages,
            "tools": [_translate_tool(tool) for tool in fields.get("tools", [])],
            "tool_choice": _TOOL_CHOICES.get(choice["type"], choice),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "reasoning_effort": "high" if thinks else "none",
            "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
        }
    )
    options = {
        "prefix_ttl": _DEFAULT_TTL_SECONDS,
        **fields,
        "stop": fields.get("stop_sequences"),
        "response_format": fields.get("output_config", {}).get("format", fields.get("output_format")),
    }
    return Request(conversation, Options.pick(options), tenant, "prompt", "output_config.format")


def _translate(message: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each tool result is a message of its own."""
    role, blocks = message["role"], message["content"]
    if role == "assistant":
        yield _translate_answer(blocks)
    elif not blocks:
        yield dict(message)
    else:
        runs = [(kind, list(run)) for kind, run in groupby(blocks, lambda block: block["type"])]
        for kind, run in runs:
            if kind == "tool_result":
                yield from map(_translate_result, run)
            else:
                yield {"role": role, "content": run}


def _translate_result(block: Mapping[str, Any]) -> dict[str, Any]:
    content = [{"text": "Error: "}] * block.get("is_error", False) + block.get("content", [])
    return {**block, "role": "tool", "tool_call_id": block["tool_use_id"], "content": content}


def _translate_answer(blocks: list[Any]) -> dict[str, Any]:
    uses = [block for block in blocks if block["type"] == "tool_use"]
    marks = [use["cache_control"] for use in uses if "cache_control" in use]
    thinking = "".join(block["thinking"] for block in blocks if block["type"] == "thinking")
    return {
        "role": "assistant",
        "content": [block for block in blocks if block["type"] == "text"],
        "tool_calls": [Call(use["id"], use["name"], dump(use["input"])) for use in uses],
        **({"reasoning_content": thinking} if thinking else {}),
        **({"cache_control": marks[-1]} if marks else {}),
    }


def _translate_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {**tool, "function": {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}}
