"""Assembles the text and calls that the parser finds into a reply's parts."""

import secrets

from trunkline.text.parsing.finder import ParsedCall
from trunkline.text.reply import PartKind, ReplyPart, ReplySyntax


class PartAssembler:
    """Decides what happens to the white space around calls, and to calls written inside reasoning."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._parts: list[ReplyPart] = []
        self._space = ""  # trailing white space, which is dropped if a call follows
        self._space_before_call: str | None = None  # while a call is the last thing found
        self._has_text = False
        self._reasoning_tail: list[str | ParsedCall] = []  # calls with no reasoning after them yet
        self._superseded_calls: list[ParsedCall] = []  # the last calls that more reasoning followed
        self._from_reasoning: list[tuple[str, str]] = []
        self.calls: list[ReplyPart] = []

    @property
    def is_full(self) -> bool:
        return bool(self.calls) and not self._syntax.parallel

    def take(self) -> list[ReplyPart]:
        parts, self._parts = self._parts, []
        return parts

    def reasoning(self, found: str | ParsedCall) -> None:
        if isinstance(found, ParsedCall) or (self._reasoning_tail and not found.strip()):
            self._reasoning_tail.append(found)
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
        elif trimmed := found.rstrip():
            self._add_text(trimmed)
            self._space = found[len(trimmed) :]
        else:
            self._space += found

    def start_paragraph(self) -> None:
        if self._has_text and not self._space:
            self._space = "\n\n"

    def finish(self, *, is_cut: bool) -> None:
        """If a model says nothing after its reasoning, the last calls that it wrote there are its answer."""
        self._call_from_reasoning()
        if not (self.calls or self._has_text or is_cut):
            for call in self._superseded_calls:
                self._add_call(call)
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
        if held := self._reasoning_tail:
            self._superseded_calls = [each for each in held if isinstance(each, ParsedCall)]
            self._add("reasoning", "".join(each if isinstance(each, str) else each.text for each in held))
            self._reasoning_tail = []

    def _call_from_reasoning(self) -> None:
        held, self._reasoning_tail = self._reasoning_tail, []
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
