"""Puts a miss into words: where it lies, and the text on both sides."""

import unicodedata
from typing import Any

import regex

from trunkline.frontend.prepare import PreparedRequest
from trunkline.messages import EXCERPT_TOKENS, Miss
from trunkline.records import Tokens
from trunkline.text.graphemes import (
    cut_characters,
    escape_stray_bytes,
    spell,
    split,
    whole_characters,
    without_broken_start,
)
from trunkline.text.tokenizer import Tokenizer

_QUOTED_CHARS = 60
_AGREEING_WORDS = 4  # after so many, two texts count as back in step
_WORD = regex.compile(r"(?:(?=\w)\X)+(?:[-:./](?:(?=\w)\X)+)*|\s+|\X")
# Controls, which include those that reorder text, and spaces that could pass for the plain one.
_UNPRINTABLE = regex.compile(r"(?! )[\p{Cc}\p{Z}\p{Grapheme_Cluster_Break=Control}]")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")


def describe_miss(miss: Miss | None, job: PreparedRequest, tokenizer: Tokenizer) -> dict[str, Any] | None:
    if miss is None:
        return None
    prompt = job.submit.prompt

    def at(position: int, news: str) -> str:
        return f"{job.place_of(position)}: {news}"

    opening = "" if miss.reason == "diverged" else _quote(_opening(tokenizer, prompt, miss.at_token))
    lost = f"{miss.known_tokens - miss.at_token} tokens from {opening}"
    news = {
        "new": f"nothing cached begins with {opening}",
        "evicted": f"{lost} were cached, and have been evicted",
        "no_checkpoint": f"{lost} are cached, but this model can resume only at a checkpoint",
    }
    parts = [at(miss.at_token, news[miss.reason])] if miss.reason in news else []
    if miss.instead:
        now, before = _difference(tokenizer, prompt, miss.known_tokens, miss.instead)
        parts.append(at(miss.known_tokens, _contrast(now, before)))
    detail = f"; then at token {miss.known_tokens}, ".join(parts)
    return {"reason": miss.reason, "at_token": miss.at_token, "detail": detail}


def _opening(tokenizer: Tokenizer, prompt: Tokens, position: int) -> str:
    end, horizon = position + EXCERPT_TOKENS, position + 2 * EXCERPT_TOKENS
    own, sequel = spell(tokenizer, prompt[position:end]), spell(tokenizer, prompt[end:horizon])
    lead = _lead(tokenizer, prompt, position)
    return "".join(cut_characters(lead, own, [sequel], goes_on=horizon < len(prompt))) + "…" * bool(sequel)


def _lead(tokenizer: Tokenizer, prompt: Tokens, position: int) -> bytes:
    """Enough to reach back to the start of a character, a word or a timestamp."""
    return without_broken_start(spell(tokenizer, prompt[max(0, position - EXCERPT_TOKENS) : position]))


def _difference(tokenizer: Tokenizer, prompt: Tokens, position: int, instead: Tokens) -> tuple[str, str]:
    """Each side's whole words, from where they diverge to where they agree again."""
    lead, sequel = _lead(tokenizer, prompt, position), prompt[position : position + EXCERPT_TOKENS]

    def words(side: Tokens) -> list[str]:
        characters = whole_characters(lead + spell(tokenizer, side), goes_on=len(side) == EXCERPT_TOKENS)
        if position > EXCERPT_TOKENS:  # the lead may begin inside a character
            characters[:1] = ["…"]
        return _WORD.findall("".join(characters))

    ours, theirs = words(sequel), words(instead)
    start = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if start is None and len(ours) != len(theirs) and not _same_bytes(tokenizer, sequel, instead):
        start = min(len(ours), len(theirs))  # one side ends inside the character at which they part
    if start is None:
        return _token_by_token(tokenizer, sequel), _token_by_token(tokenizer, instead)
    ours, theirs = ours[start:], theirs[start:]
    our_end, their_end = _back_in_step(ours, theirs)
    if not (our_end and their_end):  # something was only put in or left out, so show what follows it
        our_end, their_end = our_end + _AGREEING_WORDS, their_end + _AGREEING_WORDS
    return _near_the_parting(_up_to(our_end, ours, sequel), _up_to(their_end, theirs, instead))


def _up_to(end: int, words: list[str], side: Tokens) -> str:
    """The last of the words may be only the start of one, since a side has `EXCERPT_TOKENS` at most."""
    return "".join(words[:end]) + "…" * (end >= len(words) and len(side) == EXCERPT_TOKENS)


def _same_bytes(tokenizer: Tokenizer, ours: Tokens, theirs: Tokens) -> bool:
    """As far as both go."""
    return all(a == b for a, b in zip(spell(tokenizer, ours), spell(tokenizer, theirs), strict=False))


def _token_by_token(tokenizer: Tokenizer, tokens: Tokens) -> str:
    """For the same text in other tokens."""
    return "|".join(tokenizer.token_bytes(token).decode(errors="surrogateescape") for token in tokens[:4])


def _near_the_parting(ours: str, theirs: str) -> tuple[str, str]:
    """A word can be longer than a quote, as where a script has no spaces."""
    sides = split(ours), split(theirs)
    shared = next((n for n, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)))
    if (skipped := shared - _QUOTED_CHARS // 2) <= 0:
        return ours, theirs
    return "…" + "".join(sides[0][skipped:]), "…" + "".join(sides[1][skipped:])


def _back_in_step(ours: list[str], theirs: list[str]) -> tuple[int, int]:
    starts = {tuple(theirs[n : n + _AGREEING_WORDS]): n for n in reversed(range(len(theirs)))}
    meetings = [
        (n, starts[run]) for n in range(len(ours)) if (run := tuple(ours[n : n + _AGREEING_WORDS])) in starts
    ]
    return min(meetings, key=sum, default=(len(ours), len(theirs)))


def _contrast(now: str, before: str) -> str:
    """Quotes that would look the same are written in escapes."""
    quotes = _quote(now), _quote(before)
    words = " was ".join(quotes)
    looks = {unicodedata.normalize("NFC", _INVISIBLE.sub("", quote)) for quote in quotes}
    return words.encode("ascii", "backslashreplace").decode() if len(looks) == 1 else words


def _quote(text: str) -> str:
    """As `repr`, which would take joined emoji apart and escape characters newer than this Python."""
    characters = split(text)
    text = "".join(characters[:_QUOTED_CHARS]) + "…" * (len(characters) > _QUOTED_CHARS)
    mark = '"' if "'" in text and '"' not in text else "'"
    text = text.replace("\\", "\\\\").replace(mark, "\\" + mark)
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], escape_stray_bytes(text))
    return mark + text + mark
