"""Caches the tokens of each section of text between special tokens, so a turn tokenizes only what is new.

The `tokenizers` library cuts a text at its added tokens before anything else, and treats each part alone. A
part depends only on the tokens that bound it (they may swallow its white space) and on whether it opens the
text. So a section that is tokenized together with both of its bounds gets the ids that it has in the whole.
"""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from trunkline.records import Namespace, Tokens
from trunkline.text.encoders import Encoded, RawEncoder
from trunkline.text.tenant_cache import TenantCache

MAX_BYTES = 2**27
_ENTRY_BYTES = 512  # a key, a record and two arrays, without their contents
_MAX_SECTIONS = 2**14  # in one text; whatever follows is the last


class _Section(NamedTuple):
    """The text from the start of one special token to the start of the next."""

    start: int
    end: int
    text: str  # includes the next special token, if there is one


class TokenizationCache:
    def __init__(self) -> None:
        # Keyed by encoder too, since a text has other ids in a chat than in a raw prompt.
        self._entries: TenantCache[tuple[Encoded, int]] = TenantCache(MAX_BYTES, _size_bytes)
        self.forget = self._entries.forget

    def encode(
        self, namespace: Namespace, encoder: RawEncoder, text: str, cuts: Sequence[int]
    ) -> tuple[Tokens, list[int]]:
        """Returns the tokens, and how many of them lie wholly before each character offset in `cuts`."""
        tokens, lengths, ordered = array("i"), {}, sorted(cuts)
        for section in _split(encoder, text):
            inside = ordered[bisect_left(ordered, section.start) : bisect_left(ordered, section.end)]
            encoded, _ = self._entries.get(namespace, (encoder, section.text)) or (None, 0)
            if encoded is None or (inside and encoded.ends is None):
                encoded = encoder.encode(section.text, with_ends=bool(inside))
                self._entries.put(namespace, (encoder, section.text), (encoded, sys.getsizeof(section.text)))
            del tokens[-1:]  # the special token that closed the last section also opens this one
            for cut in inside:
                lengths[cut] = len(tokens) + bisect_right(encoded.ends or (), cut - section.start)
            tokens += encoded.tokens
        return tokens, [lengths.get(cut, len(tokens)) for cut in cuts]

    def not_remembered(self, namespace: Namespace, encoder: RawEncoder, text: str) -> str:
        """Returns the parts of `text` that `encode` would have to tokenize."""
        new = (
            each for each in _split(encoder, text) if not self._entries.get(namespace, (encoder, each.text))
        )
        return "".join(text[each.start : each.end] for each in new)


def _split(encoder: RawEncoder, text: str) -> Iterator[_Section]:
    start = 0
    bounds = (found for found in encoder.find_added(text) if found[0] in encoder.bounds)
    for bound in islice(bounds, _MAX_SECTIONS):
        yield _Section(start, bound.start(), text[start : bound.end()])
        start = bound.start()
    yield _Section(start, len(text), text[start:])


def _size_bytes(entry: tuple[Encoded, int]) -> int:
    (tokens, ends), text_bytes = entry
    return _ENTRY_BYTES + text_bytes + 4 * (len(tokens) + len(ends or ()))
