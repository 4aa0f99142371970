"""A named pin before it is tokenized: the body of `POST /v1/prefixes`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.chat.conversation import CHAT_FIELDS, read_conversation
from trunkline.frontend.chat.reasoning import THINKING_FIELDS
from trunkline.frontend.pins.names import PIN_NAME
from trunkline.frontend.request import OPTION_FIELDS, PROMPT, Prompt
from trunkline.frontend.unsupported import PROMPT_FIELDS
from trunkline.records import Keep

# The fields from which a pin's tokens are made.
SOURCE_FIELDS = {
    "prompt": PROMPT,
    **{name: CHAT_FIELDS[name] for name in ("messages", "tools", "chat_template_kwargs")},
    **THINKING_FIELDS,
}
KEEP = ft.one_of("device", "disk")
_FIELDS = {
    **PROMPT_FIELDS,
    **SOURCE_FIELDS,
    "name": PIN_NAME,
    "add_special_tokens": ft.BOOLEAN,
    "ttl": ft.DURATION,
    "keep": KEEP,
    "cache_salt": OPTION_FIELDS["cache_salt"],
    "stream": ft.BOOLEAN,
    "prefix": ft.unsupported(),
    "model": ft.STRING,
}
PREFIX = ft.with_either("prompt", "messages", ft.record(_FIELDS, required=["name"]))


@dataclass(frozen=True)
class Prefix:
    name: str
    prompt: Prompt
    ttl: float | None = None
    cache_salt: str = ""
    keep: Keep = "device"
    source: Mapping[str, Any] = field(
        default_factory=dict
    )  # `SOURCE_FIELDS` as given, unless it is token ids


def read_prefix(body: Any) -> Prefix:
    checked = PREFIX.check(body, "")
    if checked.get("ttl") == 0:
        raise RequestError("ttl must be above 0; leave it out for a permanent pin", "ttl")
    is_text = "prompt" in checked
    if is_text and checked.get("tools"):
        ft.refuse_unsupported("tools")
    if checked.get("add_special_tokens", is_text) != is_text:
        ft.refuse_unsupported("add_special_tokens")
    prompt = checked["prompt"] if is_text else read_conversation(checked)
    is_ids = is_text and not isinstance(prompt, str)
    source = {name: body[name] for name in SOURCE_FIELDS if name in checked and not is_ids}
    salt, keep = checked.get("cache_salt", ""), checked.get("keep", "device")
    return Prefix(checked["name"], prompt, checked.get("ttl"), salt, keep, source)
