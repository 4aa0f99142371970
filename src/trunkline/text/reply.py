"""The parts of a reply, and what to look for in one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from trunkline.text.calls import ToolCall
from trunkline.text.formats.description import CallFormat, ReasoningFormat
from trunkline.text.schema import Schema

PartKind: TypeAlias = Literal["reasoning", "text", "call"]
# Where a prompt leaves off. From "open" the model may reason, and in "closed" the prompt has done so for it.
ReplyStart: TypeAlias = Literal["open", "reasoning", "closed", "answer"]


class ReplyPart(NamedTuple):
    """A stretch of a reply. A call is always one part, and its text is a JSON object."""

    kind: PartKind
    text: str
    name: str = ""
    id: str = ""


@dataclass(frozen=True)
class ReplySyntax:
    """What to look for in a reply."""

    reasoning: ReasoningFormat | None = None
    start: ReplyStart = "answer"
    separate_reasoning: bool = True  # if not, its parts keep their markers
    calls: CallFormat | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the tools that may be called
    bound: frozenset[str] = frozenset()  # those whose calls a grammar holds to their schemas
    parallel: bool = True
    marker_tokens: Mapping[str, int] = field(default_factory=dict)  # the added tokens in the formats' markers
    markup_stops: Sequence[str] = ()  # the stop strings that spell a control token or a marker
    drops_first_space: bool = False  # that a SentencePiece vocabulary puts before any text


def merge(parts: list[ReplyPart]) -> list[ReplyPart]:
    if len(parts) < 2:  # as for most streamed chunks
        return parts
    runs = groupby(parts, lambda part: (part.kind, part.name, part.id))
    return [ReplyPart(kind, "".join(part.text for part in run), name, id) for (kind, name, id), run in runs]


def text_of(parts: Iterable[ReplyPart], kind: PartKind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def as_message(parts: list[ReplyPart]) -> dict[str, Any]:
    """The reply as the next turn will hold it."""
    optional = {
        "reasoning_content": text_of(parts, "reasoning"),
        "tool_calls": [ToolCall(part.id, part.name, part.text) for part in parts if part.kind == "call"],
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": "assistant", "content": text_of(parts, "text"), **present}
