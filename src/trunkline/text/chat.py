"""A chat, in no protocol's words and no template's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

# "role" and "content"; perhaps "name", "reasoning_content", "tool_calls" (of `Call`) and "tool_call_id".
Message: TypeAlias = Mapping[str, Any]
Tool: TypeAlias = Mapping[str, Any]  # as OpenAI's chat route takes it


class Place(NamedTuple):
    number: int
    offset: int | None = None  # characters into a message's content; None is after its closing markup
    is_tool: bool = False


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Tool] = ()
