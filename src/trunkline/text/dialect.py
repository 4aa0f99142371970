"""What a template can express, learned by trying it, and how to put the rest in words that it takes.

Nothing is moved: what a template has no place for becomes text where it stands.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.calls import FORMATS, HERMES, LFM, Call, dump, read_arguments
from trunkline.text.chat import Chat, Message, Tool

_TOOLS_GUIDE = """You can call these tools:
{tools}

To call one, write the following, and its result will come back in <tool_response> tags. \
Otherwise answer in plain text.
{example}"""
_EXAMPLE = HERMES.write([Call("", "the tool's name", '{"a parameter": "its value"}')])
# Templates write arguments with `tojson`. They get a stand-in, which the client's own text then replaces.
_STAND_IN = secrets.token_hex(8)
_WRITTEN_STAND_IN = re.compile(rf'\{{\s*"{_STAND_IN}":\s*(\d+)\s*\}}')

_SYSTEM, _USER, _ANSWER, _REMINDER, _LATER = (
    {"role": role, "content": f"probe-{number}"}
    for number, role in enumerate(["system", "user", "assistant", "system", "user"])
)
_FUNCTION = {"name": "probe", "arguments": {"key": "value"}}
_CALLING = {**_ANSWER, "tool_calls": [{"id": "123456789", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "probe-result", "tool_call_id": "123456789"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "probe-tool", "parameters": _PARAMETERS},
}


class Dialect:
    def __init__(self, render: Callable[[Chat], str]) -> None:
        """`render` gives a chat to the template as it is."""
        self._render = render
        self._takes_system = "probe-0" in self._try([_SYSTEM, _USER])
        self._takes_repeats = bool(self._try([_USER, _LATER]))
        self._takes_later_system = bool(
            re.search("probe-2.*probe-3.*probe-4", self._try([_USER, _ANSWER, _REMINDER, _LATER]), re.DOTALL)
        )
        self._takes_user_after_result = bool(self._try([_USER, _CALLING, _RESULT, _LATER], [_TOOL]))
        text = "".join(self._try([_USER, _CALLING, _RESULT], [_TOOL]).split())
        written = next((calls for calls in FORMATS if calls.sign in text), None)
        # LFM2's first templates list tools, and leave it to the caller to write earlier calls.
        known = written or (LFM if "Listoftools:" in text else None)
        self._knows_tools = known is not None and "probe-tool" in text and "probe-result" in text
        self._writes_calls = self._knows_tools and written is not None
        # Mistral's older templates show the system prompt only while the last message is the user's.
        looping = self._try([_SYSTEM, _USER, _CALLING, _RESULT], [_TOOL])
        self._loses_system_in_loops = self._knows_tools and "probe-0" not in looping
        self.calls = known if known and self._knows_tools else HERMES
        asked, answered = (self._try([_SYSTEM, _USER, *rest]) for rest in ([], [_ANSWER, _LATER]))
        self.rewrites_turns = not answered.startswith(asked)

    def render(self, chat: Chat) -> str:
        arguments: list[str] = []
        messages = self._join(self._translate(chat, arguments))
        text = self._render(replace(chat, messages=messages, tools=chat.tools if self._knows_tools else ()))
        return _WRITTEN_STAND_IN.sub(lambda found: arguments[int(found[1])], text) if arguments else text

    def _try(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._render(Chat(messages, tools=tools))
        except RequestError:
            return ""

    def _with_guide(self, chat: Chat) -> Sequence[Message]:
        """Tools go before the system prompt, which changes more often."""
        if self._knows_tools or not chat.tools:
            return chat.messages
        listed = "\n".join(dump(tool["function"]) for tool in chat.tools)
        guide = _TOOLS_GUIDE.format(tools=listed, example=_EXAMPLE)
        first, *rest = chat.messages
        if first["role"] == "system":
            return [{**first, "content": f"{guide}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": guide}, *chat.messages]

    def _translate(self, chat: Chat, arguments: list[str]) -> Iterator[tuple[Message, bool]]:
        """Each message for the template, and whether it should join a neighbour of the same role."""
        leading = self._takes_system and not (chat.tools and self._loses_system_in_loops)
        for index, message in enumerate(self._with_guide(chat)):
            role, content = message["role"], message["content"]
            leading = leading and role == "system"
            if role == "system" and not (self._takes_later_system if index else leading):
                yield {"role": "system" if leading else "user", "content": content}, True
            elif role == "tool" and not self._knows_tools:
                yield {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}, True
            elif role == "tool":
                yield {**message, "tool_call_id": self._id(message["tool_call_id"])}, False
            elif "tool_calls" in message:
                yield from ((each, False) for each in self._translate_calls(message, arguments))
            else:
                yield message, False

    def _translate_calls(self, message: Message, arguments: list[str]) -> list[Message]:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if not self._writes_calls:
            gap = "\n" if message["content"] and self.calls is HERMES else ""
            return [{**rest, "content": message["content"] + gap + self.calls.write(message["tool_calls"])}]
        calls = []
        for call in message["tool_calls"]:
            given: Any = {_STAND_IN: len(arguments)} if self.calls.head else read_arguments(call.arguments)
            arguments.append(call.arguments)
            function = {"name": call.name, "arguments": given}
            calls.append({"id": self._id(call.id), "type": "function", "function": function})
        groups = [[call] for call in calls] if self.calls.separator is None else [calls]
        return [{**rest, "tool_calls": group} for group in groups]

    def _join(self, messages: Iterator[tuple[Message, bool]]) -> list[Message]:
        """Many templates insist that roles alternate."""
        groups: list[list[Message]] = []
        role, is_open = None, False  # whether the last group takes another message of its role
        for message, joins in messages:
            # As a user's turn, a system message would have some templates drop the loop's reasoning.
            stays = (
                role == "tool" and message["role"] == "user" and (joins or not self._takes_user_after_result)
            )
            if stays or (message["role"] == role and (joins or is_open)):
                groups[-1].append(message)
            else:
                groups.append([message])
                role = message["role"]
            is_open = (joins or not self._takes_repeats) and role != "tool" and "tool_calls" not in message
        return [
            {**group[-1], **group[0], "content": "\n\n".join(each["content"] for each in group)}
            for group in groups
        ]

    def _id(self, given: str) -> str:
        if self.calls.short_ids and not re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given
