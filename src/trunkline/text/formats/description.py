"""The dataclasses that describe how a model writes tool calls and reasoning.

A *marker* is a piece of markup that a model may leave out as a whole, with the white space that a template
writes around it. It can hold these placeholders:

    {name}       the tool's name
    {id}         a call's id or another word, and {index} its number
    {key}        an argument's name
    {type}       its JSON type, and {is_string} whether that is a string
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

Markers: TypeAlias = tuple[str, ...]

PLACEHOLDER = re.compile(r"\{(name|id|index|key|type|is_string)\}")
MAX_GAP = 64  # white space between two markers; a bound keeps the time linear in the text
GAP = rf"\s{{0,{MAX_GAP}}}"
_PATTERNS = {
    "name": r"[\w.-]{1,128}",
    "id": r"[\w.:-]{0,160}",
    "index": r"\d{1,6}",
    "key": r'[^\s<>"/][^\n<>"]{0,127}',
    "type": r"[a-z]{1,8}",
    "is_string": "true|false",
}


def fill(marker: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), marker)


def pattern_of(marker: str) -> str:
    """Returns a regex for a marker, without its outer white space. Each placeholder is a group."""
    pieces = PLACEHOLDER.split(marker.strip())
    pieces[::2] = [GAP.join(map(re.escape, re.split(r"\s+", piece))) for piece in pieces[::2]]
    pieces[1::2] = [f"(?P<{name}>{_PATTERNS[name]})" for name in pieces[1::2]]
    return "".join(pieces)


def any_of(markers: Iterable[str]) -> str:
    """Returns a regex for any of the markers. The longest comes first, since one may begin another."""
    ordered = sorted({marker.strip() for marker in markers} - {""}, key=lambda each: (-len(each), each))
    return f"(?:{'|'.join(map(pattern_of, ordered))})" if ordered else "(?!)"


def literal_start(marker: str) -> str:
    """Returns the text before a marker's first placeholder."""
    return PLACEHOLDER.split(marker.strip())[0]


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


def is_distinctive(text: str) -> bool:
    """Whether it is unlikely enough in prose, and in JSON, to be taken for the start of a call."""
    return len(text) > 3 and not text.startswith("{")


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
