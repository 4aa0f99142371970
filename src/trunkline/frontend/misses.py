"""Puts a miss into words: where it lies, and the text on both sides."""

import re
from typing import Any

from trunkline.frontend.prepare import Job
from trunkline.messages import EXCERPT_TOKENS, Miss
from trunkline.records import Tokens
from trunkline.text.tokenizer import Tokenizer

_LEAD_TOKENS = 24  # enough to reach back to the start of a word or a timestamp
_QUOTED_CHARS = 60
_AGREEING_WORDS = 4  # after so many, two texts count as back in step
_WORD = re.compile(r"\w+(?:[-:./]\w+)*|\s+|.", re.DOTALL)


def describe_miss(miss: Miss | None, job: Job, tokenizer: Tokenizer) -> dict[str, Any] | None:
    if miss is None:
        return None
    prompt = job.submit.prompt

    def at(position: int, news: str) -> str:
        return f"{job.place_of(position)}: {news}"

    opening = _quote(tokenizer.decode(prompt[miss.at_token : miss.at_token + EXCERPT_TOKENS]))
    lost = f"{miss.known_tokens - miss.at_token} tokens from {opening}"
    news = {
        "new": f"nothing cached begins with {opening}",
        "evicted": f"{lost} were cached, and have been evicted",
        "no_checkpoint": f"{lost} are cached, but this model can resume only at a checkpoint",
    }
    parts = [at(miss.at_token, news[miss.reason])] if miss.reason in news else []
    if miss.instead:
        now, before = _difference(tokenizer, prompt, miss.known_tokens, miss.instead)
        parts.append(at(miss.known_tokens, f"{_quote(now)} was {_quote(before)}"))
    detail = f"; then at token {miss.known_tokens}, ".join(parts)
    return {"reason": miss.reason, "at_token": miss.at_token, "detail": detail}


def _difference(tokenizer: Tokenizer, prompt: Tokens, position: int, instead: Tokens) -> tuple[str, str]:
    """Each side's whole words, from where they part to where they agree again."""
    lead = prompt[max(0, position - _LEAD_TOKENS) : position]
    sequel = prompt[position : position + EXCERPT_TOKENS]
    ours, theirs = (_WORD.findall(tokenizer.decode(lead + side)) for side in (sequel, instead))
    start = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if start is None:  # the same text in other tokens
        ours, theirs = ([tokenizer.decode([token]) for token in side[:4]] for side in (sequel, instead))
        return "|".join(ours), "|".join(theirs)
    ours, theirs = ours[start:], theirs[start:]
    our_end, their_end = _back_in_step(ours, theirs)
    if not (our_end and their_end):  # something was only put in or left out, so show what follows it
        our_end, their_end = our_end + _AGREEING_WORDS, their_end + _AGREEING_WORDS
    return "".join(ours[:our_end]), "".join(theirs[:their_end])


def _back_in_step(ours: list[str], theirs: list[str]) -> tuple[int, int]:
    starts = {tuple(theirs[n : n + _AGREEING_WORDS]): n for n in reversed(range(len(theirs)))}
    meetings = [
        (n, starts[run]) for n in range(len(ours)) if (run := tuple(ours[n : n + _AGREEING_WORDS])) in starts
    ]
    return min(meetings, key=sum, default=(len(ours), len(theirs)))


def _quote(text: str) -> str:
    return repr(text if len(text) <= _QUOTED_CHARS else text[:_QUOTED_CHARS] + "…")
