"""A chat, independent of any protocol or template."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, NamedTuple, TypeAlias

from trunkline.errors import RequestError

_SIZE_OF_VALUE = 8  # in characters: a list, a number or an empty string takes work too
_LISTS, _MAPPINGS = (list, tuple), (dict, Mapping)  # a dict is far quicker to test for

# Has "role" and "content", and perhaps "name", "reasoning_content", "tool_calls" and "tool_call_id".
Message: TypeAlias = Mapping[str, Any]
Tool: TypeAlias = Mapping[str, Any]  # in OpenAI's chat format


class ChatPosition(NamedTuple):
    number: int  # the index of a message, or of a tool
    offset: int | None = None  # characters into a message's content; None is after its closing markup
    is_tool: bool = False


class Thinking(NamedTuple):
    """What a request asks of the model's reasoning. None leaves it to the template."""

    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None


class ChatContents(NamedTuple):
    strings: list[str]  # keys included
    size: int  # their characters, and a few for each value of any kind


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Tool] = ()
    thinking: Thinking = field(default_factory=Thinking)
    day: date | None = None  # for a template that writes today's date; None is today

    @property
    def contents(self) -> ChatContents:
        """Every string that the caller gave, and their total size."""
        # Not a `cached_property`: before Python 3.12, one lock would make all chats wait for a huge one.
        known: ChatContents | None = vars(self).get("_contents")
        if known is None:
            known = vars(self)["_contents"] = _contents_of([self.tools, self.messages, self.variables])
        return known

    def with_strings(self, change: Callable[[str], str]) -> "Chat":
        tools, messages, variables = _map_strings([self.tools, self.messages, self.variables], change)
        return replace(self, tools=tools, messages=messages, variables=variables)


def _contents_of(items: Sequence[Any]) -> ChatContents:
    strings: list[str] = []
    try:
        values = _collect_strings(items, strings)
    except RecursionError:
        raise RequestError("tools or chat_template_kwargs is nested too deeply", "messages") from None
    return ChatContents(strings, sum(map(len, strings)) + _SIZE_OF_VALUE * values)


def _collect_strings(items: Sequence[Any], strings: list[str]) -> int:
    """Appends to `strings`, and returns the number of values at any depth."""
    count = len(items)
    for item in items:
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, _LISTS):
            count += _collect_strings(item, strings)
        elif isinstance(item, _MAPPINGS):
            count += _collect_strings([*item, *item.values()], strings)
    return count


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return value
