"""The dataclasses that describe how a model writes tool calls and reasoning, as markers (see markers.py)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from trunkline.text.formats.markers import Markers, is_distinctive, literal_start


@dataclass(frozen=True)
class Literals:
    """Arguments as a programming language would write them."""

    brackets: tuple[str, str]
    key: str
    comma: str = ", "
    raw_quote: str = ""  # encloses strings that have no escapes

    @property
    def is_json(self) -> bool:
        return self.key.startswith('"')


JSON = Literals(("{", "}"), '"{key}": ')
COMPACT_JSON = Literals(("{", "}"), '"{key}":', ",")
PYTHON = Literals(("(", ")"), "{key}=")


@dataclass(frozen=True)
class Tags:
    """Arguments that each lie between markers. A string is bare text, so only a schema tells 1 from "1"."""

    opener: Markers  # white space after the last, and before the closer, is not the value's
    closer: str
    nested: bool = False  # objects and arrays are tags too, and an array's are all named "item"
    cdata: bool = False  # a string may be wrapped as in XML

    is_json = False

    @property
    def padding(self) -> tuple[str, str]:
        last = self.opener[-1]
        return last[len(last.rstrip()) :], self.closer[: -len(self.closer.lstrip())]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A reply's calls are `opening`, then `head`, arguments and `tail` for each, then `closing`."""

    opening: Markers = ()
    head: Markers
    arguments: Literals | Tags = JSON
    tail: Markers = ()
    between: str | None = ""  # None if a message has one call at most
    closing: Markers = ()
    other_heads: tuple[Markers, ...] = ()  # variants that the model also writes
    ends: Markers = ()  # markers after which a tool result is due, so the reply is over
    ids: Literal["any", "nine characters", "name and index"] = "any"  # as the template needs them
    hint: str = ""  # identifies a template that does not write calls itself

    @property
    def heads(self) -> tuple[Markers, ...]:
        return self.head, *self.other_heads

    @property
    def name_index(self) -> int:
        """The index of the last marker in `head` that has the tool's name."""
        return max(index for index, marker in enumerate(self.head) if "{name}" in marker)

    @property
    def opener(self) -> str:
        """The text that distinguishes a call from prose. Empty if a call can only start a message."""
        start = literal_start([*self.opening, *self.head][0])
        return start if is_distinctive(start) else ""

    @property
    def markers(self) -> list[str]:
        style = self.arguments
        inside = [*style.opener, style.closer] if isinstance(style, Tags) else [style.raw_quote]
        others = [marker for head in self.other_heads for marker in head]
        return [*self.opening, *self.head, *others, *inside, *self.tail, *self.closing, *self.ends]

    def with_markers(self, change: Callable[[str], str]) -> "CallFormat":
        arguments = self.arguments
        if isinstance(arguments, Tags):
            opener = tuple(map(change, arguments.opener))
            arguments = replace(arguments, opener=opener, closer=change(arguments.closer))
        else:
            arguments = replace(arguments, raw_quote=change(arguments.raw_quote))
        return replace(
            self,
            opening=tuple(map(change, self.opening)),
            head=tuple(map(change, self.head)),
            arguments=arguments,
            tail=tuple(map(change, self.tail)),
            between=self.between and change(self.between),
            closing=tuple(map(change, self.closing)),
        )


@dataclass(frozen=True)
class ReasoningFormat:
    """Some models also put their answer between markers, or each part in a message of its own."""

    opener: str
    closer: str
    answer_openers: Markers = ()  # the first is for the final answer
    answer_closer: str = ""
    answers_only_after_reasoning: bool = False  # those markers are text in a reply that has not reasoned
    next_message: str = ""  # the header that follows a closer
    ends: Markers = ()  # markers after which the reply is over
    hint: str = ""  # text that a template must have, besides the opener and the closer

    @property
    def markers(self) -> list[str]:
        answer = [*self.answer_openers, self.answer_closer]
        return [self.opener, self.closer, *answer, self.next_message, *self.ends]
