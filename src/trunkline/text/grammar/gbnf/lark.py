"""Writes a GBNF grammar in llguidance's Lark syntax."""

from collections.abc import Callable, Mapping

from trunkline.text.grammar.gbnf.lexemes import Lexemes
from trunkline.text.grammar.gbnf.syntax import (
    Alternatives,
    Characters,
    Concatenation,
    FindToken,
    Node,
    Reference,
    Repetition,
    Token,
    parse_rules,
)
from trunkline.text.grammar.rules import GrammarRules, quote


def translate_gbnf(text: str, find_token: FindToken, field: str) -> str:
    """Raises `GbnfError` if `text` is not valid."""
    return _Writer(parse_rules(text, find_token), field).write()


class _Writer:
    """Every group gets a name of its own, since llguidance limits how deeply parentheses may nest."""

    def __init__(self, rules: Mapping[str, Node], field: str) -> None:
        self._rules = rules
        self._lexemes = Lexemes(rules)
        self._lark = GrammarRules({}, field)
        self._rule_names: dict[str, str] = {}
        self._terminal_names: dict[str, str] = {}

    def write(self) -> str:
        return self._lark.finish(self._for_parser(Reference("root")))

    def _for_parser(self, node: Node) -> str:
        if node in self._lexemes:
            return self._for_lexer(node)
        if not isinstance(node, Reference):
            return self._lark.rule(_expression(node, self._for_parser))
        if node.name not in self._rule_names:
            name = self._rule_names[node.name] = self._lark.new_name()  # first, since the rule may use it
            self._lark.define(name, self._for_parser(self._rules[node.name]))
        return self._rule_names[node.name]

    def _for_lexer(self, node: Node) -> str:
        if (text := _only_text(node)) is not None:
            return quote(text)
        if not isinstance(node, Reference):
            return self._lark.terminal(_expression(node, self._for_lexer))
        if node.name not in self._terminal_names:
            self._terminal_names[node.name] = self._for_lexer(self._rules[node.name])
        return self._terminal_names[node.name]


def _expression(
    node: Characters | Token | Concatenation | Alternatives | Repetition, write: Callable[[Node], str]
) -> str:
    match node:
        case Characters(ranges):
            return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges) + "]/"
        case Token(ids):
            return f"<[{ids}]>"
        case Concatenation(parts):
            return " ".join(map(write, parts)) or '""'
        case Alternatives(parts):
            return " | ".join(map(write, parts))
        case Repetition(part, fewest, most):
            return f"{write(part)}{{{fewest},{most or ''}}}"


def _only_text(node: Node) -> str | None:
    """The text of a literal, and None for any other node."""
    codes = []
    for part in node.parts if isinstance(node, Concatenation) else [node]:
        match part:
            case Characters([(low, high)]) if low == high:
                codes.append(low)
            case _:
                return None
    return "".join(map(chr, codes))
