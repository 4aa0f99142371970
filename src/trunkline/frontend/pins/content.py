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
        """Empty if JSON cannot hold it. The pin is then like one that was made from token ids."""
        if not self.source:
            return b""
        day = self.day and self.day.isoformat()
        fields = {"source": self.source, "day": day, "abridged_tokens": self.abridged_tokens.tolist()}
        try:
            text = json.dumps(fields, ensure_ascii=False, allow_nan=False)
        except (
            TypeError,
            ValueError,
            RecursionError,
        ):  # the library takes any object as a template's variable
            return b""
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
