"""Anthropic's routes, and the fields that they read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend.chat.content import CACHE_CONTROL, PLAIN_CONTENT
from trunkline.frontend.chat.conversation import (
    MAX_MESSAGES,
    TEMPLATE_FIELDS,
    read_conversation,
    without_reasoning,
)
from trunkline.frontend.chat.reasoning import read_thinking
from trunkline.frontend.chat.tools import HOLDS_SCHEMA, MAX_TOOLS, PARAMETERS, TOOL_NAME
from trunkline.frontend.fields import (
    BOOLEAN,
    OBJECT,
    STRING,
    FieldType,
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
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import (
    LENGTH_FIELDS,
    OPTION_FIELDS,
    SHARED_OPTION_FIELDS,
    Options,
    Request,
    read_length,
)
from trunkline.frontend.unsupported import request_body
from trunkline.server.anthropic.blocks import message_of, translate
from trunkline.server.anthropic.replies import MessageWriter
from trunkline.server.counting import count_prompt
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.sending import reply
from trunkline.server.service import Authorized
from trunkline.text.calls import dump
from trunkline.text.chat import Message

router = APIRouter(tags=["Anthropic"])

_DEFAULT_TTL_SECONDS = 300.0
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

_EXAMPLES = list_of(OBJECT, 0, 256)
_TOOL = record(
    {
        "type": one_of("custom"),
        "name": TOOL_NAME,
        "description": STRING,
        "input_schema": PARAMETERS,
        "input_examples": FieldType(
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
        "messages": list_of(message_of(_TOOL), 1, MAX_MESSAGES),
        "system": PLAIN_CONTENT,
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


@router.post("/v1/messages", openapi_extra=operation(schemas.MESSAGE, MESSAGES_BODY, runs=True))
async def create_message(call: Authorized) -> Response:
    """Answers a chat."""

    def read(body: Any) -> tuple[PreparedRequest, bool]:
        fields, (request,) = read_messages(body, call.tenant)
        return call.prepare(request), fields.get("stream", False)

    job, stream = await call.translate(read)
    return reply(call, [job], MessageWriter(call.service), stream=stream)


@router.post("/v1/messages/count_tokens", openapi_extra=operation({"input_tokens": int}, MESSAGES_BODY))
async def count_tokens(call: Authorized) -> dict[str, int]:
    """The length of the prompt that this body makes, even past the context."""
    return {"input_tokens": await count_prompt(call, read_messages)}


def read_messages(body: Any, tenant: str) -> tuple[dict[str, Any], list[Request]]:
    fields = MESSAGES_BODY.check(body, "")
    messages: list[Message] = []
    if any(part["text"] for part in fields.get("system", [])):
        messages.append({"role": "system", "content": fields["system"], "source": "system"})
    for index, message in enumerate(fields["messages"]):
        messages += ({**each, "source": f"messages[{index}]"} for each in translate(message))
    if not messages:
        raise RequestError("messages has no content", "messages")
    choice, last = fields.get("tool_choice", {"type": "auto"}), messages[-1]
    variables = fields.get("chat_template_kwargs", {})
    if read_thinking(fields).enabled is None:  # as with Anthropic's models, where a template has the switch
        variables = {"enable_thinking": False, **variables}
    conversation = read_conversation(
        {
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
            **fields,
            "messages": messages,
            "tools": [_translate_tool(tool) for tool in _tools(fields)],
            "tool_choice": _TOOL_CHOICES.get(choice["type"], choice),
            "chat_template_kwargs": variables,
        }
    )
    for edit in fields.get("context_management", {}).get("edits", ()):
        if (turns := edit.get("keep", 1)) is not None:
            chat = conversation.chat
            conversation = replace(
                conversation, chat=replace(chat, messages=_clear_thinking(chat.messages, turns))
            )
    options = {
        "prefix_ttl": _DEFAULT_TTL_SECONDS,
        **fields,
        "max_tokens": read_length(fields),
        "stop": fields.get("stop_sequences", fields.get("stop")),
        "response_format": fields.get("output_config", {}).get("format", fields.get("output_format")),
    }
    return fields, [Request(conversation, Options.pick(options), tenant, "prompt", "output_config.format")]


def _clear_thinking(given: Sequence[Message], kept_turns: int) -> list[Message]:
    """A turn is all that the assistant says between two messages of the user's."""
    messages, turn_has_thought = list(given), False
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            kept_turns -= turn_has_thought
            turn_has_thought = False
        elif kept_turns <= 0:
            messages[index] = without_reasoning(message)
        elif "reasoning_content" in message:
            turn_has_thought = True
    return messages


def _tools(fields: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Those of `tools`, and those that blocks define. A later definition takes an earlier one's place."""
    blocks = (block for message in fields["messages"] for block in message.get("content", ()))
    added = {block["tool"]["name"]: block["tool"] for block in blocks if "tool" in block}
    listed = [added.pop(tool["name"], tool) for tool in fields.get("tools", [])]
    return [*listed, *added.values()]


def _translate_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    function = {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}
    if examples := tool.get("input_examples"):  # templates have no other place for them
        function["description"] = (
            f"{tool.get('description', '')}\n\nExample inputs: {dump(examples)}".lstrip()
        )
    return {**tool, "function": function}
