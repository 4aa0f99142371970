"""Fills in and matches the markers that call and reasoning formats are made of.

A *marker* is a piece of markup that a model may leave out as a whole, with the white space that a template
writes around it. It can hold these placeholders:

    {name}       the tool's name
    {id}         a call's id or another word, and {index} its number
    {key}        an argument's name
    {type}       its JSON type, and {is_string} whether that is a string
"""

import re
from collections.abc import Iterable
from typing import TypeAlias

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


def is_distinctive(text: str) -> bool:
    """Whether it is unlikely enough in prose, and in JSON, to be taken for the start of a call."""
    return len(text) > 3 and not text.startswith("{")
