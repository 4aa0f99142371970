"""The parts of a message's content, in any protocol, each checked into the text that the model is shown.

A client cannot take a part back once it is in a history, so to refuse one would fail each later request too.
A checked part has "text" and its marks, and perhaps "thinking", or "unread" if an image, audio or a file
became a note.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trunkline.frontend.chat.unknown_blocks import MEDIA_NOTE, NOTES_BY_TYPE, describe
from trunkline.frontend.fields import (
    DURATION,
    TEXT,
    FieldType,
    converted,
    list_of,
    one_of,
    open_variant,
    record,
    string_or,
)

MAX_PARTS = 2**16
CACHE_CONTROL = record({"type": one_of("ephemeral"), "ttl": DURATION})
# Anthropic's and OpenAI's ways to mark the end of a prefix that is to be kept.
MARK_FIELDS = {
    "cache_control": CACHE_CONTROL,
    "prompt_cache_breakpoint": record({"mode": one_of("explicit"), "ttl": DURATION}),
}
_BINARY_TYPES = ("application/pdf", "image/", "audio/", "video/")


def content_of(part: FieldType) -> FieldType:
    """A string or a list of parts, checked into a list."""
    return string_or(converted(TEXT, lambda text: [{"text": text}]), list_of(part, 0, MAX_PARTS))


def part_of(
    fields: Mapping[str, FieldType], read: Callable[[dict[str, Any], str], dict[str, Any]]
) -> FieldType:
    """`read` takes the checked `fields` and the part's name."""
    known = record({"type": TEXT, **fields, **MARK_FIELDS})

    def check(value: Any, name: str) -> dict[str, Any]:
        checked = known.check(value, name)
        return {"text": "", **read(checked, name), **marks_of(checked)}

    return FieldType(check, known.schema)


def marks_of(holder: Mapping[str, Any]) -> dict[str, Any]:
    return {key: holder[key] for key in MARK_FIELDS if key in holder}


def joined(parts: Sequence[Mapping[str, Any]], between: str = "") -> str:
    return between.join(part["text"] for part in parts)


def unread(note: str, field: str, what: str) -> dict[str, Any]:
    """`field` and `what` are for the error, should the part be in the user's newest message."""
    return {"text": note, "unread": (field, what)}


def _read_media(part: Mapping[str, Any], name: str) -> dict[str, Any]:
    kind = part["type"]
    what = repr(kind) if kind in NOTES_BY_TYPE else f"{kind!r}, with content that is not text"
    return unread(NOTES_BY_TYPE.get(kind, MEDIA_NOTE), f"{name}.type", what)


def _text_in(key: str) -> FieldType:
    return part_of({key: TEXT}, lambda part, _: {"text": part.get(key, "")})


def _as_document(text: str, **heading: str | None) -> dict[str, Any]:
    """In tags, since parts are joined with nothing between them."""
    lines = "".join(f"{key}: {value}\n" for key, value in heading.items() if value)
    return {"text": f"<document>\n{lines}{text}\n</document>\n"}


def _decode_text(data: str, media_type: str = "") -> str | None:
    """Of a file in base64, or in a data URL. None unless it is text."""
    if data.startswith("data:"):
        media_type, _, data = data.removeprefix("data:").partition(",")
    if media_type.startswith(_BINARY_TYPES):
        return None
    try:
        text = base64.b64decode(data, validate=True).decode("utf-8-sig")
    except ValueError:
        return None
    return None if not text or "\0" in text or text.startswith("%PDF") else text


def _read_file(part: Mapping[str, Any], name: str) -> dict[str, Any]:
    file = part.get("file", part)
    text = _decode_text(file.get("file_data", ""))
    return _read_media(part, name) if text is None else _as_document(text, title=file.get("filename"))


def _read_document(part: Mapping[str, Any], name: str) -> dict[str, Any]:
    source = part.get("source", {})
    if source.get("type") == "text":
        inner = [{"text": source.get("data", "")}]
    elif source.get("type") == "content":
        inner = source.get("content", [])
    else:
        text = _decode_text(source.get("data", ""), source.get("media_type", ""))
        inner = [_read_media(part, name) if text is None else {"text": text}]
    heading = {"title": part.get("title"), "source": source.get("url"), "context": part.get("context")}
    first_unread = next((each for each in inner if "unread" in each), {})
    if first_unread and len(inner) == 1 and not any(heading.values()):
        return first_unread
    return first_unread | _as_document(joined(inner, "\n"), **heading)


def _read_search_result(part: Mapping[str, Any], _: str) -> dict[str, Any]:
    text = joined(part.get("content", []), "\n")
    return _as_document(text, title=part.get("title"), source=part.get("source"))


def _read_thinking(part: Mapping[str, Any], _: str) -> dict[str, Any]:
    return {"thinking": joined(part.get("thinking", [])) or part.get("text", "")}


def _check_other(value: Any, name: str) -> dict[str, Any]:
    return {**_MARKS.check(value, name), "text": describe(value, name)}


def any_part(kinds: Mapping[str, FieldType]) -> FieldType:
    """One of `kinds`, text that has no type, or a part of any other type."""
    return open_variant(kinds, other=FieldType(_check_other, _MARKS.schema), untyped=_UNTYPED)


_MARKS = record(MARK_FIELDS)
_UNTYPED = record({"text": TEXT, **MARK_FIELDS}, ["text"])
_PLAIN_KINDS = {
    **dict.fromkeys(
        ["text", "input_text", "output_text", "reasoning_text", "summary_text"], _text_in("text")
    ),
    **dict.fromkeys(NOTES_BY_TYPE, part_of({}, _read_media)),
}
PLAIN_CONTENT = content_of(any_part(_PLAIN_KINDS))
_FILE_FIELDS = {"file_data": TEXT, "filename": TEXT}
_SOURCE = record({"type": TEXT, "media_type": TEXT, "data": TEXT, "url": TEXT, "content": PLAIN_CONTENT})
PART_KINDS = {
    **_PLAIN_KINDS,
    "refusal": _text_in("refusal"),
    "compaction": _text_in("content"),  # a summary of earlier turns
    **dict.fromkeys(
        ["thinking", "reasoning"], part_of({"thinking": PLAIN_CONTENT, "text": TEXT}, _read_thinking)
    ),
    "redacted_thinking": part_of({}, lambda *_: {}),  # a model would copy a note into its own reasoning
    **dict.fromkeys(
        ["file", "input_file"], part_of({"file": record(_FILE_FIELDS), **_FILE_FIELDS}, _read_file)
    ),
    "document": part_of({"source": _SOURCE, "title": TEXT, "context": TEXT}, _read_document),
    "search_result": part_of({"source": TEXT, "title": TEXT, "content": PLAIN_CONTENT}, _read_search_result),
    "tool_reference": part_of(
        {"tool_name": TEXT}, lambda part, _: {"text": f"You can call {part.get('tool_name', 'a tool')}.\n"}
    ),
}
CONTENT = content_of(any_part(PART_KINDS))
