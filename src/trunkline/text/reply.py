"""The parts of a reply, and the syntax that the parser looks for in one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from trunkline.text.calls import ToolCall
from trunkline.text.formats.description import CallFormat, ReasoningFormat
from trunkline.text.schema import Schema

PartKind: TypeAlias = Literal["reasoning", "text", "call"]
# Where a prompt ends: before optional reasoning ("open"), inside it, after it ("closed"), or in the answer.
ReplyStart: TypeAlias = Literal["open", "reasoning", "closed", "answer"]


class ReplyPart(NamedTuple):
    """A piece of a reply. A call is always one part, whose text is its arguments as a JSON object."""

    kind: PartKind
    text: str
    name: str = ""
    id: str = ""

    def as_call(self) -> ToolCall:
        return ToolCall(self.id, self.name, self.text)


@dataclass(frozen=True)
class ReplySyntax:
    reasoning: ReasoningFormat | None = None
    start: ReplyStart = "answer"
    separate_reasoning: bool = True  # if not, its parts keep their markers
    calls: CallFormat | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the tools that may be called
    enforced: frozenset[str] = frozenset()  # tools whose schemas a grammar enforces
    parallel: bool = True
    marker_tokens: Mapping[str, int] = field(default_factory=dict)  # the added tokens in the formats' markers
    markup_stops: Sequence[str] = ()  # the stop strings that spell a control token or a marker
    drops_first_space: bool = False  # which a SentencePiece vocabulary puts before any text
    # Whether the answer follows a regex, a choice or a grammar, and so may hold any white space or marker.
    is_verbatim: bool = False
    gap: str = ""  # the exact white space between reasoning and such an answer


def merge(parts: list[ReplyPart]) -> list[ReplyPart]:
    if len(parts) < 2:  # as for most streamed chunks
        return parts
    runs = groupby(parts, lambda part: (part.kind, part.name, part.id))
    return [ReplyPart(kind, "".join(part.text for part in run), name, id) for (kind, name, id), run in runs]


def text_of(parts: Iterable[ReplyPart], kind: PartKind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def as_message(parts: list[ReplyPart]) -> dict[str, Any]:
    """Returns the reply as the message that the next turn will have in its history."""
    optional = {
        "reasoning_content": text_of(parts, "reasoning"),
        "tool_calls": [part.as_call() for part in parts if part.kind == "call"],
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": "assistant", "content": text_of(parts, "text"), **present}
