"""Turns tokens into text as they arrive."""

import codecs
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import compress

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

    def hides(self, token: int) -> bool:
        return token in self._skipped and token not in self._markers

    def add(self, token: int) -> str:
        if self.hides(token):
            return ""
        return self._decoder.decode(self._token_bytes(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopScanner:
    """Holds back text for as long as it may be the start of a stop string.

    Each character is tried once as a stop's end and ruled out once as a start, however much is held. The
    constructor does no work, since one request can have thousands of choices.
    """

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None
        self.may_stop = True  # if not, a stop string that ends in the text that is added is passed over

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str) -> str:
        """Returns the text that is now safe to show."""
        if not self._stops:
            return text
        text = self._held + text
        stops = self._sorted_stops
        ends = [end for end in range(len(self._held) + 1, len(text) + 1) if text.endswith(stops, 0, end)]
        if ends and self.may_stop:
            spans = ((end - len(stop), end) for end in ends for stop in stops if text.endswith(stop, 0, end))
            start, end = min(spans)
            self.found = text[start:end]
            self._held = ""
            return text[: end if self._include_stop else start]
        safe = next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:]))
        self._held = text[safe:]
        return text[:safe]

    @cached_property
    def _sorted_stops(self) -> tuple[str, ...]:
        return tuple(sorted(self._stops))

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._sorted_stops, text)
        return index < len(self._sorted_stops) and self._sorted_stops[index].startswith(text)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class MarkupStopScanner(StopScanner):
    """For stops that spell a control token. It also scans the tokens that a reply hides, and drops them."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        super().__init__(stops, include_stop=include_stop)
        self._is_shown: list[bool] = []  # for each character that is held

    def add(self, text: str, *, is_shown: bool = True) -> str:
        if not self._stops:
            return text if is_shown else ""
        self._is_shown += [is_shown] * len(text)
        return self._shown(super().add(text))

    def flush(self) -> str:
        return self._shown(super().flush())

    def _shown(self, text: str) -> str:
        shown, self._is_shown = "".join(compress(text, self._is_shown)), self._is_shown[len(text) :]
        return shown
