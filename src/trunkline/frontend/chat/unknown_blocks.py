"""Writes as text what templates have no form for, such as a hosted tool's result or an unknown block."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.surrogates import mend

MEDIA_NOTE = "[An image or a file is left out here: this model reads only text.]"
AUDIO_NOTE = "[Audio is left out here: this model reads only text.]"
_ENCRYPTED_NOTE = "[Encrypted content is left out here.]"
NOTES_BY_TYPE = {
    **dict.fromkeys(["image", "image_url", "input_image", "image_embeds", "computer_screenshot"], MEDIA_NOTE),
    **dict.fromkeys(["video", "video_url", "input_video", "input_video_reference"], MEDIA_NOTE),
    "container_upload": MEDIA_NOTE,
    **dict.fromkeys(["audio", "audio_url", "input_audio"], AUDIO_NOTE),
}

_MAX_VALUES, _MAX_DEPTH = 2**17, 64
# These keys of a block are for the client and the server, and mean nothing to a model.
_METADATA_KEYS = {
    *("type", "id", "call_id", "tool_use_id", "container_id", "approval_request_id", "status"),
    *("caller", "created_by", "execution", "signature", "fingerprint"),
    *("cache_control", "prompt_cache_breakpoint"),
}
_ENCODED = re.compile(r"data:[\w/+.-]{0,128};base64,|[A-Za-z0-9+/_-]{1024}")


def readable_content(block: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns a block's content without empty values, and with notes in place of binary or encrypted data."""
    count = 0

    def prune(value: Any, depth: int) -> Any:
        nonlocal count
        if (count := count + 1) > _MAX_VALUES or depth > _MAX_DEPTH:
            limit = f"{_MAX_VALUES} values in {_MAX_DEPTH} levels"
            raise RequestError(f"{name} is too long: the limit is {limit}", name)
        if isinstance(value, list | tuple):
            return [prune(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return _note_for(value) or {
                mend(str(key)): _ENCRYPTED_NOTE
                if str(key).startswith("encrypted")
                else prune(item, depth + 1)
                for key, item in value.items()
                if item not in (None, "", [], {})
            }
        if value is None or isinstance(value, int | float):
            return value
        text = str(value)
        return MEDIA_NOTE if _ENCODED.match(text) and " " not in text else mend(text)

    content = prune({key: value for key, value in block.items() if key not in _METADATA_KEYS}, 0)
    return content if isinstance(content, dict) else {"content": content}


def content_as_text(content: Any) -> str:
    """Writes a result of `readable_content` as `key: value` lines. JSON would escape its code and prose."""
    return "\n".join(_lines(content, ""))


def block_as_text(block: Mapping[str, Any], name: str) -> str:
    """Writes a whole block as text, under its type."""
    kind, content = mend(block["type"][:128]), content_as_text(readable_content(block, name))
    return f"[{kind}]\n{content}\n" if content else f"[{kind}]\n"


def _note_for(value: Mapping[str, Any]) -> str | None:
    kind = value.get("type")
    if kind == "base64" or value.get("file_type") in ("image", "pdf"):
        return MEDIA_NOTE
    return NOTES_BY_TYPE.get(kind) if isinstance(kind, str) else None


def _lines(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for inner, item in value.items():
            if (inner, item) != ("type", "text"):
                yield from _lines(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _lines(item, key)
    else:
        yield str(value) if key in ("", "text", "content", "output") else f"{key}: {value}"
