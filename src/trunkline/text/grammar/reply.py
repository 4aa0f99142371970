"""The grammar of a reply that may reason freely, and then answers in a format or with calls."""

import re
from collections.abc import Collection

from trunkline.errors import RequestError
from trunkline.text.formats.description import CallFormat
from trunkline.text.formats.markers import PLACEHOLDER, Markers, fill
from trunkline.text.grammar.answers import AnswerFormat, write_answer
from trunkline.text.grammar.arguments import ArgumentGrammar
from trunkline.text.grammar.rules import ANYTHING, GrammarRules, either, quote
from trunkline.text.reply import ReplySyntax

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] ?|.')
_LINE_BREAKS = r"/\n{1,2}/?"


def write_grammar(
    syntax: ReplySyntax,
    field: str,
    answer: AnswerFormat | None,
    strict: Collection[str],
    *,
    must_call: bool,
) -> str:
    """Text is free unless there is an `answer` format or `must_call`. Only enforced tools get schemas."""
    writer = _ReplyGrammar(syntax, field, strict)
    try:
        if must_call:
            return writer.finish(writer.calls())
        return writer.finish(writer.text_or_calls() if answer is None else writer.answer_or_calls(answer))
    except RecursionError:
        raise RequestError(f"{field} has a schema that is nested too deeply", field) from None


class _ReplyGrammar:
    def __init__(self, syntax: ReplySyntax, field: str, strict: Collection[str]) -> None:
        self._syntax = syntax
        self._field = field
        self._strict = strict
        self._rules = GrammarRules(syntax.marker_tokens, field)
        self._form = form = syntax.reasoning
        self._beside_json = False
        # Optional markers are left out, since the parser would take some of them for the answer's own text.
        self._has_answer_markers = bool(
            form and form.answer_openers and not form.answers_only_after_reasoning
        )
        self._is_in_answer_markers = self._has_answer_markers and syntax.start == "answer"
        self._may_open_answer = self._has_answer_markers and syntax.start != "answer"

    def finish(self, answer: str) -> str:
        rules, form, start = self._rules, self._form, self._syntax.start
        if form is None or start == "answer":
            return rules.finish(answer)
        header = rules.marker(form.next_message)
        gap = quote(self._syntax.gap) if self._syntax.is_verbatim else _LINE_BREAKS
        thought = f"{rules.text_through(form.closer)} {gap} {header}"
        if start == "open":
            thought = f"({_LINE_BREAKS} {rules.marker(form.opener.rstrip())} {thought})?"
        return rules.finish(f"({header})? {'' if start == 'closed' else thought} ({answer})")

    def answer_or_calls(self, answer_format: AnswerFormat) -> str:
        rules, form = self._rules, self._form
        answer = write_answer(answer_format, rules)
        if form and self._may_open_answer:
            answer = f"({rules.marker(form.answer_openers[0])}) {answer}"
        if form and self._has_answer_markers and not form.next_message:
            answer += f" ({rules.marker(form.answer_closer)})?"
        self._beside_json = answer_format.kind == "schema"
        return either(answer, self.calls()) if self._syntax.calls else answer

    def text_or_calls(self) -> str:
        rules, form, calls = self._rules, self._form, self._syntax.calls
        assert calls is not None
        if form and self._has_answer_markers:
            written = self._calls(calls)
            openers = [rules.marker(each) for each in form.answer_openers if not PLACEHOLDER.search(each)]
            next_calls = f"({rules.marker(form.next_message)} {written})?"
            text = either(f"{rules.text_through(form.answer_closer)} {next_calls}", ANYTHING)
            return either(f"{either(*openers)} {text}", written) if self._may_open_answer else text
        if not calls.opener:
            heads = (fill("".join(head), name=name) for head in calls.heads for name in self._syntax.schemas)
            text = rules.terminal(rf"{ANYTHING} & ~(/\s*/ {either(*map(quote, heads))} {ANYTHING})")
            return either(self._calls(calls), text)
        return either(f"{rules.text_through(calls.opener)} {self._calls(calls, after_opener=True)}", ANYTHING)

    def calls(self) -> str:
        form, calls = self._form, self._syntax.calls
        assert calls is not None
        closer = form.answer_closer + form.next_message if form and self._is_in_answer_markers else ""
        return f"{self._rules.marker(closer) if closer else ''} {self._calls(calls)}"

    def _calls(self, form: CallFormat, *, after_opener: bool = False) -> str:
        rules = self._rules
        arguments = {name: self._arguments(form, name) for name in self._syntax.schemas}

        def one(before: Markers, written: str = "") -> str:
            heads = ["".join([*before, *head]) for head in form.heads]
            heads = [head.lstrip().removeprefix(written) if written else head for head in heads]
            named = (
                f"{either(*(self._head(fill(head, name=name)) for head in heads))} {each}"
                for name, each in arguments.items()
            )
            return f"{rules.rule(either(*named))} {rules.marker(''.join(form.tail))}"

        first = one(form.opening, form.opener if after_opener else "")
        has_others = self._syntax.parallel and form.between is not None
        others = f"({one((form.between or '',))})*" if has_others else ""
        return rules.rule(f"{first} {others} {rules.marker(''.join(form.closing))}")

    def _head(self, head: str) -> str:
        """The lexer never backtracks, so a call that begins like a JSON answer must use the same lexemes."""
        pieces = _JSON_LEXEME.findall(head) if self._beside_json and head.startswith("{") else [head]
        return " ".join(map(self._rules.marker, pieces))

    def _arguments(self, form: CallFormat, name: str) -> str:
        root = self._syntax.schemas[name].root if name in self._syntax.enforced else _ANY_ARGUMENTS
        grammar = ArgumentGrammar(self._rules, form.arguments, root, self._field, strict=name in self._strict)
        return self._rules.rule(grammar.write())
