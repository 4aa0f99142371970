"""A chat, in no protocol's words and no template's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from trunkline.errors import RequestError

_SIZE_OF_VALUE = 8  # in characters: a list, a number or an empty string takes work too

# "role" and "content"; perhaps "name", "reasoning_content", "tool_calls" (of `Call`) and "tool_call_id".
Message: TypeAlias = Mapping[str, Any]
Tool: TypeAlias = Mapping[str, Any]  # as OpenAI's chat route takes it


class Place(NamedTuple):
    number: int
    offset: int | None = None  # characters into a message's content; None is after its closing markup
    is_tool: bool = False


class Contents(NamedTuple):
    strings: list[str]  # keys included
    size: int  # their characters, and a few for each value of any kind


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Tool] = ()

    @cached_property
    def contents(self) -> Contents:
        """All that the caller gave."""
        strings: list[str] = []
        try:
            values = _gather([self.tools, self.messages, self.variables], strings)
        except RecursionError:
            raise RequestError("tools or chat_template_kwargs is nested too deeply", "messages") from None
        return Contents(strings, sum(map(len, strings)) + _SIZE_OF_VALUE * values)

    def with_strings(self, change: Callable[[str], str]) -> "Chat":
        tools, messages, variables = _changed([self.tools, self.messages, self.variables], change)
        return replace(self, tools=tools, messages=messages, variables=variables)


def _gather(items: Sequence[Any], strings: list[str]) -> int:
    """Returns the number of values, at any depth."""
    count = len(items)
    for item in items:
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, list | tuple):
            count += _gather(item, strings)
        elif isinstance(item, dict | Mapping):  # the first is far quicker to test
            count += _gather([*item, *item.values()], strings)
    return count


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_changed(item, change) for item in value]
    if isinstance(value, Mapping):
        return {_changed(key, change): _changed(item, change) for key, item in value.items()}
    return value
