"""Reads a chat in OpenAI's format into a `Conversation`. The other protocols translate theirs to it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.chat import content
from trunkline.frontend.chat.calls import AS_TEXT, CALL, LEGACY_CALL
from trunkline.frontend.chat.reasoning import THINKING_FIELDS, read_thinking
from trunkline.frontend.chat.tools import MAX_TOOLS, TOOL, TOOL_CHOICE, ToolUse, merge_tools, read_tool_use
from trunkline.frontend.chat.unknown_blocks import AUDIO_NOTE, MEDIA_NOTE
from trunkline.frontend.pins.abridging import PinnedChat
from trunkline.frontend.pins.names import read_pin_name
from trunkline.text.chat import Chat, ChatPosition, Thinking, Tool
from trunkline.text.surrogates import has_surrogates, mend

MAX_MESSAGES = 2**16
BREAKPOINT_TTL_SECONDS = 1800.0
_ROLES = {"developer": "system", "function": "tool"}  # roles that templates know by another name
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_BREAKPOINTS_BY_MODE = {"implicit": 3, "explicit": 4}  # how many of the latest breakpoints count
# Some agents open their system prompt with this line, and change it in every request.
_BILLING_LINE = re.compile(r"\s{0,1024}x-anthropic-billing-header:[^\n]*[\r\n]*", re.IGNORECASE)


class CacheMark(NamedTuple):
    """A request to pin the prompt up to a position, made with one of `MARK_FIELDS`."""

    position: ChatPosition
    ttl: float | None  # None takes the request's `prefix_ttl`


@dataclass(frozen=True)
class Conversation:
    chat: Chat
    marks: Sequence[CacheMark] = ()
    tool_use: ToolUse = field(default_factory=ToolUse)
    separate_reasoning: bool = True
    sources: Mapping[ChatPosition, str] = field(default_factory=dict)  # each one's path in the body
    tool_fields: Mapping[str, Any] = field(default_factory=dict)  # from which `tool_use` is read
    truncation: str | None = None  # None leaves it to the server
    pin: PinnedChat | None = None  # Its messages come before `chat`'s, and have negative numbers.

    def after(self, pin: PinnedChat) -> "Conversation":
        """The request's own tools and template settings replace those of the pin that have the same names."""
        own_tools, chat, pinned = self.tool_fields.get("tools", []), self.chat, pin.abridged
        tools = merge_tools(pin.tools, own_tools, lambda tool: tool["function"]["name"])
        numbers = {tool["function"]["name"]: number for number, tool in enumerate(tools)}

        def moved(position: ChatPosition) -> ChatPosition:
            if not position.is_tool:
                return position
            return position._replace(number=numbers[own_tools[position.number]["function"]["name"]])

        switches = zip(chat.thinking, pinned.thinking, strict=True)
        chat = replace(
            chat,
            tools=_for_template(tools),
            variables={**pinned.variables, **chat.variables},
            thinking=Thinking._make(theirs if ours is None else ours for ours, theirs in switches),
            day=pinned.day,
        )
        tool_use = read_tool_use({**self.tool_fields, "tools": tools})
        return replace(self._renumbered(moved), chat=_mended(chat), tool_use=tool_use, pin=pin)

    def without(self, *runs: range) -> "Conversation":
        """Leaves out the messages with these numbers."""
        kept = [number for number in range(len(self.chat.messages)) if not any(number in run for run in runs)]
        numbers = {old: new for new, old in enumerate(kept)}

        def moved(position: ChatPosition) -> ChatPosition | None:
            if position.is_tool:
                return position
            return position._replace(number=numbers[position.number]) if position.number in numbers else None

        chat = replace(self.chat, messages=[self.chat.messages[number] for number in kept])
        return replace(self._renumbered(moved), chat=chat)

    def _renumbered(self, moved: Callable[[ChatPosition], ChatPosition | None]) -> "Conversation":
        marks = [mark._replace(position=to) for mark in self.marks if (to := moved(mark.position))]
        sources = {to: source for position, source in self.sources.items() if (to := moved(position))}
        return replace(self, marks=marks, sources=sources)


def _merge_side_fields(message: dict[str, Any]) -> dict[str, Any]:
    """Moves the fields that OpenAI and Ollama keep beside "content" and "tool_calls" into those two."""
    for key in ("refusal", "audio", "images"):
        if parts := message.pop(key, None):
            message["content"] = [*message.get("content", []), *parts]
    if call := message.pop("function_call", None):
        message.setdefault("tool_calls", []).append(call)
    return message


_IMAGE = ft.FieldType(lambda _, name: content.omitted_media(MEDIA_NOTE, name, "an image"), ft.TEXT.schema)
_AUDIO = ft.record({"transcript": ft.TEXT})
_MESSAGE_FIELDS = {
    "role": ft.one_of("system", "developer", "user", "assistant", "tool", "function"),
    "content": content.CONTENT,
    "name": AS_TEXT,
    "reasoning_content": ft.TEXT,
    "reasoning": ft.TEXT,
    "tool_calls": ft.list_of(CALL, 0, MAX_TOOLS),
    "function_call": LEGACY_CALL,
    "tool_call_id": AS_TEXT,
    "refusal": ft.converted(ft.TEXT, lambda text: [{"text": text}]),
    "audio": ft.converted(_AUDIO, lambda audio: [{"text": audio.get("transcript") or AUDIO_NOTE}]),
    "images": ft.list_of(_IMAGE, 0, content.MAX_PARTS),
    **content.MARK_FIELDS,
    "tools": ft.unsupported([]),
    **dict.fromkeys(["prefix", "partial"], ft.unsupported(False)),
}
_MESSAGE = ft.converted(ft.record(_MESSAGE_FIELDS, required=["role"]), _merge_side_fields)
TEMPLATE_FIELDS = {
    **THINKING_FIELDS,
    "separate_reasoning": ft.BOOLEAN,
    "parallel_tool_calls": ft.BOOLEAN,
    "cache_control": content.CACHE_CONTROL,
    "chat_template_kwargs": ft.at_most(1024, ft.OBJECT, maxProperties=1024),
    "add_generation_prompt": ft.BOOLEAN,
    "continue_final_message": ft.BOOLEAN,
    "truncation": ft.one_of("auto", "disabled"),
}
CHAT_FIELDS = {
    "messages": ft.list_of(_MESSAGE, 1, MAX_MESSAGES),
    "tools": ft.list_of(TOOL, 0, MAX_TOOLS),
    "tool_choice": TOOL_CHOICE,
    **TEMPLATE_FIELDS,
    **dict.fromkeys(["functions", "documents", "chat_template"], ft.unsupported([])),
}


def read_conversation(checked: Mapping[str, Any], *, reasoning_turns: int | None = None) -> Conversation:
    """Reads fields that `CHAT_FIELDS` has checked. A "source" in a message or tool is its original path.

    Only the last `reasoning_turns` turns that have reasoning keep it. None means all.
    """
    holders: list[tuple[Mapping[str, Any], ChatPosition]] = []  # whatever may have a cache mark
    sources = {}
    tools = checked.get("tools", [])
    for number, tool in enumerate(tools):
        sources[ChatPosition(number, is_tool=True)] = tool.get("source", f"tools[{number}]")
        holders.append((tool, ChatPosition(number, is_tool=True)))
    messages: list[dict[str, Any]] = []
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
            if not content.MARK_FIELDS.keys().isdisjoint(part):
                holders.append((part, ChatPosition(number, offset)))
        holders.append((message, ChatPosition(number)))
        sources[ChatPosition(number)] = source
        messages.append(_read_message(message, parts))
    holders.append((checked, ChatPosition(len(messages) - 1)))
    marks = _read_marks(holders, checked.get("prompt_cache_options", {}))
    if checked.get("reasoning", {}).get("context") == "current_turn":
        questions = [number for number, each in enumerate(messages) if each["role"] == "user"]
        for message in messages[: max(questions, default=0)]:
            message.pop("reasoning_content", None)
    if reasoning_turns is not None:
        _drop_old_reasoning(messages, reasoning_turns)
    chat = Chat(
        messages,
        checked.get("chat_template_kwargs", {}),
        checked.get("add_generation_prompt", True),
        checked.get("continue_final_message", False),
        _for_template(tools),
        read_thinking(checked),
    )
    tool_fields = {name: checked[name] for name in _TOOL_FIELDS if name in checked}
    # `tool_choice` may name one of a pin's tools, so it is checked once the pin has been found.
    tool_use = read_tool_use({"tools": tools} if read_pin_name(checked) else tool_fields)
    separate_reasoning = checked.get("separate_reasoning", True)
    return Conversation(
        _mended(chat), marks, tool_use, separate_reasoning, sources, tool_fields, checked.get("truncation")
    )


def _mended(chat: Chat) -> Chat:
    """Replaces the lone surrogates in tools and variables. Those in messages have been replaced already."""
    if not any(map(has_surrogates, chat.contents.strings)):
        return chat
    return replace(replace(chat, messages=[]).with_strings(mend), messages=chat.messages)


def _for_template(tools: Sequence[Mapping[str, Any]]) -> list[Tool]:
    return [{"type": "function", "function": tool["function"]} for tool in tools]


def _drop_old_reasoning(messages: Sequence[dict[str, Any]], kept_turns: int) -> None:
    """A turn is everything between two user messages."""
    turn_has_thought = False
    for message in reversed(messages):
        if message["role"] == "user":
            kept_turns -= turn_has_thought
            turn_has_thought = False
        elif kept_turns <= 0:
            message.pop("reasoning_content", None)
        elif "reasoning_content" in message:
            turn_has_thought = True


def _read_marks(
    holders: Sequence[tuple[Mapping[str, Any], ChatPosition]], cache_options: Mapping[str, Any]
) -> list[CacheMark]:
    marks = []
    breakpoints_left = _BREAKPOINTS_BY_MODE[cache_options.get("mode", "implicit")]
    for holder, position in reversed(holders):
        if "cache_control" in holder:
            marks.append(CacheMark(position, holder["cache_control"].get("ttl")))
        if "prompt_cache_breakpoint" in holder and breakpoints_left:
            breakpoints_left -= 1
            inherited = cache_options.get("ttl", BREAKPOINT_TTL_SECONDS)
            marks.append(CacheMark(position, holder["prompt_cache_breakpoint"].get("ttl", inherited)))
    return marks[::-1]


def _refuse_new_media(messages: Sequence[Mapping[str, Any]]) -> None:
    """Refuses media in the newest message: ignoring it gives a wrong answer, and the user can retract it."""
    source = messages[-1].get("source")  # one message of the caller's may have become several
    newest = [each for each in messages if each.get("source") == source] if source else messages[-1:]
    for message in newest:
        for part in message.get("content", []) if message["role"] == "user" else ():
            if "omitted" in part:
                name, what = part["omitted"]
                raise RequestError(f"{name} is {what}, but this model reads only text", name)


def _without_billing_line(parts: list[Any]) -> list[Any]:
    first, *rest = parts
    line = _BILLING_LINE.match(first["text"])
    if line is None:
        return parts
    return [{**first, "text": text}, *rest] if (text := first["text"][line.end() :]) else rest


def _read_message(message: Mapping[str, Any], parts: list[Any]) -> dict[str, Any]:
    role = _ROLES.get(message["role"], message["role"])
    read = {"role": role, "content": content.joined(parts)}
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
