"""Reads messages from a terminal, with line editing, or from a pipe."""

import io
import sys

from trunkline.errors import TrunklineError

FENCE = '"""'


class Keyboard:
    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        if not self.is_interactive:
            # As editors save a file: perhaps with a byte-order mark and CRLF.
            self._pipe = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")
        elif sys.stdout.isatty():
            import readline  # which gives `input` its editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message

    def read_line(self, prompt: str = ">>> ") -> str:
        """Raises `EOFError` at Ctrl-D, or at the end of a pipe."""
        try:
            return self._read_typed(prompt) if self.is_interactive else self._read_piped()
        except UnicodeDecodeError:
            raise TrunklineError("the input is not UTF-8 text") from None

    def read_block(self, first_line: str) -> str:
        """The text from the fence that `first_line` starts with, to the one that ends a line."""
        lines = [first_line.lstrip().removeprefix(FENCE)]
        try:
            while not lines[-1].rstrip().endswith(FENCE):
                lines.append(self.read_line("... "))
        except EOFError:
            if self.is_interactive:
                raise
            raise TrunklineError(f"the input ends inside a message that {FENCE} opened") from None
        return "\n".join(lines).rstrip().removesuffix(FENCE).strip("\n")

    def _read_typed(self, prompt: str) -> str:
        if sys.stdout.isatty():
            return input(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the replies
        return input()

    def _read_piped(self) -> str:
        if not (line := self._pipe.readline()):
            raise EOFError
        return line.removesuffix("\n")
