"""Finds where each of a chat's messages and tools ends in its rendering.

Templates trim, escape and move what they are given. So the chat is rendered once more, with a tag at every
place of interest, and that text is lined up with the real one.
"""

import re
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from trunkline.text.chat import Chat, Message, Place

_SECRET = secrets.token_hex(6)  # no client's text can pass for a tag
_TAG = re.compile(rf"@{_SECRET}(\d+)@")
_TAIL_CHARS = 32  # enough of a stretch to find it again


def common_characters(first: str, second: str) -> int:
    """The length of the common prefix, by comparisons that run at memory speed."""
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])


def tag_chat(chat: Chat, inner: Sequence[Place]) -> tuple[Chat, list[Place]]:
    """Tags the `inner` places and every end. A tag holds its place's number in the list."""
    places: list[Place] = []

    def tag(place: Place) -> str:
        places.append(place)
        return f"@{_SECRET}{len(places) - 1}@"

    offsets = defaultdict(set)
    for place in inner:
        if place.offset is not None:
            offsets[place.number].add(place.offset)
    messages: list[Message] = []
    for number, message in enumerate(chat.messages):
        content = message["content"]
        for offset in sorted(offsets.get(number, ()), reverse=True):
            content = content[:offset] + tag(Place(number, offset)) + content[offset:]
        if "tool_calls" in message:
            *calls, last = message["tool_calls"]
            calls.append(last._replace(name=last.name + tag(Place(number))))
            messages.append({**message, "content": content, "tool_calls": calls})
        else:
            messages.append({**message, "content": content + tag(Place(number))})
    tools = [
        {**tool, "function": _tag_last_text(tool["function"], tag(Place(number, is_tool=True)))}
        for number, tool in enumerate(chat.tools)
    ]
    return replace(chat, messages=messages, tools=tools), places


def _tag_last_text(value: Any, tag: str) -> Any:
    """None if `value` does not end in a string or a key."""
    if isinstance(value, str):
        return value + tag
    if isinstance(value, list) and value and (last := _tag_last_text(value[-1], tag)):
        return [*value[:-1], last]
    if isinstance(value, Mapping) and value:
        *items, (key, item) = value.items()
        last = _tag_last_text(item, tag)
        return dict([*items, (key, last) if last else (f"{key}{tag}", item)])
    return None


def find_places(
    chat: Chat, text: str, tagged: str, places: Sequence[Place], closings: Mapping[str, str]
) -> dict[Place, int]:
    """The character of `text` at each place that the template shows, in the text's order."""
    pieces = _TAG.split(tagged)
    found: list[tuple[Place, int]] = []
    cursor = 0
    for piece, number in zip(pieces[:-1:2], pieces[1::2], strict=True):
        cursor = _pass(piece, text, cursor)
        found.append((places[int(number)], cursor))
    ends = {}
    for (place, end), (_, limit) in pairwise([*found, (Place(0), len(text))]):
        if place.offset is None and not place.is_tool:
            closing = closings[chat.messages[place.number]["role"]]
            if (start := text.find(closing, end, limit)) >= 0:
                end = start + len(closing)
        ends.setdefault(place, end)
    return ends


def _pass(piece: str, text: str, start: int) -> int:
    """Where `piece` ends in `text`. A tag can make a template keep white space, or take another branch."""
    if text.startswith(piece, start):
        return start + len(piece)
    common = common_characters(piece, text[start : start + len(piece)])
    if piece[common:].strip():
        tail = piece.rstrip()[-_TAIL_CHARS:]
        if (found := text.rfind(tail, start, start + len(piece) + _TAIL_CHARS)) >= 0:
            return found + len(tail)
    return start + common
