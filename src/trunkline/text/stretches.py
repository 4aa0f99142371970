"""Remembers how the stretches between special tokens were tokenized, so that a turn costs only its news.

The `tokenizers` library cuts a text at its added tokens before it does anything else, and treats each part
alone. A part can tell only which tokens bound it (they may swallow its whitespace) and whether it opens the
text. So a stretch that is tokenized together with both of its bounds gets the ids that it has in the whole.
"""

import re
import sys
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from os.path import commonprefix
from typing import NamedTuple

import tokenizers

from trunkline.records import Namespace, Tokens

MAX_BYTES = 2**27
_ENTRY_BYTES = 512  # a key, a record and two arrays, without their contents
_MAX_STRETCHES = 2**14  # in one text; whatever follows is the last


class _Stretch(NamedTuple):
    """From the start of one bound to the start of the next."""

    start: int
    end: int
    text: str  # with the next bound, if there is one


class _Encoded(NamedTuple):
    tokens: Tokens
    ends: Sequence[int] | None  # each token's end in the text, if a cut has needed that
    size_bytes: int


class Stretches:
    """Safe from any thread. A namespace gains nothing from another's texts, not even time."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        # Added tokens that are no bounds must be found too, since they can overlap one and so undo it.
        added = [entry for entry in backend.get_added_tokens_decoder().values() if not entry.normalized]
        self._added = re.compile(_longest_of(sorted(entry.content for entry in added)))
        self.bounds = frozenset(
            entry.content
            for entry in added
            if entry.special and not entry.single_word and entry.content == entry.content.strip()
        )
        self._lock = threading.Lock()
        self._oldest_first: OrderedDict[tuple[Namespace, str], _Encoded] = OrderedDict()
        self._size_bytes = 0

    def encode(self, namespace: Namespace, text: str, cuts: Sequence[int]) -> tuple[Tokens, list[int]]:
        """The tokens, and how many of them lie wholly before each character offset."""
        tokens, lengths, ordered = array("i"), {}, sorted(cuts)
        for stretch in self._split(text):
            inside = ordered[bisect_left(ordered, stretch.start) : bisect_left(ordered, stretch.end)]
            key = (namespace, stretch.text)
            encoded = self._recall(key)
            if encoded is None or (inside and encoded.ends is None):
                encoded = self._tokenize(stretch.text, with_ends=bool(inside))
                self._remember(key, encoded)
            del tokens[-1:]  # the bound that closed the last stretch opens this one
            for cut in inside:
                lengths[cut] = len(tokens) + bisect_right(encoded.ends or (), cut - stretch.start)
            tokens += encoded.tokens
        return tokens, [lengths.get(cut, len(tokens)) for cut in cuts]

    def not_remembered(self, namespace: Namespace, text: str) -> str:
        """The parts of `text` that `encode` would have to tokenize."""
        new = (each for each in self._split(text) if not self._recall((namespace, each.text)))
        return "".join(text[each.start : each.end] for each in new)

    def forget(self, tenant: str) -> None:
        with self._lock:
            for key in [key for key in self._oldest_first if key[0].tenant == tenant]:
                self._size_bytes -= self._oldest_first.pop(key).size_bytes

    def _split(self, text: str) -> Iterator[_Stretch]:
        start = 0
        bounds = (found for found in self._added.finditer(text) if found[0] in self.bounds)
        for bound in islice(bounds, _MAX_STRETCHES):
            yield _Stretch(start, bound.start(), text[start : bound.end()])
            start = bound.start()
        yield _Stretch(start, len(text), text[start:])

    def _tokenize(self, text: str, *, with_ends: bool) -> _Encoded:
        # Only the batch calls release the interpreter lock. A batch of many would take the model's cores.
        encode = self._backend.encode_batch if with_ends else self._backend.encode_batch_fast
        (encoding,) = encode([text], add_special_tokens=False)
        ends = array("i", [end for _, end in encoding.offsets]) if with_ends else None
        size_bytes = _ENTRY_BYTES + sys.getsizeof(text) + len(encoding) * (8 if with_ends else 4)
        return _Encoded(array("i", encoding.ids), ends, size_bytes)

    def _recall(self, key: tuple[Namespace, str]) -> _Encoded | None:
        with self._lock:
            if encoded := self._oldest_first.get(key):
                self._oldest_first.move_to_end(key)
            return encoded

    def _remember(self, key: tuple[Namespace, str], encoded: _Encoded) -> None:
        with self._lock:
            if old := self._oldest_first.pop(key, None):
                self._size_bytes -= old.size_bytes
            self._oldest_first[key] = encoded
            self._size_bytes += encoded.size_bytes
            while self._size_bytes > MAX_BYTES:
                self._size_bytes -= self._oldest_first.popitem(last=False)[1].size_bytes


def _longest_of(words: list[str]) -> str:
    """A pattern for sorted words, shaped as a trie: a flat list of thousands would be tried at every `<`."""
    stem = commonprefix(words)  # noqa: RUF071
    rests = [word[len(stem) :] for word in words]
    branches = [_longest_of(list(alike)) for first, alike in groupby(rests, lambda rest: rest[:1]) if first]
    return re.escape(stem) + (f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else "")
