"""Finds where each of a chat's messages and tools ends in its rendering.

Templates trim, escape and move what they are given. Rendering the chat again, with a tag at each position of
interest, follows all of that, but doubles the cost of a long chat. Templates mostly rearrange only the first
turn, so only that is tagged, as long as the later messages can be found by searching for their text.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias

from trunkline.text.calls import dump
from trunkline.text.chat import Chat, ChatPosition, Message

_SECRET = secrets.token_hex(6)  # so that no client's text can be mistaken for a tag
_TAG = re.compile(rf"@{_SECRET}(\d+)@")
_TAIL_CHARS = 32  # enough of a piece of text to find it again
_MARKUP_CHARS = 1024  # more than templates put between two messages

# In the text's order, each end before its closing markup.
_Located: TypeAlias = list[tuple[ChatPosition, int]]


def common_characters(first: str, second: str) -> int:
    """Returns the length of the common prefix, using comparisons that run at memory speed."""
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])


@dataclass(frozen=True)
class MessageBoundaries:
    text: str
    inner: Sequence[ChatPosition]  # extra positions inside messages
    render: Callable[[Chat], str]
    closings: Mapping[str, str]  # the markup that ends each role

    def find(self, chat: Chat) -> dict[ChatPosition, int]:
        """Maps each position that the template shows to its offset in the text, in the text's order."""
        found = self._find_quickly(chat) or self._find_by_tags(chat)[0]
        ends: dict[ChatPosition, int] = {}
        for (position, end), (_, limit) in pairwise([*found, (ChatPosition(0), len(self.text))]):
            if position.offset is None and not position.is_tool:
                end = self._after_closing(chat.messages[position.number], end, limit)
            ends.setdefault(position, end)
        return ends

    def _offsets_in(self, number: int) -> list[int]:
        return sorted({at.offset for at in self.inner if at.number == number and at.offset is not None})

    def _after_closing(self, message: Message, start: int, limit: int) -> int:
        # Some templates close no turn, and some close a turn with calls differently.
        for closing in (self.closings[message["role"]], self.closings["calls"] * ("tool_calls" in message)):
            if closing and (found := self.text.find(closing, start, limit)) >= 0:
                return found + len(closing)
        return start

    def _find_quickly(self, chat: Chat) -> _Located | None:
        roles = [message["role"] for message in chat.messages]
        if "user" not in roles[:-1]:
            return None
        opening = roles.index("user") + 1
        first_turn = replace(
            chat, messages=chat.messages[:opening], add_generation_prompt=True, continue_final_message=False
        )
        found, expected = self._find_by_tags(first_turn)
        if not found or not _same_words(expected, self.text[: found[-1][1]]):
            return None
        cursor = found[-1][1]
        for number in range(opening, len(roles)):
            earlier = chat.messages[number - 1]
            # A call's arguments come after its name. A message that was merged with the next has no closing.
            closing_chars = len(self.closings[earlier["role"]]) + 2
            reach = _max_rendered_length(earlier) if "tool_calls" in earlier else closing_chars
            cursor = self._after_closing(earlier, cursor, cursor + reach)
            positions = self._search(number, chat.messages[number], cursor)
            if positions is None:
                return None
            found += positions
            cursor = found[-1][1]
        return found

    def _search(self, number: int, message: Message, cursor: int) -> _Located | None:
        content, limit = message["content"], cursor + _max_rendered_length(message)
        found = []
        for offset in self._offsets_in(number):
            if (start := self.text.find(content.strip(), cursor, limit)) < 0:
                return None
            shown_chars = common_characters(content[:offset].lstrip(), self.text[start:limit])
            found.append((ChatPosition(number, offset), start + shown_chars))
        text = message["tool_calls"][-1].name if "tool_calls" in message else content
        # The template may show it unchanged, without its reasoning, or as a JSON string.
        for change in (str, lambda text: text.rpartition("</think>")[2], lambda text: dump(text)[1:-1]):
            shown = change(text).strip()
            if (start := self.text.find(shown, cursor, limit)) >= 0:
                return [*found, (ChatPosition(number), max([start + len(shown), *(end for _, end in found)]))]
        return None

    def _find_by_tags(self, chat: Chat) -> tuple[_Located, str]:
        """Also returns the tagged rendering up to its last tag, with the tags removed."""
        positions: list[ChatPosition] = []

        def tag(position: ChatPosition) -> str:
            positions.append(position)
            return f"@{_SECRET}{len(positions) - 1}@"

        messages = [self._tag_message(number, message, tag) for number, message in enumerate(chat.messages)]
        tools = [
            {**tool, "function": _tag_last_text(tool["function"], tag(ChatPosition(number, is_tool=True)))}
            for number, tool in enumerate(chat.tools)
        ]
        pieces = _TAG.split(self.render(replace(chat, messages=messages, tools=tools)))
        found, cursor = [], 0
        for piece, number in zip(pieces[:-1:2], pieces[1::2], strict=True):
            cursor = self._skip_piece(piece, cursor)
            found.append((positions[int(number)], cursor))
        return found, "".join(pieces[:-1:2])

    def _tag_message(self, number: int, message: Message, tag: Callable[[ChatPosition], str]) -> Message:
        content = message["content"]
        for offset in reversed(self._offsets_in(number)):
            content = content[:offset] + tag(ChatPosition(number, offset)) + content[offset:]
        if "tool_calls" not in message:
            return {**message, "content": content + tag(ChatPosition(number))}
        *calls, last = message["tool_calls"]
        calls.append(last._replace(name=last.name + tag(ChatPosition(number))))
        return {**message, "content": content, "tool_calls": calls}

    def _skip_piece(self, piece: str, start: int) -> int:
        """Returns where `piece` ends. It may not match exactly: a tag can change a template's trimming."""
        if self.text.startswith(piece, start):
            return start + len(piece)
        common = common_characters(piece, self.text[start : start + len(piece)])
        if piece[common:].strip():
            tail = piece.rstrip()[-_TAIL_CHARS:]
            if (found := self.text.rfind(tail, start, start + len(piece) + _TAIL_CHARS)) >= 0:
                return found + len(tail)
        return start + common


def _same_words(first: str, second: str) -> bool:
    start = max(common_characters(first, second) - 1, 0)  # splitting a long text would hold up other threads
    return first[start:].split() == second[start:].split()


def _max_rendered_length(message: Message) -> int:
    """A generous estimate of a message's rendered length, escapes included."""
    calls = sum(len(call.arguments) + _MARKUP_CHARS for call in message.get("tool_calls", ()))
    return 2 * (len(message["content"]) + len(message.get("reasoning_content", "")) + calls) + _MARKUP_CHARS


def _tag_last_text(value: Any, tag: str) -> Any:
    """Appends `tag` to the last string or key in `value`. Returns None if it does not end in one."""
    if isinstance(value, str):
        return value + tag
    if isinstance(value, list) and value and (last := _tag_last_text(value[-1], tag)):
        return [*value[:-1], last]
    if isinstance(value, Mapping) and value:
        *items, (key, item) = value.items()
        last = _tag_last_text(item, tag)
        return dict([*items, (key, last) if last else (f"{key}{tag}", item)])
    return None
