"""OpenAI's `prompt_cache_*` fields. A breakpoint, implicit or explicit, is a pin."""

from collections.abc import Mapping, Sequence
from typing import Any

from trunkline.frontend.chat.conversation import BREAKPOINT_TTL_SECONDS, CacheMark
from trunkline.frontend.fields import BOOLEAN, DURATION, INT32_MAX, STRING, converted, one_of, record

_RETENTION_SECONDS = {"in_memory": 0, "in-memory": 0, "24h": 86400}
PROMPT_CACHE_FIELDS = {
    # Elsewhere this routes a request to the machine that has its prefix. Here every request finds it anyway.
    "prompt_cache_key": STRING,
    "prompt_cache_retention": converted(one_of(*_RETENTION_SECONDS), _RETENTION_SECONDS.get),
    "prompt_cache_options": record(
        {"mode": one_of("implicit", "explicit"), "ttl": DURATION, "prewarm": BOOLEAN}
    ),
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
        implied["prefix_length"] = INT32_MAX  # the implicit breakpoint, at the prompt's end
    return {**implied, **fields, **({"max_tokens": 0} if is_prewarm(fields) else {})}
