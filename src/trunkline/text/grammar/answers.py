"""What a request asks of its answer: to fit a JSON schema, a regex, a list of choices or a grammar."""

import re
from typing import Any, Literal, NamedTuple, TypeAlias

from llguidance import regex_to_lark

from trunkline.errors import RequestError
from trunkline.text.grammar.gbnf.lark import translate_gbnf
from trunkline.text.grammar.gbnf.syntax import FindToken, GbnfError
from trunkline.text.grammar.keywords import standalone
from trunkline.text.grammar.rules import GrammarRules, either, quote

AnswerKind: TypeAlias = Literal["schema", "regex", "choices", "grammar"]

# After any comments comes a directive, or a rule with a single colon.
_LARK_START = re.compile(r"(?:\s+|(?:#|//).*)*+(?:%|[?!]?[\w.-]++(?:\[.*?\])?\s*:(?!:?=))")


class AnswerFormat(NamedTuple):
    kind: AnswerKind
    value: Any
    field: str  # as the request named it, for errors


def in_lark(grammar: str, find_token: FindToken, field: str) -> str:
    """Takes a grammar in GBNF or in Lark, as vLLM does."""
    grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    if _LARK_START.match(grammar):
        return grammar
    try:
        return translate_gbnf(grammar, find_token, field)
    except GbnfError as error:
        raise RequestError(f"{field} is not valid GBNF: {error}", field) from None
    except RecursionError:
        raise RequestError(f"{field} has rules or groups that are nested too deeply", field) from None


def write_answer(answer: AnswerFormat, rules: GrammarRules) -> str:
    """A grammar must be `in_lark` by now."""
    kind, value, field = answer
    if kind == "schema":
        return rules.json(standalone(value, value, field, strict=True))
    if kind == "choices":
        return rules.terminal(either(*map(quote, value)))
    rules.may_expand = True
    if kind == "regex":
        if value.replace("\\\\", "").endswith("\\"):  # the library would take it for an escaped one
            raise RequestError(f"{field} ends in a lone backslash", field)
        return rules.terminal(
            f"/{regex_to_lark(value, 'dw')}/"
        )  # \d and \w are ASCII, as in a schema's pattern
    return rules.rule(f"%lark {{\n{value}\n}}")
