"""Splits a reply into reasoning, text and tool calls as it arrives, however it is cut into chunks."""

from collections.abc import Callable
from functools import cache

from trunkline.text.formats.description import CallFormat, ReasoningFormat, Tags
from trunkline.text.formats.markers import GAP, Markers, any_of
from trunkline.text.parsing.assembler import PartAssembler
from trunkline.text.parsing.cursor import Cursor, Parsing, Pattern
from trunkline.text.parsing.finder import CallFinder, ParsedCall, call_patterns
from trunkline.text.parsing.tags import tag_patterns
from trunkline.text.reply import ReplyPart, ReplySyntax

_NO_REASONING = ReasoningFormat("", "")
# White space after a marker belongs to the template, except for the first line's indentation.
_LEADING_GAP = Pattern(r"(?:[ \t\r]{0,8}\n){1,8}|(?P<space> )\S")


class _ReasoningPatterns:
    def __init__(self, form: ReasoningFormat, call_ends: Markers) -> None:
        opener, closer, ends = any_of([form.opener]), any_of([form.closer]), any_of([*form.ends, *call_ends])
        self.header = Pattern(GAP + any_of([form.next_message]))
        self.opener = Pattern(GAP + opener)
        self.stray_closer = Pattern(GAP + closer)
        self.answer_opener = Pattern(GAP + any_of(form.answer_openers))
        # The next message ends this one, even if its closer is missing.
        closer_or_header = any_of([form.closer, form.next_message])
        self.reasoning_end = Pattern(rf"\n{{0,8}}(?P<closer>{closer_or_header})|{ends}")
        self.marked_end = Pattern(f"(?P<closer>{any_of([form.answer_closer, form.next_message])})|{ends}")
        self.end = Pattern(f"(?P<closer>(?!))|{ends}")


_patterns_of = cache(_ReasoningPatterns)
_pattern_of_gap = cache(Pattern)  # line breaks need no escaping


@cache
def compile_patterns(reasoning: ReasoningFormat | None, calls: CallFormat | None) -> None:
    """Call this on a worker thread. Otherwise the first parser compiles them, while other streams wait."""
    _patterns_of(reasoning or _NO_REASONING, calls.ends if calls else ())
    if calls:
        call_patterns(calls)
        if isinstance(calls.arguments, Tags):
            tag_patterns(calls, calls.arguments)


class ReplyParser:
    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._cursor = Cursor()
        self._steps = self._read() if syntax.reasoning or syntax.calls else None
        self._assembler = PartAssembler(syntax)
        self._finder: CallFinder | None = None
        self._has_ended = False
        self.is_thinking = False

    @property
    def is_in_call(self) -> bool:
        return self._finder is not None and self._finder.is_in_call

    @property
    def done(self) -> bool:
        """True after a marker that ends the reply, or after the only call that is allowed."""
        return self._has_ended or self._assembler.is_full

    def add(self, text: str) -> list[ReplyPart]:
        if self._steps is None:
            return [ReplyPart("text", text)] if text else []
        self._cursor.feed(text)
        next(self._steps, None)
        return self._assembler.take()

    def finish(self, *, is_cut: bool) -> list[ReplyPart]:
        """`is_cut` says that a limit or a stop string ended the reply, and not the model."""
        self._cursor.close(is_cut=is_cut)
        return self.add("")

    def _read(self) -> Parsing[None]:
        syntax, cursor = self._syntax, self._cursor
        form = syntax.reasoning or _NO_REASONING
        patterns = _patterns_of(form, syntax.calls.ends if syntax.calls else ())
        is_first, has_reasoned, goes_on = True, False, True
        while goes_on:
            is_marked = False
            if is_first and syntax.start == "answer":
                is_marked = bool(form.answer_closer) and not form.answers_only_after_reasoning
            elif not syntax.is_verbatim or form.answer_openers or (is_first and syntax.start != "closed"):
                yield from cursor.skip(patterns.header)
                is_opened = yield from cursor.skip(patterns.opener)
                if is_opened or (is_first and syntax.start == "reasoning"):
                    goes_on = yield from self._read_reasoning(patterns, "" if is_opened else form.opener)
                    is_first, has_reasoned = False, True
                    continue
                if not syntax.is_verbatim and (yield from cursor.skip(patterns.stray_closer)):
                    yield from self._skip_gap()
                    continue
                may_be_marked = has_reasoned or not form.answers_only_after_reasoning
                if may_be_marked and (yield from cursor.skip(patterns.answer_opener)):
                    is_marked = True
                    self._assembler.start_paragraph()
                cursor.release()
            end = patterns.marked_end if is_marked or form.next_message else patterns.end
            is_unconstrained = is_marked and not form.answers_only_after_reasoning
            goes_on = yield from self._read_section(
                end, self._assembler.answer, is_unconstrained=is_unconstrained
            )
            is_first = False
        self._assembler.finish(is_cut=cursor.is_cut)
        self._has_ended = True

    def _read_reasoning(self, patterns: _ReasoningPatterns, unwritten_opener: str) -> Parsing[bool]:
        syntax, cursor = self._syntax, self._cursor
        self.is_thinking = True
        yield from self._skip_gap()
        opening = cursor.release()
        if not syntax.separate_reasoning:
            gap = "\n" * (unwritten_opener == "<think>" and not opening)  # as such templates write it
            self._assembler.reasoning_marker(unwritten_opener + gap + opening)
        goes_on = yield from self._read_section(
            patterns.reasoning_end, self._assembler.reasoning, is_unconstrained=True
        )
        self.is_thinking = False
        if goes_on:
            yield from cursor.skip(_pattern_of_gap(syntax.gap)) if syntax.is_verbatim else self._skip_gap()
            closing = cursor.release()
            if not syntax.separate_reasoning:
                self._assembler.reasoning_marker(closing)
        return goes_on

    def _read_section(
        self, end: Pattern, emit: Callable[[str | ParsedCall], None], *, is_unconstrained: bool
    ) -> Parsing[bool]:
        """Reads up to and including `end`. Returns whether the reply goes on after it."""
        cursor, syntax, schemas = self._cursor, self._syntax, self._syntax.schemas
        if is_unconstrained and syntax.reasoning and syntax.reasoning.next_message:
            schemas = {}  # a call is a message of its own
        elif is_unconstrained:
            schemas = {name: schema for name, schema in schemas.items() if name not in syntax.enforced}
        if syntax.calls and schemas:
            inner = Cursor()
            self._finder = CallFinder(inner, syntax.calls, schemas, syntax.enforced, emit)
            finding = self._finder.run()

            def feed(text: str) -> None:
                inner.feed(text)
                next(finding, None)

            found = yield from cursor.until(end, feed)
            inner.close(is_cut=cursor.is_cut and not found)
            feed("")
        else:
            found = yield from cursor.until(end, emit)
        if found:
            cursor.take(len(found[0]))
        return bool(found and found["closer"])

    def _skip_gap(self) -> Parsing[None]:
        if gap := (yield from self._cursor.peek(_LEADING_GAP)):
            self._cursor.take(len(gap["space"] or gap[0]))
