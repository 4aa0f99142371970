"""Shows a chat. Only the answers go to stdout, so that they can be piped."""

import re
import sys
from typing import TextIO

import typer

from trunkline.records import CACHE_SOURCES
from trunkline.terminal.interface import Summary, Words

# Controls but for tabs and newlines, the marks that reorder text, and lone surrogates. Each is one
# character, so it does not matter where a stream's pieces are cut.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey instead of showing."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


class Screen:
    def __init__(self) -> None:
        self._open_line: TextIO | None = None  # the stream whose last line has no end yet
        self._is_reasoning = False

    def show(self, words: Words) -> None:
        if words.reasoning:
            if not self._is_reasoning:
                self.note("[reasoning]")
                self._is_reasoning = True
            self._write(words.reasoning, sys.stderr, dim=True)
        if words.text:
            if self._is_reasoning:
                self.note("[answer]")
            self._write(words.text, sys.stdout)

    def note(self, text: str) -> None:
        self.end_line()
        self._write(f"{text}\n", sys.stderr, dim=True)

    def error(self, text: str) -> None:
        self.end_line()
        self._write(f"error: {text}\n", sys.stderr)

    def end_line(self) -> None:
        self._is_reasoning = False
        if self._open_line:
            self._write("\n", self._open_line)

    def _write(self, text: str, stream: TextIO, *, dim: bool = False) -> None:
        text = printable(text).encode(stream.encoding, "replace").decode(stream.encoding)
        stream.write(typer.style(text, dim=True) if dim and stream.isatty() else text)
        stream.flush()
        self._open_line = None if text.endswith("\n") else stream


def describe_turn(summary: Summary, first_token_seconds: float, decode_seconds: float) -> str:
    """A line of figures, and one each for a miss, a truncation and a reply that was cut short."""
    figures = [_describe_reuse(summary), f"first token in {first_token_seconds:.2f} s"]
    if summary.output_tokens > 1 and decode_seconds:
        speed = (summary.output_tokens - 1) / decode_seconds
        figures.append(f"{summary.output_tokens} tokens at {speed:.1f} tokens/s")
    lines = ["; ".join(figures)]
    if isinstance(miss := summary.cache.get("miss"), dict):
        lines.append(f"miss at token {miss.get('at_token')} ({miss.get('reason')}): {miss.get('detail')}")
    if left_out := summary.cache.get("truncated_messages"):
        lines.append(f"{left_out} of the oldest messages did not fit in the context")
    if summary.finish_reason == "length":
        lines.append("the reply was cut short by the token limit or the context")
    return "\n".join(f"[{line}]" for line in lines)


def _describe_reuse(summary: Summary) -> str:
    if summary.cached_tokens is None:
        return "the server does not say what it cached"
    sources = ", ".join(f"{count} {name}" for name in CACHE_SOURCES if (count := summary.cache.get(name)))
    reuse = f"{summary.cached_tokens} of {summary.prompt_tokens} prompt tokens cached"
    return f"{reuse} ({sources})" if sources else reuse
