"""Finds any of thousands of strings, such as a vocabulary's added tokens, in a text."""

import re
from collections.abc import Collection, Iterator
from itertools import groupby
from os.path import commonprefix

_SLICE_CHARS = 2**17  # a search holds the GIL until it ends


class StringFinder:
    def __init__(self, words: Collection[str]) -> None:
        self._pattern = re.compile(_trie_pattern(sorted(words)))
        self._longest = max(map(len, words), default=0)

    def find(self, text: str) -> Iterator[re.Match[str]]:
        """Yields matches from left to right: the longest at each position, without overlaps."""
        start = 0
        while self._longest and start < len(text):
            stop = start + _SLICE_CHARS
            for found in self._pattern.finditer(text, start, stop + self._longest):
                if found.start() >= stop:
                    break
                yield found
                start = found.end()
            start = max(start, stop)


def _trie_pattern(words: list[str]) -> str:
    """A pattern for sorted words, shaped as a trie: a flat list of thousands would be tried at every `<`."""
    stem = commonprefix(words)  # noqa: RUF071
    rests = [word[len(stem) :] for word in words]
    branches = [_trie_pattern(list(alike)) for first, alike in groupby(rests, lambda rest: rest[:1]) if first]
    return re.escape(stem) + (f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else "")
