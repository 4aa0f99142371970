"""Anthropic's routes, and the fields that they read."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from fastapi import APIRouter, Response

from trunkline.frontend.conversation import (
    CACHE_CONTROL,
    MAX_MESSAGES,
    MEDIA_PART,
    TEMPLATE_FIELDS,
    TEXT_PART,
    content_of,
    read_conversation,
    without_reasoning,
)
from trunkline.frontend.fields import (
    BOOLEAN,
    FREE_OBJECT,
    OBJECT,
    STRING,
    Kind,
    check_free_json,
    converted,
    integer,
    list_of,
    one_of,
    record,
    string_or,
    unsupported,
    variant,
)
from trunkline.frontend.prepare import Job
from trunkline.frontend.refusals import request_body
from trunkline.frontend.request import (
    LENGTH_FIELDS,
    OPTION_FIELDS,
    SHARED_OPTION_FIELDS,
    Options,
    Request,
    read_length,
)
from trunkline.frontend.thinking import read_thinking
from trunkline.frontend.tools import HOLDS_SCHEMA, MAX_TOOLS, PARAMETERS, TOOL_NAME
from trunkline.server import shapes
from trunkline.server.anthropic_replies import MessageWriter
from trunkline.server.exchange import reply
from trunkline.server.service import Authorized
from trunkline.server.spec import operation
from trunkline.text.calls import Call, dump
from trunkline.text.chat import Message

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
            tool_use=_block({"id": STRING, "name": STRING, "input": FREE_OBJECT}, "id", "name", "input"),
        ),
    },
)
_EXAMPLES = list_of(OBJECT, 0, 256)
_TOOL = record(
    {
        "type": one_of("custom"),
        "name": TOOL_NAME,
        "description": STRING,
        "input_schema": PARAMETERS,
        "input_examples": Kind(
            lambda value, name: check_free_json(_EXAMPLES.check(value, name), name), _EXAMPLES.schema
        ),
        "strict": BOOLEAN,
        "cache_control": CACHE_CONTROL,
    },
    required=["name", "input_schema"],
)
_CHOICE = record({"type": STRING, "name": TOOL_NAME, "disable_parallel_tool_use": BOOLEAN})
_NAMED_CHOICE = record({"type": STRING, "name": TOOL_NAME}, ["name"])
_KEPT_TURNS = string_or(
    converted(one_of("all"), lambda _: None),
    variant(
        "type",
        {
            "all": converted(OBJECT, lambda _: None),
            "thinking_turns": converted(record({"value": integer(1)}, ["value"]), lambda it: it["value"]),
        },
    ),
)
_EDIT = record({"type": one_of("clear_thinking_20251015"), "keep": _KEPT_TURNS}, ["type"])
MESSAGES_BODY = request_body(
    {
        "model": STRING,
        "messages": list_of(_MESSAGE, 1, MAX_MESSAGES),
        "system": content_of(TEXT_PART),
        "tools": list_of(_TOOL, 0, MAX_TOOLS),
        "tool_choice": variant("type", {**dict.fromkeys(_TOOL_CHOICES, _CHOICE), "tool": _NAMED_CHOICE}),
        "output_config": record({"format": HOLDS_SCHEMA, "effort": STRING, "task_budget": unsupported()}),
        "output_format": HOLDS_SCHEMA,
        "stop_sequences": OPTION_FIELDS["stop"],
        "stream": BOOLEAN,
        "context_management": record({"edits": list_of(_EDIT, 0, 16)}),
        "thread": record({"type": one_of("create")}),  # nothing is stored, so none can be continued
        "resumption": record({"type": one_of("disabled")}),
        **TEMPLATE_FIELDS,
        **LENGTH_FIELDS,
        **SHARED_OPTION_FIELDS,
    },
    required=["messages"],
)


@router.post("/v1/messages", openapi_extra=operation(shapes.MESSAGE, MESSAGES_BODY, runs=True))
async def create_message(call: Authorized) -> Response:
    """Answers a chat."""

    def read(body: Any) -> tuple[Job, bool]:
        fields, (request,) = read_messages(body, call.tenant)
        return call.prepare(request), fields.get("stream", False)

    job, stream = await call.translate(read)
    return reply(call, [job], MessageWriter(call.service.model_name), stream=stream)


@router.post("/v1/messages/count_tokens", openapi_extra=operation({"input_tokens": int}, MESSAGES_BODY))
async def count_tokens(call: Authorized) -> dict[str, int]:
    """The length of the prompt that this body makes, even past the context."""
    frontend = call.service.frontend

    def count(body: Any) -> int:
        _, (request,) = read_messages(body, call.tenant)
        return frontend.preparer.count(request, max(frontend.info.max_model_len, _COUNT_LIMIT))

    return {"input_tokens": await call.translate(count)}


def read_messages(body: Any, tenant: str) -> tuple[dict[str, Any], list[Request]]:
    fields = MESSAGES_BODY.check(body, "")
    messages: list[Message] = []
    if any(part["text"] for part in fields.get("system", [])):
        messages.append({"role": "system", "content": fields["system"], "source": "system"})
    for index, message in enumerate(fields["messages"]):
        messages += ({**each, "source": f"messages[{index}]"} for each in _translate(message))
    choice, last = fields.get("tool_choice", {"type": "auto"}), messages[-1]
    for edit in fields.get("context_management", {}).get("edits", ()):
        if (turns := edit.get("keep", 1)) is not None:
            _clear_thinking(messages, turns)
    variables = fields.get("chat_template_kwargs", {})
    if read_thinking(fields).enabled is None:  # as with Anthropic's models, where a template has the switch
        variables = {"enable_thinking": False, **variables}
    conversation = read_conversation(
        {
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
            **fields,
            "messages": messages,
            "tools": [_translate_tool(tool) for tool in fields.get("tools", [])],
            "tool_choice": _TOOL_CHOICES.get(choice["type"], choice),
            "chat_template_kwargs": variables,
        }
    )
    options = {
        "prefix_ttl": _DEFAULT_TTL_SECONDS,
        **fields,
        "max_tokens": read_length(fields),
        "stop": fields.get("stop_sequences", fields.get("stop")),
        "response_format": fields.get("output_config", {}).get("format", fields.get("output_format")),
    }
    return fields, [Request(conversation, Options.pick(options), tenant, "prompt", "output_config.format")]


def _clear_thinking(messages: list[Message], kept_turns: int) -> None:
    """A turn is all that the assistant says between two messages of the user's."""
    turn_has_thought = False
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            kept_turns -= turn_has_thought
            turn_has_thought = False
        elif kept_turns <= 0:
            messages[index] = without_reasoning(message)
        elif "reasoning_content" in message:
            turn_has_thought = True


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
    function = {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}
    if examples := tool.get("input_examples"):  # templates have no other place for them
        function["description"] = (
            f"{tool.get('description', '')}\n\nExample inputs: {dump(examples)}".lstrip()
        )
    return {**tool, "function": function}
