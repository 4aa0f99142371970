"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Collection, Sequence

from trunkline.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the bytes of a character until its last token arrives."""

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, markers: Collection[int] = ()
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._markers = markers
        self._decoder = _Utf8Decoder(errors="replace")

    def add(self, token: int) -> str:
        if token in self._skipped and token not in self._markers:
            return ""
        return self._decoder.decode(self._token_bytes(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopScanner:
    """Holds back text for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str) -> str:
        """The text that is now safe to show."""
        if not self._stops:
            return text
        text = self._held + text
        hits = [(start, start + len(stop)) for stop in self._stops if (start := text.find(stop)) >= 0]
        if hits:
            start, end = min(hits)
            self.found = text[start:end]
            self._held = ""
            return text[: end if self._include_stop else start]
        safe = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
