"""Remembers how the stretches between special tokens were tokenized, so that a turn costs only its news.

The `tokenizers` library cuts a text at its added tokens before it does anything else, and treats each part
alone. A part can tell only which tokens bound it (they may swallow its whitespace) and whether it opens the
text. So a stretch that is tokenized together with both of its bounds gets the ids that it has in the whole.
"""

import sys
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

from trunkline.records import Namespace, Tokens
from trunkline.text.encoders import Encoded, RawEncoder

MAX_BYTES = 2**27
_MAX_ENTRIES = 2**16  # a flush looks at each, while streams wait
_ENTRY_BYTES = 512  # a key, a record and two arrays, without their contents
_MAX_STRETCHES = 2**14  # in one text; whatever follows is the last

_Key: TypeAlias = tuple[Namespace, RawEncoder, str]  # one text has other ids in a chat than in a raw prompt


class _Stretch(NamedTuple):
    """From the start of one bound to the start of the next."""

    start: int
    end: int
    text: str  # with the next bound, if there is one


class TokenizationCache:
    """Safe from any thread. A namespace gains nothing from another's texts, not even time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._oldest_first: OrderedDict[_Key, Encoded] = OrderedDict()
        self._size_bytes = 0

    def encode(
        self, namespace: Namespace, encoder: RawEncoder, text: str, cuts: Sequence[int]
    ) -> tuple[Tokens, list[int]]:
        """The tokens, and how many of them lie wholly before each character offset."""
        tokens, lengths, ordered = array("i"), {}, sorted(cuts)
        for stretch in _split(encoder, text):
            inside = ordered[bisect_left(ordered, stretch.start) : bisect_left(ordered, stretch.end)]
            key = (namespace, encoder, stretch.text)
            encoded = self._recall(key)
            if encoded is None or (inside and encoded.ends is None):
                encoded = encoder.encode(stretch.text, with_ends=bool(inside))
                self._remember(key, encoded)
            del tokens[-1:]  # the bound that closed the last stretch opens this one
            for cut in inside:
                lengths[cut] = len(tokens) + bisect_right(encoded.ends or (), cut - stretch.start)
            tokens += encoded.tokens
        return tokens, [lengths.get(cut, len(tokens)) for cut in cuts]

    def not_remembered(self, namespace: Namespace, encoder: RawEncoder, text: str) -> str:
        """The parts of `text` that `encode` would have to tokenize."""
        new = (each for each in _split(encoder, text) if not self._recall((namespace, encoder, each.text)))
        return "".join(text[each.start : each.end] for each in new)

    def forget(self, tenant: str) -> None:
        with self._lock:
            for key in [key for key in self._oldest_first if key[0].tenant == tenant]:
                self._size_bytes -= _size_bytes(key, self._oldest_first.pop(key))

    def _recall(self, key: _Key) -> Encoded | None:
        with self._lock:
            if encoded := self._oldest_first.get(key):
                self._oldest_first.move_to_end(key)
            return encoded

    def _remember(self, key: _Key, encoded: Encoded) -> None:
        with self._lock:
            if old := self._oldest_first.pop(key, None):
                self._size_bytes -= _size_bytes(key, old)
            self._oldest_first[key] = encoded
            self._size_bytes += _size_bytes(key, encoded)
            while self._size_bytes > MAX_BYTES or len(self._oldest_first) > _MAX_ENTRIES:
                self._size_bytes -= _size_bytes(*self._oldest_first.popitem(last=False))


def _split(encoder: RawEncoder, text: str) -> Iterator[_Stretch]:
    start = 0
    bounds = (found for found in encoder.find_added(text) if found[0] in encoder.bounds)
    for bound in islice(bounds, _MAX_STRETCHES):
        yield _Stretch(start, bound.start(), text[start : bound.end()])
        start = bound.start()
    yield _Stretch(start, len(text), text[start:])


def _size_bytes(key: _Key, encoded: Encoded) -> int:
    return _ENTRY_BYTES + sys.getsizeof(key[2]) + 4 * (len(encoded.tokens) + len(encoded.ends or ()))
