"""The parts of a message's content, in any protocol. Checking a part turns it into text for the model.

Parts are rarely refused: a client sends its whole history again, so each later request would fail too. A
checked part has "text" and any cache marks. It may have "thinking", or "omitted" if it is media that a note
replaced.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trunkline.frontend import fields as ft
from trunkline.frontend.chat.unknown_blocks import MEDIA_NOTE, NOTES_BY_TYPE, block_as_text

MAX_PARTS = 2**16
CACHE_CONTROL = ft.record({"type": ft.one_of("ephemeral"), "ttl": ft.DURATION})
# Cache marks: how Anthropic and OpenAI let a client mark the end of a prefix to keep cached.
MARK_FIELDS = {
    "cache_control": CACHE_CONTROL,
    "prompt_cache_breakpoint": ft.record({"mode": ft.one_of("explicit"), "ttl": ft.DURATION}),
}
_BINARY_TYPES = ("application/pdf", "image/", "audio/", "video/")


def content_of(part: ft.FieldType) -> ft.FieldType:
    """A string or a list of parts. Its check always returns a list."""
    return ft.string_or(ft.converted(ft.TEXT, lambda text: [{"text": text}]), ft.list_of(part, 0, MAX_PARTS))


def part_of(
    fields: Mapping[str, ft.FieldType], read: Callable[[dict[str, Any], str], dict[str, Any]]
) -> ft.FieldType:
    """A part with these `fields`. `read` gets their checked values and the part's path."""
    known = ft.record({"type": ft.TEXT, **fields, **MARK_FIELDS})

    def check(value: Any, name: str) -> dict[str, Any]:
        checked = known.check(value, name)
        return {"text": "", **read(checked, name), **marks_of(checked)}

    return ft.FieldType(check, known.schema)


def marks_of(holder: Mapping[str, Any]) -> dict[str, Any]:
    return {key: holder[key] for key in MARK_FIELDS if key in holder}


def joined(parts: Sequence[Mapping[str, Any]], between: str = "") -> str:
    return between.join(part["text"] for part in parts)


def omitted_media(note: str, field: str, what: str) -> dict[str, Any]:
    """`field` and `what` are for the error message, in case the part is in the user's newest message."""
    return {"text": note, "omitted": (field, what)}


def tool_notice(name: str, *, is_removed: bool = False) -> dict[str, Any]:
    """The text part that tells the model of a tool that was added or removed in the middle of a chat."""
    return {"text": f"Do not call {name} any more.\n" if is_removed else f"You can call {name}.\n"}


def _read_media(part: Mapping[str, Any], name: str) -> dict[str, Any]:
    kind = part["type"]
    what = repr(kind) if kind in NOTES_BY_TYPE else f"{kind!r}, with content that is not text"
    return omitted_media(NOTES_BY_TYPE.get(kind, MEDIA_NOTE), f"{name}.type", what)


def _text_in(key: str) -> ft.FieldType:
    return part_of({key: ft.TEXT}, lambda part, _: {"text": part.get(key, "")})


def _as_document(text: str, **heading: str | None) -> dict[str, Any]:
    """Wraps the text in tags, since parts are joined with nothing between them."""
    lines = "".join(f"{key}: {value}\n" for key, value in heading.items() if value)
    return {"text": f"<document>\n{lines}{text}\n</document>\n"}


def _decode_text(data: str, media_type: str = "") -> str | None:
    """Decodes a file given in base64 or as a data URL. Returns None unless it is text."""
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
    first_omitted = next((each for each in inner if "omitted" in each), {})
    if first_omitted and len(inner) == 1 and not any(heading.values()):
        return first_omitted
    return first_omitted | _as_document(joined(inner, "\n"), **heading)


def _read_search_result(part: Mapping[str, Any], _: str) -> dict[str, Any]:
    text = joined(part.get("content", []), "\n")
    return _as_document(text, title=part.get("title"), source=part.get("source"))


def _read_thinking(part: Mapping[str, Any], _: str) -> dict[str, Any]:
    return {"thinking": joined(part.get("thinking", [])) or part.get("text", "")}


def _check_other(value: Any, name: str) -> dict[str, Any]:
    return {**_MARKS.check(value, name), "text": block_as_text(value, name)}


def any_part(kinds: Mapping[str, ft.FieldType]) -> ft.FieldType:
    """A part of one of `kinds`, text without a "type", or a part of an unknown type."""
    return ft.open_tagged_union(kinds, other=ft.FieldType(_check_other, _MARKS.schema), untyped=_UNTYPED)


_MARKS = ft.record(MARK_FIELDS)
_UNTYPED = ft.record({"text": ft.TEXT, **MARK_FIELDS}, ["text"])
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_PLAIN_KINDS = dict.fromkeys(_TEXT_TYPES, _text_in("text"))
_PLAIN_KINDS |= dict.fromkeys(NOTES_BY_TYPE, part_of({}, _read_media))
PLAIN_CONTENT = content_of(any_part(_PLAIN_KINDS))
_FILE_FIELDS = {"file_data": ft.TEXT, "filename": ft.TEXT}
_SOURCE_TEXTS = dict.fromkeys(["type", "media_type", "data", "url"], ft.TEXT)
_SOURCE = ft.record({**_SOURCE_TEXTS, "content": PLAIN_CONTENT})
_SEARCH_RESULT = part_of({"source": ft.TEXT, "title": ft.TEXT, "content": PLAIN_CONTENT}, _read_search_result)
_TOOL_REFERENCE = part_of({"tool_name": ft.TEXT}, lambda it, _: tool_notice(it.get("tool_name", "a tool")))
_FILE = part_of({"file": ft.record(_FILE_FIELDS), **_FILE_FIELDS}, _read_file)
_THINKING = part_of({"thinking": PLAIN_CONTENT, "text": ft.TEXT}, _read_thinking)
PART_KINDS = {
    **_PLAIN_KINDS,
    "refusal": _text_in("refusal"),
    "compaction": _text_in("content"),  # a summary of earlier turns
    **dict.fromkeys(["thinking", "reasoning"], _THINKING),
    "redacted_thinking": part_of({}, lambda *_: {}),  # no note, which a model would copy into its reasoning
    **dict.fromkeys(["file", "input_file"], _FILE),
    "document": part_of({"source": _SOURCE, "title": ft.TEXT, "context": ft.TEXT}, _read_document),
    "search_result": _SEARCH_RESULT,
    "tool_reference": _TOOL_REFERENCE,
}
CONTENT = content_of(any_part(PART_KINDS))
