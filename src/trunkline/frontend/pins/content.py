"""What is stored with a named pin besides its tokens, so that a request can name it after a restart."""

import json
from array import array
from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple, Self

from trunkline.errors import RequestError
from trunkline.records import MAX_PIN_CONTENT_BYTES, Tokens


class PinContent(NamedTuple):
    source: Mapping[str, Any]  # see `Prefix`
    day: date | None = None  # on which a chat was rendered
    abridged_tokens: Tokens = array("i")  # of that chat; see `PinnedChat`

    def encode(self) -> bytes:
        if not self.source:
            return b""
        day = self.day and self.day.isoformat()
        fields = {"source": self.source, "day": day, "abridged_tokens": self.abridged_tokens.tolist()}
        try:
            text = json.dumps(fields, ensure_ascii=False, allow_nan=False, default=_as_object)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(
                f"a pin is stored as JSON, and this one cannot be: {error}", "messages"
            ) from None
        if len(encoded := text.encode(errors="surrogatepass")) > MAX_PIN_CONTENT_BYTES:
            raise RequestError(f"the pin is over the limit of {MAX_PIN_CONTENT_BYTES >> 20} MiB", "messages")
        return encoded

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        if not encoded:
            return cls({})
        fields = json.loads(encoded)
        day = fields["day"] and date.fromisoformat(fields["day"])
        return cls(fields["source"], day, array("i", fields["abridged_tokens"]))


def _as_object(value: Any) -> dict[Any, Any]:
    """The library takes any mapping where JSON has an object."""
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a value of type {type(value).__name__}")
    return dict(value)
