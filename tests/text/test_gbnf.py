"""A GBNF grammar allows exactly the texts that it describes."""

import itertools
import re
from random import Random

import pytest
from llguidance import LLMatcher, LLTokenizer

from trunkline.errors import RequestError
from trunkline.text.grammar.answers import in_lark
from trunkline.text.grammar.gbnf import lexemes

BYTES = LLTokenizer("byte")
LETTERS = "abéè"  # the last two share their first byte
TEXTS = ["".join(each) for length in range(5) for each in itertools.product(LETTERS, repeat=length)]
RULES = ("root", "other", "third-rule")
LIST = r"""
# Lists of words, which may nest.
root ::= "[" space (item ("," space item)*)? "]" space
item ::= root | word space    # as in JSON
word ::= "'" ([^'\\] | "\\" .)* "'"
space ::= | " " | "\n" [ \t]{0,20}
"""


def translate(grammar):
    return in_lark(grammar, {"<think>": 7}.get, "grammar")


def allowed(grammar, texts):
    compiled = LLMatcher(BYTES, f"start: %lark {{\n{translate(grammar)}\n}}", log_level=0)
    assert not compiled.is_error(), compiled.get_error()

    def allows(tokens):
        matcher = compiled.deep_copy()
        return all(matcher.try_consume_tokens([token]) for token in tokens) and matcher.is_accepting()

    return {text for text in texts if allows(text.encode())}


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= len(TEXTS[-1])}


def repeated(texts, fewest, most):
    powers = itertools.accumulate([texts] * most, joined, initial={""})
    return set().union(*list(powers)[fewest:])


def random_expression(random, depth):
    """Its GBNF, and a function from the short texts of each rule to its own."""
    kind = random.choice(
        ["text", "class", "rule"] + ["sequence", "sequence", "or", "repeat"] * 2 * bool(depth)
    )
    if kind == "text":
        text = "".join(random.choices(LETTERS, [4, 4, 1, 1], k=random.randrange(4)))
        return f'"{text}"', lambda _: {text}
    if kind == "class":
        source, texts = random.choice([("[ab]", "ab"), ("[^a]", "béè"), (".", LETTERS), ("[b-è]", "bè")])
        return source, lambda _: set(texts)
    if kind == "rule":
        name = random.choice(RULES)
        return name, lambda known: known[name]
    (left, first), (right, second) = (random_expression(random, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"({left} {right})", lambda known: joined(first(known), second(known))
    if kind == "or":
        return f"({left} | {right})", lambda known: first(known) | second(known)
    counts = {
        "*": (0, 4),
        "+": (1, 4),
        "?": (0, 1),
        "{2}": (2, 2),
        "{1,2}": (1, 2),
        "{2,}": (2, 4),
        "{0}": (0, 0),
    }
    suffix = random.choice(list(counts))
    return left + suffix, lambda known: repeated(first(known), *counts[suffix])


@pytest.mark.parametrize("max_work", [lexemes._MAX_WORK, 0], ids=["large lexemes", "too large to analyse"])
def test_random_grammars_allow_what_their_rules_derive(monkeypatch, max_work):
    monkeypatch.setattr(lexemes, "_MAX_WORK", max_work)
    compared = 0
    for seed in range(150 if max_work else 30):
        random = Random(seed)
        rules = {name: random_expression(random, 3) for name in RULES}
        known, before = {name: set() for name in RULES}, None
        while known != before:
            known, before = {name: derive(known) for name, (_, derive) in rules.items()}, known
        if known["root"]:
            grammar = "\n".join(f"{name} ::= {source}" for name, (source, _) in rules.items())
            assert allowed(grammar, TEXTS) == known["root"], grammar
            compared += 1
    assert compared > 15


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= digits "0" root?\ndigits ::= [0-9]+', "120", "12"),
        (r'root ::= "\u00e9\x7f\U0001F600\t\"\\\x00"', 'é\x7f😀\t"\\\0', "é"),
        (r"root ::= [-a&&b~~\]\-^[/+-]+", "-&~]^[/+", ","),
        (r"root ::= [^\uD800-\uDFFF\n] .", "😀\n", "\nx"),
        ('root ::= "#a\nb" # no "text"\n  | "c"', "#a\nb", "#a"),
        ('root ::= start Start\nstart ::= "a"\nStart ::= "x"\nStart ::= "b" { 1 , 2 }', "abb", "ax"),
        ("root ::= <think> !<[97-98,7]> <[99]>", "\7xc", "\7ac"),
        ('// Lark\n?start: WORD ("," WORD)*\nWORD: /[a-z]+/', "ab,c", "ab,"),
    ],
)
def test_each_piece_of_syntax_means_the_same_however_the_file_was_saved(grammar, good, bad):
    for saved in (grammar, "\ufeff\r\n" + grammar.replace("\n", "\r\n") + "\r\n\r\n"):
        assert allowed(saved, [good, bad]) == {good}


def test_a_string_is_left_to_the_lexer_in_a_grammar_that_recurses():
    assert allowed(LIST, ["['a\\'', [ ]\n\t]", "['a' 'b']"]) == {"['a\\'', [ ]\n\t]"}
    lines = translate(LIST).splitlines()
    (quoted,) = (line for line in lines if line.endswith('''"'"'''))
    assert re.fullmatch(r'''RULE_\d+: "'" RULE_\d+ "'"''', quoted)  # a terminal's name is in upper case


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("hello", "line 1, at 'hello': expected a rule"),
        ('item ::= "a"', "no rule named 'root'"),
        ('root ::= "a"\r\n  item', "line 2, at 'item': there is no rule named 'item'"),
        ('root ::= "a', "not closed"),
        ("root ::= [a", "not closed"),
        ('root ::= ("a"', "parenthesis is not closed"),
        ('root ::= "a")', "expected a rule"),
        ("root ::= * [a]", "expected a string"),
        (r"root ::= [\d]", "no such escape"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= []", "no text matches"),
        ('root ::= "a"{3,2}', "second count"),
        ("root ::= <thought>", "no such token"),
        ("root ::= " + "(" * 2000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_grammar_is_told_its_fault(grammar, message):
    with pytest.raises(RequestError, match=f"^grammar .*{message}"):
        translate(grammar)
