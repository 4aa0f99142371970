"""An answer matches its regex, choices or grammar, whatever the model does and however it reasons."""

import json
import re
from random import Random

import pytest
from llguidance import LLMatcher

from tests.runner.test_grammar import Rig
from tests.runner.test_tool_grammars import BYTES
from tests.text.families import HARMONY, TEMPLATES, THINKING, TOOLS
from tests.text.replies import parse_pieces
from trunkline.errors import RequestError
from trunkline.text.formats.table import REASONING_FORMATS
from trunkline.text.grammar.answers import AnswerFormat
from trunkline.text.grammar.reply import write_grammar
from trunkline.text.reply import ReplySyntax, text_of

CHOICES = [
    " a",
    "\n\nb\n",
    'c"\\|.*',
    "</s>",
    "</think>",
    "<tool_call>",
    "\0\x7f\u2028",
    "東京😀",
    "",
    "a",
    "ab",
]
FORMATS = [
    ({"guided_choice": CHOICES}, "|".join(map(re.escape, CHOICES))),
    ({"guided_regex": r"^[\n /]{3}\d\w?$"}, r"[\n /]{3}[0-9][0-9A-Za-z_]?"),
    ({"grammar": 'root ::= [\\n ] ("x" | root) [\\n ]'}, r"[\n ]+x[\n ]+"),
]
# Each template, with what a model may have written before its answer.
STARTS = {
    "plain": (TEMPLATES["hermes"], {}, ""),
    "may reason": (THINKING, {}, ""),
    "reasons": (THINKING, {}, "<think>\nhm\n</think>"),
    "may not reason": (THINKING, {"enable_thinking": False}, ""),
    "harmony": (HARMONY, {}, "<|channel|>analysis<|message|>hm<|end|>"),
}


@pytest.mark.parametrize(("fields", "pattern"), FORMATS, ids=["choices", "regex", "grammar"])
@pytest.mark.parametrize("start", STARTS)
def test_the_answer_is_kept_to_the_character(tmp_path, start, fields, pattern):
    template, switches, written = STARTS[start]
    rig, answers = Rig(tmp_path, template, **fields, **switches), set()
    for seed in range(100):
        parts = rig.walk(seed, rig.encode(written))
        assert not written or text_of(parts, "reasoning") == "hm"
        answers.add(text_of(parts, "text"))
    assert all(re.fullmatch(pattern, answer) for answer in answers), answers
    assert answers == set(CHOICES) if "guided_choice" in fields else len(answers) > 10


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (AnswerFormat("choices", ["\n a "], "choice"), "\n a "),
        (AnswerFormat("schema", {"const": 1}, "json"), "1"),
    ],
    ids=["choice", "schema"],
)
@pytest.mark.parametrize("start", ["reasoning", "closed", "answer"])
@pytest.mark.parametrize("form", REASONING_FORMATS.values(), ids=REASONING_FORMATS)
def test_no_formats_markers_reach_the_answer(form, start, answer, text):
    syntax, random = ReplySyntax(form, start, is_verbatim=answer.kind != "schema", gap="\n"), Random(0)
    grammar = write_grammar(syntax, answer.field, answer, (), must_call=False)
    thought, parts = (f"hm{form.closer}", [("reasoning", "hm")]) if start == "reasoning" else ("", [])
    for _ in range(10):
        matcher, reply = LLMatcher(BYTES, grammar), list(thought.encode())
        assert matcher.consume_tokens(reply)
        while not (matcher.is_accepting() and (matcher.is_stopped() or random.random() < 0.1)):
            allowed = matcher.compute_logit_bias()
            reply.append(random.choice([byte for byte in range(128) if allowed[byte]]))
            assert matcher.consume_token(reply[-1])
        assert parse_pieces(bytes(reply).decode(), syntax) == [*parts, ("text", text)]


def test_the_templates_own_line_breaks_follow_the_reasoning(tmp_path):
    rig = Rig(tmp_path, THINKING, guided_choice=["yes"])
    assert [rig.accepts(f"<think>\nhm\n</think>{gap}yes") for gap in ("\n\n", "\n", "")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("family", TEMPLATES)
def test_with_tools_the_reply_is_an_answer_or_a_valid_call(tmp_path, family):
    rig = Rig(tmp_path, TEMPLATES[family], tools=TOOLS[:1], guided_choice=["yes ", "{no}"])
    call = rig.write("get-weather", city="Oslo")
    assert [rig.accepts(text) for text in (call, "maybe", call.replace("Oslo", "Rome"))] == [
        True,
        False,
        False,
    ]
    assert text_of(rig.walk(0, rig.encode("ye")), "text") == "yes "
    assert json.loads(rig.walk(0, rig.encode(call))[0].text) == {"city": "Oslo"}


def test_forced_text_that_spells_a_control_token_stays_text(tmp_path):
    for fields, text in [
        ({"guided_choice": ["a</s>b"]}, "a</s>b"),
        ({"json_schema": {"const": "</s>"}}, '"</s>"'),
    ]:
        assert text_of(Rig(tmp_path, TEMPLATES["hermes"], **fields).walk(0), "text") == text


def test_a_grammar_may_name_the_models_tokens(tmp_path):
    rig = Rig(tmp_path, TEMPLATES["hermes"], grammar='root ::= "a" [TOOL] <tool_call> "b"')
    assert rig.accepts("aT<tool_call>b")
    assert rig.allowed(rig.encode("aT")) == rig.encode("<tool_call>")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("guided_regex", "[a", "unclosed character class"),
        ("guided_regex", "(?=a)a", "look-around"),
        ("guided_regex", "a\\", "lone backslash"),
        ("guided_regex", r"[^\s\S]", "cannot be enforced"),
        ("guided_grammar", 'root ::= root "a"', "cannot be enforced"),
        ("guided_grammar", "start: missing", "missing"),
        ("guided_choice", [], "a list of 1 to"),
        ("guided_choice", ["a" * 2**17] * 3, "too long"),
        ("guided_json", '{"type": ', "not a schema in JSON"),
        ("json_schema", {"type": "wizard"}, "cannot be enforced"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_enforced_is_refused_by_name(tmp_path, field, value, message):
    with pytest.raises(RequestError, match=f"(?s)^{field} .*{message}") as refusal:
        Rig(tmp_path, THINKING, **{field: value})
    assert refusal.value.field == field
