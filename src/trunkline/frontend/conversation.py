"""The fields of a chat in OpenAI's words, into which the other protocols translate theirs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trunkline.errors import RequestError
from trunkline.frontend.fields import (
    BOOLEAN,
    DURATION,
    STRING,
    Kind,
    converted,
    list_of,
    object_of,
    one_of,
    record,
    string_or,
    unsupported,
)
from trunkline.frontend.thinking import THINKING_FIELDS, read_thinking
from trunkline.frontend.tools import CALL, FUNCTION_FIELDS, MAX_TOOLS, TOOL_CHOICE, ToolUse, read_tool_use
from trunkline.text.chat import Chat, Message, Place

MAX_MESSAGES = 2**16
BREAKPOINT_TTL_SECONDS = 1800.0
_BREAKPOINTS_BY_MODE = {"implicit": 3, "explicit": 4}  # the latest so many count
# Some agents open their system prompt with this line, and change it in every request.
_BILLING_LINE = re.compile(r"\s{0,1024}x-anthropic-billing-header:[^\n]*[\r\n]*", re.IGNORECASE)


class CacheMark(NamedTuple):
    """One of `MARK_FIELDS`: pin the prompt up to this place."""

    place: Place
    ttl: float | None  # None takes the request's `prefix_ttl`


@dataclass(frozen=True)
class Conversation:
    chat: Chat
    marks: Sequence[CacheMark] = ()
    tool_use: ToolUse = field(default_factory=ToolUse)
    separate_reasoning: bool = True
    sources: Mapping[Place, str] = field(default_factory=dict)  # what the caller calls each message and tool


def content_of(part: Kind) -> Kind:
    """A string or a list of parts, checked into a list."""
    return string_or(
        converted(STRING, lambda text: [{"type": "text", "text": text}]), list_of(part, 0, MAX_MESSAGES)
    )


CACHE_CONTROL = record({"type": one_of("ephemeral"), "ttl": DURATION})
# Anthropic's and OpenAI's ways to mark the end of a prefix that is to be kept.
MARK_FIELDS = {
    "cache_control": CACHE_CONTROL,
    "prompt_cache_breakpoint": record({"mode": one_of("explicit"), "ttl": DURATION}),
}
TEXT_PART = record({"type": one_of("text"), "text": STRING, **MARK_FIELDS}, ["type", "text"])
# In a tool's result. An agent cannot take one back, so a refusal would fail each of its later requests too.
MEDIA_PART = converted(
    record({"type": STRING, **MARK_FIELDS}),
    lambda part: {**part, "text": "[An image or a file is left out here: this model reads only text.]"},
)
_MESSAGE = record(
    {
        "role": one_of("system", "developer", "user", "assistant", "tool"),
        "content": content_of(TEXT_PART),
        "name": STRING,
        "reasoning_content": STRING,
        "reasoning": STRING,
        "tool_calls": list_of(CALL, 0, MAX_TOOLS),
        "tool_call_id": STRING,
        **MARK_FIELDS,
        **dict.fromkeys(["function_call", "audio", "images", "tools"], unsupported([])),
        **dict.fromkeys(["prefix", "partial"], unsupported(False)),
    },
    required=["role"],
)
_TOOL = record(
    {
        "type": one_of("function"),
        "function": record(FUNCTION_FIELDS, ["name"]),
        **MARK_FIELDS,
    },
    required=["function"],
)


def _check_tool(value: Any, name: str) -> dict[str, Any]:
    return {**_TOOL.check(value, name), "function": value["function"]}  # with its keys in the client's order


TEMPLATE_FIELDS = {
    **THINKING_FIELDS,
    "separate_reasoning": BOOLEAN,
    "parallel_tool_calls": BOOLEAN,
    "cache_control": CACHE_CONTROL,
    "chat_template_kwargs": object_of(1024),
    "add_generation_prompt": BOOLEAN,
    "continue_final_message": BOOLEAN,
}
CHAT_FIELDS = {
    "messages": list_of(_MESSAGE, 1, MAX_MESSAGES),
    "tools": list_of(Kind(_check_tool, _TOOL.schema), 0, MAX_TOOLS),
    "tool_choice": TOOL_CHOICE,
    **TEMPLATE_FIELDS,
    **dict.fromkeys(["functions", "documents", "chat_template"], unsupported([])),
}


def read_conversation(checked: Mapping[str, Any]) -> Conversation:
    """From fields that `CHAT_FIELDS` has checked. A message or a tool may name its "source"."""
    holders: list[tuple[Mapping[str, Any], Place]] = []  # whatever may carry a mark
    sources = {}
    tools = checked.get("tools", [])
    for number, tool in enumerate(tools):
        sources[Place(number, is_tool=True)] = tool.get("source", f"tools[{number}]")
        holders.append((tool, Place(number, is_tool=True)))
    messages: list[Message] = []
    call_ids: set[str] = set()
    for index, message in enumerate(checked["messages"]):
        source = message.get("source", f"messages[{index}]")
        _check_message(message, source, call_ids)
        parts = message.get("content", [])
        if not messages and message["role"] in ("system", "developer") and parts:
            parts = _without_billing_line(parts)
            if not parts and index + 1 < len(checked["messages"]):
                continue
        number, offset = len(messages), 0
        for part in parts:
            offset += len(part["text"])
            if not MARK_FIELDS.keys().isdisjoint(part):
                holders.append((part, Place(number, offset)))
        holders.append((message, Place(number)))
        sources[Place(number)] = source
        messages.append(_read_message(message, parts))
    holders.append((checked, Place(len(messages) - 1)))
    marks = _read_marks(holders, checked.get("prompt_cache_options", {}))
    if checked.get("reasoning", {}).get("context") == "current_turn":
        asked = max((number for number, each in enumerate(messages) if each["role"] == "user"), default=0)
        messages[:asked] = map(without_reasoning, messages[:asked])
    chat = Chat(
        messages,
        checked.get("chat_template_kwargs", {}),
        checked.get("add_generation_prompt", True),
        checked.get("continue_final_message", False),
        [{"type": "function", "function": tool["function"]} for tool in tools],
        read_thinking(checked),
    )
    return Conversation(chat, marks, read_tool_use(checked), checked.get("separate_reasoning", True), sources)


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def _read_marks(
    holders: Sequence[tuple[Mapping[str, Any], Place]], cache_options: Mapping[str, Any]
) -> list[CacheMark]:
    marks = []
    breakpoints_left = _BREAKPOINTS_BY_MODE[cache_options.get("mode", "implicit")]
    for holder, place in reversed(holders):
        if "cache_control" in holder:
            marks.append(CacheMark(place, holder["cache_control"].get("ttl")))
        if "prompt_cache_breakpoint" in holder and breakpoints_left:
            breakpoints_left -= 1
            inherited = cache_options.get("ttl", BREAKPOINT_TTL_SECONDS)
            marks.append(CacheMark(place, holder["prompt_cache_breakpoint"].get("ttl", inherited)))
    return marks[::-1]


def _check_message(message: Mapping[str, Any], source: str, call_ids: set[str]) -> None:
    if message["role"] == "assistant":
        call_ids.update(call.id for call in message.get("tool_calls", ()))
    elif "content" not in message:
        raise RequestError(f"{source}.content is required", f"{source}.content")
    elif message.get("tool_calls"):
        raise RequestError(f"{source} has tool calls, which only the assistant makes", source)
    elif message["role"] == "tool" and (given := message.get("tool_call_id")) not in call_ids:
        problem = "it names no call" if given is None else f"no earlier call has the id {given[:100]!r}"
        raise RequestError(f"{source} has a tool result, but {problem}", source)


def _without_billing_line(parts: list[Any]) -> list[Any]:
    first, *rest = parts
    line = _BILLING_LINE.match(first["text"])
    if line is None:
        return parts
    return [{**first, "text": text}, *rest] if (text := first["text"][line.end() :]) else rest


def _read_message(message: Mapping[str, Any], parts: list[Any]) -> Message:
    return {
        "role": "system" if message["role"] == "developer" else message["role"],
        "content": "".join(part["text"] for part in parts),
        **({"reasoning_content": message["reasoning"]} if "reasoning" in message else {}),
        **{key: message[key] for key in ("name", "reasoning_content", "tool_call_id") if key in message},
        **({"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}),
    }
