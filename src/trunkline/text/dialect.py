"""What a template can express, learned by trying it, and how to put the rest in words that it takes.

Nothing is moved: what a template has no place for becomes text where it stands.
"""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.calls import CALL_MARKERS, FORMATS, HERMES, LFM, Call, dump, read_arguments
from trunkline.text.chat import Chat, Message, Tool
from trunkline.text.layout import common_characters
from trunkline.text.markup import Markup

RESULT_MARKERS = ("<tool_response>", "</tool_response>")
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
    def __init__(self, render: Callable[[Chat], str], markup: Markup, *, is_for_tools: bool = False) -> None:
        """`render` gives a chat to the template as it is. One that `is_for_tools` always gets some."""
        self._render = render
        self._markup = markup
        self._usual_tools = [_TOOL] if is_for_tools else []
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
        self._lists_tools = self._knows_tools or is_for_tools
        self._writes_calls = self._knows_tools and written is not None
        # Mistral's older templates show the system prompt only while the last message is the user's.
        looping = self._try([_SYSTEM, _USER, _CALLING, _RESULT], [_TOOL])
        self._loses_system_in_loops = self._knows_tools and "probe-0" not in looping
        self.calls = known if known and self._knows_tools else HERMES
        before, between, after, opening, ending = map(markup.mark, (*self.calls.call, *self.calls.around))
        self._marked_calls = replace(self.calls, call=(before, between, after), around=(opening, ending))
        self._result_markers = [markup.mark(marker) for marker in RESULT_MARKERS]
        asked, answered = (self._try([_SYSTEM, _USER, *rest]) for rest in ([], [_ANSWER, _LATER]))
        self.rewrites_turns = not answered.startswith(asked)

    def render(self, chat: Chat) -> str:
        """With its control tokens marked."""
        arguments: list[str] = []
        messages = self._join(self._translate(chat, arguments))
        text = self._render(replace(chat, messages=messages, tools=chat.tools if self._lists_tools else ()))
        return _WRITTEN_STAND_IN.sub(lambda found: arguments[int(found[1])], text) if arguments else text

    @cached_property
    def closings(self) -> dict[str, str]:
        """The markup that follows a message of each role."""
        asking: Message = {"role": "user", "content": "?"}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [Call("1", "f", "{}")]}
        leads = {"system": [], "user": [], "assistant": [asking], "tool": [asking, calling]}
        closings = dict.fromkeys(leads, "")
        for role, lead in leads.items():
            messages = [*lead, {"role": role, "content": "probe-end", "tool_call_id": "1"}]
            chats = (Chat(messages, {}, more, tools=self._usual_tools) for more in (False, True))
            with contextlib.suppress(RequestError):  # some refuse a lone system message
                ended, going_on = (self.render(chat).partition("probe-end")[2] for chat in chats)
                closings[role] = self._markup.unmark(ended[: common_characters(ended, going_on)])
        return closings

    @cached_property
    def _own_markers(self) -> frozenset[str]:
        """The control tokens that the model writes within its turn. None of them opens or ends a turn."""
        thinking = {**_CALLING, "reasoning_content": "probe-reasoning"}
        ended = partial(self._try, add_generation_prompt=False)
        loop: list[Message] = [_USER, thinking, _RESULT]
        asked, called, answered = (ended(loop[:length], [_TOOL]) for length in (1, 2, 3))
        inside = self._markers_in(called.partition(_USER["content"])[2])[:-1]  # the last may end the turn
        frames = [
            ended([_SYSTEM, _USER, _ANSWER, _LATER]) or ended([_USER, _ANSWER, _LATER]),
            asked.partition(_USER["content"])[2],
            answered[common_characters(called, answered) :],
        ]
        own = set(inside).difference(*map(self._markers_in, frames), RESULT_MARKERS)
        return self._markup.writable & (own | CALL_MARKERS | self._markup.reasoning | self._markup.idle)

    def _markers_in(self, text: str) -> list[str]:
        return [found[0] for found in self._markup.find_unmarked(text)]

    def _try(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, add_generation_prompt: bool = True
    ) -> str:
        chat = Chat(messages, {}, add_generation_prompt, tools=tools or self._usual_tools)
        try:
            return self._markup.unmark(self._render(chat))
        except RequestError:
            return ""

    def _with_own_markers(self, message: Message) -> Message:
        """A reply that comes back must get the tokens that the model wrote, or it would miss the cache."""
        marked = dict(message)
        for key in message.keys() & {"content", "reasoning_content"}:
            spelled = self._markup.find_unmarked(message[key])
            own = (found for found in spelled if found[0] in self._own_markers)
            marked[key] = self._markup.mark_at(message[key], own)
        return marked

    def _with_guide(self, chat: Chat) -> Sequence[Message]:
        """Tools go before the system prompt, which changes more often."""
        if self._lists_tools or not chat.tools:
            return chat.messages
        listed = "\n".join(dump(tool["function"]) for tool in chat.tools)
        guide = self._markup.mark(_TOOLS_GUIDE).format(tools=listed, example=self._markup.mark(_EXAMPLE))
        first, *rest = chat.messages
        if first["role"] == "system":
            return [{**first, "content": f"{guide}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": guide}, *chat.messages]

    def _translate(self, chat: Chat, arguments: list[str]) -> Iterator[tuple[Message, bool]]:
        """Each message for the template, and whether it should join a neighbour of the same role."""
        leading = self._takes_system and not (chat.tools and self._loses_system_in_loops)
        for index, given in enumerate(self._with_guide(chat)):
            message = self._with_own_markers(given) if given["role"] == "assistant" else given
            role, content = message["role"], message["content"]
            leading = leading and role == "system"
            if role == "system" and not (self._takes_later_system if index else leading):
                yield {"role": "system" if leading else "user", "content": content}, True
            elif role == "tool" and not self._knows_tools:
                yield {"role": "user", "content": f"\n{content}\n".join(self._result_markers)}, True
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
            written = self._marked_calls.write(message["tool_calls"])
            return [{**rest, "content": message["content"] + gap + written}]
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
