"""Turns what is found in a reply into its parts."""

import secrets

from trunkline.text.parsing.finder import ParsedCall
from trunkline.text.reply import PartKind, ReplyPart, ReplySyntax


class PartAssembler:
    """Decides on the white space around calls, and on calls in reasoning."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._parts: list[ReplyPart] = []
        self._space = ""  # at the end of the text so far, which is the template's if a call follows
        self._space_before_call: str | None = None  # while a call is the last thing found
        self._has_text = False
        self._ending_reasoning: list[
            str | ParsedCall
        ] = []  # calls, and white space, with no thought after them
        self._drafts: list[ParsedCall] = []  # the last calls that had more thought after them
        self._from_reasoning: list[tuple[str, str]] = []
        self.calls: list[ReplyPart] = []

    @property
    def is_full(self) -> bool:
        return bool(self.calls) and not self._syntax.parallel

    def take(self) -> list[ReplyPart]:
        parts, self._parts = self._parts, []
        return parts

    def reasoning(self, found: str | ParsedCall) -> None:
        if isinstance(found, ParsedCall) or (self._ending_reasoning and not found.strip()):
            self._ending_reasoning.append(found)
        else:
            self._leave_in_reasoning()
            self._add("reasoning", found)

    def reasoning_marker(self, text: str) -> None:
        self._add("reasoning", text)

    def answer(self, found: str | ParsedCall) -> None:
        if isinstance(found, ParsedCall):
            self._leave_in_reasoning()
            if (found.name, found.arguments) not in self._from_reasoning:
                self._add_call(found)
        elif not self._syntax.calls:
            self._add_text(found)
        elif words := found.rstrip():
            self._add_text(words)
            self._space = found[len(words) :]
        else:
            self._space += found

    def start_paragraph(self) -> None:
        if self._has_text and not self._space:
            self._space = "\n\n"

    def finish(self, *, is_cut: bool) -> None:
        """A model that has nothing to say after its reasoning meant the last calls that it wrote there."""
        self._call_from_reasoning()
        if not (self.calls or self._has_text or is_cut):
            for draft in self._drafts:
                self._add_call(draft)
        if not self.calls or self._space_before_call is None:
            self._add("text", self._space)

    def _add_text(self, text: str) -> None:
        self._call_from_reasoning()
        text, self._space = self._space + text, ""
        if self._space_before_call is not None:
            if not self._has_text:
                text = text.lstrip("\r\n")
            elif not text[0].isspace():
                text = self._space_before_call + text
        self._add("text", text)
        self._has_text, self._space_before_call = self._has_text or bool(text), None

    def _leave_in_reasoning(self) -> None:
        if held := self._ending_reasoning:
            self._drafts = [each for each in held if isinstance(each, ParsedCall)]
            self._add("reasoning", "".join(each if isinstance(each, str) else each.text for each in held))
            self._ending_reasoning = []

    def _call_from_reasoning(self) -> None:
        held, self._ending_reasoning = self._ending_reasoning, []
        for found in held:
            if isinstance(found, ParsedCall):
                self._from_reasoning.append((found.name, found.arguments))
                self._add_call(found)

    def _add_call(self, found: ParsedCall) -> None:
        self._space_before_call, self._space = self._space_before_call or self._space, ""
        if not self.is_full:
            call = ReplyPart("call", found.arguments, found.name, f"call_{secrets.token_hex(12)}")
            self._parts.append(call)
            self.calls.append(call)

    def _add(self, kind: PartKind, text: str) -> None:
        if text and not self.is_full:
            self._parts.append(ReplyPart(kind, text))
