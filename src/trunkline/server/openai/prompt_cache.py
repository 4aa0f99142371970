"""OpenAI's `prompt_cache_*` fields. A breakpoint, implicit or explicit, is a pin."""

from collections.abc import Mapping, Sequence
from typing import Any

from trunkline.frontend import fields as ft
from trunkline.frontend.chat.conversation import BREAKPOINT_TTL_SECONDS, CacheMark

_RETENTION_SECONDS = {"in_memory": 0, "in-memory": 0, "24h": 86400}
_MODE = ft.one_of("implicit", "explicit")
PROMPT_CACHE_FIELDS = {
    # OpenAI routes by this key to the machine that has the prefix. Here every request finds it anyway.
    "prompt_cache_key": ft.STRING,
    "prompt_cache_retention": ft.converted(ft.one_of(*_RETENTION_SECONDS), _RETENTION_SECONDS.get),
    "prompt_cache_options": ft.record({"mode": _MODE, "ttl": ft.DURATION, "prewarm": ft.BOOLEAN}),
}


def is_prewarm(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("prompt_cache_options", {}).get("prewarm"))


def with_prompt_cache(fields: Mapping[str, Any], marks: Sequence[CacheMark] = ()) -> dict[str, Any]:
    """Adds the `Options` that `PROMPT_CACHE_FIELDS` stand for. The request's own cache fields win."""
    options = fields.get("prompt_cache_options")
    seconds = fields.get("prompt_cache_retention")
    if options is not None:
        seconds = options.get("ttl", seconds or BREAKPOINT_TTL_SECONDS)
    implied: dict[str, Any] = {"prefix_ttl": seconds} if seconds else {}
    if options and options.get("mode") == "explicit":
        implied["cache_prompt"] = bool(marks or fields.get("prefix_length"))
    elif seconds:
        implied["prefix_length"] = ft.INT32_MAX  # the implicit breakpoint, at the prompt's end
    return {**implied, **fields, **({"max_tokens": 0} if is_prewarm(fields) else {})}
