"""Anthropic's routes, and the fields that they read."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.chat.content import CACHE_CONTROL, PLAIN_CONTENT
from trunkline.frontend.chat.conversation import MAX_MESSAGES, TEMPLATE_FIELDS, read_conversation
from trunkline.frontend.chat.reasoning import read_thinking
from trunkline.frontend.chat.tools import MAX_TOOLS, PARAMETERS, SCHEMA_FIELD, TOOL_NAME, merge_tools
from trunkline.frontend.request import SHARED_OPTION_FIELDS, Options, Request
from trunkline.frontend.unsupported import request_body
from trunkline.server.anthropic.blocks import message_of, to_chat_messages
from trunkline.server.anthropic.replies import MessageWriter
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.preparing import Caller, PreparedBody
from trunkline.server.replies.sending import generation_response
from trunkline.server.service import Authorized, HttpCall, with_body
from trunkline.text.calls import dump
from trunkline.text.chat import Message

router = APIRouter(tags=["Anthropic"])

_DEFAULT_TTL_SECONDS = 300.0
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

_TOKEN_COUNT = ft.reply(input_tokens=ft.INTEGER)
_TOOL = ft.record(
    {
        "type": ft.one_of("custom"),
        "name": TOOL_NAME,
        "description": ft.STRING,
        "input_schema": PARAMETERS,
        "input_examples": ft.size_limited(ft.list_of(ft.OBJECT, 0, 256)),
        "strict": ft.BOOLEAN,
        "cache_control": CACHE_CONTROL,
    },
    required=["name", "input_schema"],
)
_CHOICE = ft.record({"type": ft.STRING, "name": TOOL_NAME, "disable_parallel_tool_use": ft.BOOLEAN})
_NAMED_CHOICE = ft.record({"type": ft.STRING, "name": TOOL_NAME}, ["name"])
_TURN_COUNT = ft.converted(ft.record({"value": ft.integer(1)}, ["value"]), lambda it: it["value"])
_KEPT_OBJECTS = {"all": ft.converted(ft.OBJECT, lambda _: None), "thinking_turns": _TURN_COUNT}
# How many turns keep their thinking. None means all.
_KEPT_TURNS = ft.string_or(ft.converted(ft.one_of("all"), lambda _: None), ft.tagged_union(_KEPT_OBJECTS))
_EDIT = ft.record({"type": ft.one_of("clear_thinking_20251015"), "keep": _KEPT_TURNS}, ["type"])
_OUTPUT_CONFIG = ft.record({"format": SCHEMA_FIELD, "effort": ft.STRING, "task_budget": ft.unsupported()})
MESSAGES_BODY = request_body(
    {
        "model": ft.STRING,
        "messages": ft.list_of(message_of(_TOOL), 1, MAX_MESSAGES),
        "system": PLAIN_CONTENT,
        "tools": ft.list_of(_TOOL, 0, MAX_TOOLS),
        "tool_choice": ft.tagged_union({**dict.fromkeys(_TOOL_CHOICES, _CHOICE), "tool": _NAMED_CHOICE}),
        "output_config": _OUTPUT_CONFIG,
        "output_format": SCHEMA_FIELD,
        "stream": ft.BOOLEAN,
        "context_management": ft.record({"edits": ft.list_of(_EDIT, 0, 16)}),
        "thread": ft.record({"type": ft.one_of("create")}),  # nothing is stored, so none can be continued
        "resumption": ft.record({"type": ft.one_of("disabled")}),
        **TEMPLATE_FIELDS,
        **SHARED_OPTION_FIELDS,
    },
    required=["messages"],
)


@router.post("/v1/messages", openapi_extra=operation(schemas.MESSAGE, MESSAGES_BODY, runs_model=True))
@with_body
def create_message(call: HttpCall, body: Any) -> Response:
    """Answers a chat."""
    return generation_response(call, *prepare_message(call, body))


@router.post("/v1/messages/count_tokens", openapi_extra=operation(_TOKEN_COUNT, MESSAGES_BODY))
async def count_tokens(call: Authorized) -> dict[str, int]:
    """Counts the prompt's tokens, even if they exceed the context."""
    return {"input_tokens": await call.count_prompt(read_messages)}


def prepare_message(call: Caller, body: Any) -> PreparedBody:
    fields, requests = read_messages(body, call.tenant)
    return PreparedBody(list(call.prepare(requests)), MessageWriter(call.frontend), fields)


def read_messages(body: Any, tenant: str) -> tuple[dict[str, Any], list[Request]]:
    fields = MESSAGES_BODY.check(body, "")
    messages: list[Message] = []
    if any(part["text"] for part in fields.get("system", [])):
        messages.append({"role": "system", "content": fields["system"], "source": "system"})
    for index, message in enumerate(fields["messages"]):
        messages += ({**each, "source": f"messages[{index}]"} for each in to_chat_messages(message))
    if not messages:
        raise RequestError("messages has no content", "messages")
    choice, last = fields.get("tool_choice", {"type": "auto"}), messages[-1]
    variables = fields.get("chat_template_kwargs", {})
    if read_thinking(fields).enabled is None:  # Anthropic's models do not think unless asked to
        variables = {"enable_thinking": False, **variables}
    translated = {
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
        **fields,
        "messages": messages,
        "tools": [_translate_tool(tool) for tool in _tools(fields)],
        "tool_choice": _TOOL_CHOICES.get(choice["type"], choice),
        "chat_template_kwargs": variables,
    }
    kept_turns = (edit.get("keep", 1) for edit in fields.get("context_management", {}).get("edits", ()))
    conversation = read_conversation(translated, reasoning_turns=min(filter(None, kept_turns), default=None))
    options = {
        "prefix_ttl": _DEFAULT_TTL_SECONDS,
        **fields,
        "response_format": fields.get("output_config", {}).get("format", fields.get("output_format")),
    }
    return fields, [Request(conversation, Options.pick(options, "output_config.format"), tenant, "prompt")]


def _tools(fields: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the tools in `tools`, and those that blocks in the messages define."""
    blocks = (block for message in fields["messages"] for block in message.get("content", ()))
    added = (block["tool"] for block in blocks if "tool" in block)
    return merge_tools(fields.get("tools", []), added, lambda tool: tool["name"])


def _translate_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    function = {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}
    if examples := tool.get("input_examples"):  # templates have no other place for them
        description = f"{tool.get('description', '')}\n\nExample inputs: {dump(examples)}"
        function["description"] = description.lstrip()
    return {**tool, "function": function}
