"""Puts into words what templates have no form for: a hosted tool's result, a block of an unknown type."""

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
# A block's keys that are for the client and the server, and say nothing to a model.
_ENVELOPE = frozenset(
    [
        *("type", "id", "call_id", "tool_use_id", "container_id", "approval_request_id", "status"),
        *("caller", "created_by", "execution", "signature", "fingerprint"),
        *("cache_control", "prompt_cache_breakpoint"),
    ]
)
_ENCODED = re.compile(r"data:[\w/+.-]{0,128};base64,|[A-Za-z0-9+/_-]{1024}")


def readable(block: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A block's content, without nulls, and with notes for what is binary or encrypted."""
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

    content = prune({key: value for key, value in block.items() if key not in _ENVELOPE}, 0)
    return content if isinstance(content, dict) else {"content": content}


def outline(content: Any) -> str:
    """What `readable` gave, as lines of `key: value`. Unlike JSON, it leaves code and prose as they are."""
    return "\n".join(_lines(content, ""))


def describe(block: Mapping[str, Any], name: str) -> str:
    """A whole block that has a type."""
    kind, content = mend(block["type"][:128]), outline(readable(block, name))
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
