"""Turns a run of tokens into readable text without cutting a character in half, for excerpts of prompts.

A character here is a grapheme cluster: a letter with its marks, a flag, a joined emoji. A token boundary may
fall anywhere inside one. A byte that belongs to no character is kept as a surrogate.
"""

import codecs
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import regex

from trunkline.records import Tokens
from trunkline.text.tokenizer import Tokenizer

_CHARACTER = regex.compile(r"\X")
_UNFINISHED_EMOJI = regex.compile(r"\p{Extended_Pictographic}.*\u200d|\p{RI}")
# A flag is two letters. If a run of flags has lost its start, only its end shows how they pair up.
_FLAGS_CUT_IN_HALF = regex.compile(r"\p{RI}(?:\p{RI}{2})+\P{RI}")
_STRAY_BYTE = regex.compile("[\udc80-\udcff]")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_LOOK_AHEAD_TOKENS = 4  # enough for one code point, which shows whether the character before it has ended
_MARKUP = "\x1e"  # stands for a special token. Nothing combines with a control character.


def spell(tokenizer: Tokenizer, tokens: Sequence[int]) -> bytes:
    return b"".join(map(tokenizer.token_bytes, tokens))


def split(text: str) -> list[str]:
    return list(text) if text.isascii() and "\r" not in text else _CHARACTER.findall(text)


def whole_characters(data: bytes, *, goes_on: bool) -> list[str]:
    """Leaves out the last character if it is unfinished, or may be because the text `goes_on`."""
    text, _ = codecs.utf_8_decode(data, "surrogateescape", False)
    characters = [text[0], *split(text[1:])] if _FLAGS_CUT_IN_HALF.match(text) else split(text)
    if characters and (goes_on or _UNFINISHED_EMOJI.fullmatch(characters[-1])):
        characters.pop()
    return characters


def without_broken_start(data: bytes) -> bytes:
    return data.lstrip(_CONTINUATION_BYTES)


def escape_stray_bytes(text: str) -> str:
    """Writes bytes that belong to no character as Python does: `\\xe2`."""
    return _STRAY_BYTE.sub(lambda stray: f"\\x{ord(stray[0]) & 0xFF:02x}", text)


def cut_characters(lead: bytes, own: bytes, sequels: Sequence[bytes] = (), *, goes_on: bool) -> list[str]:
    """Returns the characters that end within `own`. `lead` precedes it, and any of `sequels` may follow."""
    lead = without_broken_start(lead)
    candidates = []
    for sequel in sequels or [b""]:
        characters = whole_characters(lead + own + sequel, goes_on=goes_on)
        ends = _byte_ends(characters)
        candidates.append(characters[bisect_right(ends, len(lead)) : bisect_right(ends, len(lead + own))])
    return max(candidates, key=len)


def _byte_ends(characters: list[str]) -> list[int]:
    if "".join(characters).isascii():
        return list(accumulate(map(len, characters)))
    return list(accumulate(len(character.encode(errors="surrogateescape")) for character in characters))


def excerpt(
    tokenizer: Tokenizer, before: Tokens, tokens: Tokens, sequels: Sequence[Tokens] = (), *, goes_on: bool
) -> str:
    """Returns the text of `tokens`, with a dot in place of each run of special tokens."""

    def to_bytes(run: Tokens) -> bytes:
        special = tokenizer.special_tokens
        return b"".join(
            _MARKUP.encode() if token in special else tokenizer.token_bytes(token) for token in run
        )

    if goes_on:
        tokens, sequels = tokens[:-_LOOK_AHEAD_TOKENS], [tokens[-_LOOK_AHEAD_TOKENS:]]
    after = [to_bytes(sequel) for sequel in sequels]
    text = "".join(cut_characters(to_bytes(before), to_bytes(tokens), after, goes_on=goes_on))
    words = " · ".join(filter(None, (part.strip() for part in text.split(_MARKUP))))
    return escape_stray_bytes(words) + "…" * goes_on
