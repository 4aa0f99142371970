"""Finds out from a template's renderings which formats its model writes."""

import contextlib
import re
from collections.abc import Collection
from dataclasses import replace

import regex

from trunkline.text.calls import ToolCall
from trunkline.text.formats.description import COMPACT_JSON, JSON, CallFormat, Literals, ReasoningFormat, Tags
from trunkline.text.formats.markers import Markers, fill, pattern_of
from trunkline.text.formats.table import CALL_FORMATS, REASONING_FORMATS

PROBE_CALLS = [
    ToolCall("123456789", "probe_one", '{"key": "value", "more": "value"}'),
    ToolCall("987654321", "probe_two", '{"key": "value", "more": "value"}'),
]
PROBE_REASONING = "probe-reasoning"

_CLOSING_TAG = re.compile(
    r"([<\[◁])/((?:\w+[:|])?(?:think|thinking|thought|reasoning)(?:[:_]\w+)?)([>\]▷])", re.I
)


class _MismatchError(Exception):
    pass


def recognize_calls(text: str) -> CallFormat | None:
    """Returns the format in which `text` has one or both of `PROBE_CALLS`, with its exact white space."""
    for form in CALL_FORMATS.values():
        for head in form.heads:
            others = tuple(other for other in form.heads if other != head)
            with contextlib.suppress(_MismatchError):
                return _FormatMatcher(text).match(replace(form, head=head, other_heads=others))
    return None


def hinted_calls(text: str) -> CallFormat | None:
    return next((form for form in CALL_FORMATS.values() if form.hint and form.hint in text), None)


class _FormatMatcher:
    """Follows a format's markers through a rendering, and notes the white space around each."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def match(self, form: CallFormat) -> CallFormat:
        first, second = (call.name for call in PROBE_CALLS)
        self._at = self._find([*form.opening, *form.head], first)
        opening = self._take_each(form.opening)
        traced = self._take_call(form, first)
        end, between = self._at, None
        with contextlib.suppress(_MismatchError):
            self._at = self._find(form.head, second)
            between = self._text[end : self._at]
            self._take_call(form, second)
        closing = self._take_each(form.closing, spaced=False)
        return replace(traced, opening=opening, between=between, closing=closing)

    def _find(self, markers: Collection[str], name: str) -> int:
        """The match includes a space that the first marker begins with, since the model writes that too."""
        lead = " " * next(iter(markers)).startswith(" ")
        pattern = lead + r"\s*".join(pattern_of(fill(marker, name=name)) for marker in markers)
        if not (found := regex.compile(pattern).search(self._text, self._at)):
            raise _MismatchError
        return found.start()

    def _take_call(self, form: CallFormat, name: str) -> CallFormat:
        head, style = self._take_each(form.head, name=name), form.arguments
        arguments = self._take_tags(style) if isinstance(style, Tags) else self._take_literals(style)
        tail = self._take_each(form.tail, spaced=False)
        return replace(form, head=head, arguments=arguments, tail=tail)

    def _take_tags(self, tags: Tags) -> Tags:
        opener = self._take_each(tags.opener, key="key")
        self._take("value")
        (closer,) = self._take_each((tags.closer,), key="key")
        self._take_each(opener, key="more")
        self._take("value" + re.escape(fill(closer, key="more")))
        return replace(tags, opener=opener, closer=closer)

    def _take_literals(self, style: Literals) -> Literals:
        """Some templates add the call's id after its arguments, which their models do not."""
        quote = re.escape(style.raw_quote) or "[\"']"
        opening, closing = map(re.escape, style.brackets)
        first, second = (
            rf"{pattern_of(fill(style.key, key=key))}\s*{quote}value{quote}" for key in ("key", "more")
        )
        written = self._take(rf'{opening}\s*{first},\s*{second}\s*{closing}(?:, "id": "[^"]*")?')
        return COMPACT_JSON if style == JSON and " " not in written else style

    def _take_each(self, markers: Markers, *, spaced: bool = True, **values: str) -> Markers:
        """Returns the markers with their white space. The last gets what follows it only if `spaced`."""
        taken = []
        for count, marker in enumerate(markers, start=1):
            before = self._take(r"\s*")
            self._take(pattern_of(fill(marker, **values)))
            after = self._take(r"\s*") if spaced or count < len(markers) else ""
            taken.append(before + marker.strip() + after)
        return tuple(taken)

    def _take(self, pattern: str) -> str:
        if not (found := regex.compile(pattern).match(self._text, self._at)):
            raise _MismatchError
        self._at = found.end()
        return found[0]


def recognize_reasoning(renderings: str, source: str) -> list[ReasoningFormat]:
    """Returns the reasoning formats that a template mentions, the likeliest first."""
    everything = f"{renderings}\0{source}"
    for form in REASONING_FORMATS.values():
        if all(marker.strip() in everything for marker in (form.opener, form.closer, form.hint)):
            return [form]
    after_probe = re.findall(rf"{PROBE_REASONING}\s*(\S+)", renderings)
    return tag_pairs("\0".join([*after_probe, everything]))


def tag_pairs(text: str) -> list[ReasoningFormat]:
    """Returns a format for each closing tag in `text`, such as </think> or [/THINK]."""
    pairs = (ReasoningFormat("".join(found.groups()), found[0]) for found in _CLOSING_TAG.finditer(text))
    return list(dict.fromkeys(pairs))
