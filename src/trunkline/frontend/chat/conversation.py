"""The fields of a chat in OpenAI's words, into which the other protocols translate theirs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trunkline.errors import RequestError
from trunkline.frontend.chat.calls import AS_TEXT, CALL, LEGACY_CALL
from trunkline.frontend.chat.content import CACHE_CONTROL, CONTENT, MARK_FIELDS, MAX_PARTS, joined, unread
from trunkline.frontend.chat.reasoning import THINKING_FIELDS, read_thinking
from trunkline.frontend.chat.tools import MAX_TOOLS, TOOL, TOOL_CHOICE, ToolUse, read_tool_use
from trunkline.frontend.chat.unknown_blocks import AUDIO_NOTE, MEDIA_NOTE
from trunkline.frontend.fields import (
    BOOLEAN,
    TEXT,
    FieldType,
    converted,
    list_of,
    object_of,
    one_of,
    record,
    unsupported,
)
from trunkline.text.chat import Chat, ChatPosition, Message
from trunkline.text.surrogates import has_surrogates, mend

MAX_MESSAGES = 2**16
BREAKPOINT_TTL_SECONDS = 1800.0
_ROLES = {"developer": "system", "function": "tool"}  # those that templates know by another name
_BREAKPOINTS_BY_MODE = {"implicit": 3, "explicit": 4}  # the latest so many count
# Some agents open their system prompt with this line, and change it in every request.
_BILLING_LINE = re.compile(r"\s{0,1024}x-anthropic-billing-header:[^\n]*[\r\n]*", re.IGNORECASE)


class CacheMark(NamedTuple):
    """One of `MARK_FIELDS`: pin the prompt up to this place."""

    place: ChatPosition
    ttl: float | None  # None takes the request's `prefix_ttl`


@dataclass(frozen=True)
class Conversation:
    chat: Chat
    marks: Sequence[CacheMark] = ()
    tool_use: ToolUse = field(default_factory=ToolUse)
    separate_reasoning: bool = True
    sources: Mapping[ChatPosition, str] = field(
        default_factory=dict
    )  # what the caller calls each message and tool


def _with_all_content(message: dict[str, Any]) -> dict[str, Any]:
    """Moves what OpenAI and Ollama keep beside a message's content and calls into them."""
    for key in ("refusal", "audio", "images"):
        if parts := message.pop(key, None):
            message["content"] = [*message.get("content", []), *parts]
    if call := message.pop("function_call", None):
        message.setdefault("tool_calls", []).append(call)
    return message


_IMAGE = FieldType(lambda _, name: unread(MEDIA_NOTE, name, "an image"), TEXT.schema)
_MESSAGE_FIELDS = {
    "role": one_of("system", "developer", "user", "assistant", "tool", "function"),
    "content": CONTENT,
    "name": AS_TEXT,
    "reasoning_content": TEXT,
    "reasoning": TEXT,
    "tool_calls": list_of(CALL, 0, MAX_TOOLS),
    "function_call": LEGACY_CALL,
    "tool_call_id": AS_TEXT,
    "refusal": converted(TEXT, lambda text: [{"text": text}]),
    "audio": converted(
        record({"transcript": TEXT}), lambda it: [{"text": it.get("transcript") or AUDIO_NOTE}]
    ),
    "images": list_of(_IMAGE, 0, MAX_PARTS),
    **MARK_FIELDS,
    "tools": unsupported([]),
    **dict.fromkeys(["prefix", "partial"], unsupported(False)),
}
_MESSAGE = converted(record(_MESSAGE_FIELDS, required=["role"]), _with_all_content)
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
    "tools": list_of(TOOL, 0, MAX_TOOLS),
    "tool_choice": TOOL_CHOICE,
    **TEMPLATE_FIELDS,
    **dict.fromkeys(["functions", "documents", "chat_template"], unsupported([])),
}


def read_conversation(checked: Mapping[str, Any]) -> Conversation:
    """From fields that `CHAT_FIELDS` has checked. A message or a tool may name its "source"."""
    holders: list[tuple[Mapping[str, Any], ChatPosition]] = []  # whatever may carry a mark
    sources = {}
    tools = checked.get("tools", [])
    for number, tool in enumerate(tools):
        sources[ChatPosition(number, is_tool=True)] = tool.get("source", f"tools[{number}]")
        holders.append((tool, ChatPosition(number, is_tool=True)))
    messages: list[Message] = []
    _refuse_new_media(checked["messages"])
    for index, message in enumerate(checked["messages"]):
        source = message.get("source", f"messages[{index}]")
        parts = message.get("content", [])
        if message["role"] != "assistant":
            if message.get("tool_calls"):
                raise RequestError(f"{source} has tool calls, which only the assistant makes", source)
            parts = [{**part, "text": part["thinking"]} if "thinking" in part else part for part in parts]
        if not messages and message["role"] in ("system", "developer") and parts:
            parts = _without_billing_line(parts)
            if not parts and index + 1 < len(checked["messages"]):
                continue
        number, offset = len(messages), 0
        for part in parts:
            offset += len(part["text"])
            if not MARK_FIELDS.keys().isdisjoint(part):
                holders.append((part, ChatPosition(number, offset)))
        holders.append((message, ChatPosition(number)))
        sources[ChatPosition(number)] = source
        messages.append(_read_message(message, parts))
    holders.append((checked, ChatPosition(len(messages) - 1)))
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
    if any(map(has_surrogates, chat.contents.strings)):  # in tools or variables, which are taken as they are
        chat = replace(replace(chat, messages=[]).with_strings(mend), messages=messages)
    return Conversation(chat, marks, read_tool_use(checked), checked.get("separate_reasoning", True), sources)


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def _read_marks(
    holders: Sequence[tuple[Mapping[str, Any], ChatPosition]], cache_options: Mapping[str, Any]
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


def _refuse_new_media(messages: Sequence[Mapping[str, Any]]) -> None:
    """An answer that passed over it would be wrong, and it is in no history yet, so it can be taken back."""
    source = messages[-1].get("source")  # one message of the caller's may have become several
    newest = [each for each in messages if each.get("source") == source] if source else messages[-1:]
    for message in newest:
        for part in message.get("content", []) if message["role"] == "user" else ():
            if "unread" in part:
                name, what = part["unread"]
                raise RequestError(f"{name} is {what}, but this model reads only text", name)


def _without_billing_line(parts: list[Any]) -> list[Any]:
    first, *rest = parts
    line = _BILLING_LINE.match(first["text"])
    if line is None:
        return parts
    return [{**first, "text": text}, *rest] if (text := first["text"][line.end() :]) else rest


def _read_message(message: Mapping[str, Any], parts: list[Any]) -> Message:
    role = _ROLES.get(message["role"], message["role"])
    read = {"role": role, "content": joined(parts)}
    if role == "tool":
        read["tool_call_id"] = ""
    if "reasoning" in message:
        read["reasoning_content"] = message["reasoning"]
    read |= {key: message[key] for key in ("name", "reasoning_content", "tool_call_id") if key in message}
    if role == "assistant" and (thought := "".join(part.get("thinking", "") for part in parts)):
        read["reasoning_content"] = read.get("reasoning_content") or thought  # some clients send both
    if message.get("tool_calls"):
        read["tool_calls"] = message["tool_calls"]
    return read
