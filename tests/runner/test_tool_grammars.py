"""What the grammar of a call allows and forbids, in every format."""

import decimal
import ipaddress
import json
import pathlib
import uuid
from random import Random
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, ConfigDict, Field

from tests.runner.test_grammar import Rig
from tests.text.families import HARMONY, NOTE, TEMPLATES, THINKING, WEATHER
from tests.text.replies import parse_pieces, syntax_of
from trunkline.errors import RequestError
from trunkline.text.calls import ToolCall, dump
from trunkline.text.formats.table import CALL_FORMATS
from trunkline.text.formats.writing import write_calls
from trunkline.text.grammar.reply import write_grammar

BYTES = LLTokenizer("byte")
# One format for each way of writing arguments.
STYLES = ["Hermes", "Inkling", "Qwen3.5", "GLM", "DeepSeek V3.2", "Kimi K3", "MiniMax M3", "LFM2", "Gemma 4"]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Closed):
    kind: Literal["dog"]
    friends: list["Dog"] = Field([], max_length=1)


class Order(Closed):
    colour: Literal["red", "blue"] | None
    code: str = Field("AB", pattern=r"^[A-Z]{2}\d?$")
    note: str = Field("a", min_length=1, max_length=3)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] = Dog(kind="dog")
    pair: tuple[bool, Literal["7"]] = (True, "7")
    host: ipaddress.IPv4Address | None = None
    key: uuid.UUID | None = None
    urgent: bool = False


def strict_syntax(name, parameters):
    syntax = syntax_of(
        name, parameters=parameters, reasoning=None, enforced=frozenset({"save"}), parallel=False
    )
    del syntax.schemas["look"]
    return syntax


def matcher_of(syntax):
    matcher = LLMatcher(BYTES, write_grammar(syntax, "tools", None, {"save"}, must_call=True), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(syntax, text):
    matcher, tokens = matcher_of(syntax), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_whatever_a_strict_grammar_allows_is_read_as_a_call_that_fits(name):
    syntax, random = strict_syntax(name, Order.model_json_schema()), Random(name)
    for _ in range(12 if name in STYLES else 2):
        matcher, written = matcher_of(syntax), bytearray()
        while allowed := [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]:
            written.append(random.choice(allowed))
            assert matcher.consume_token(written[-1])
        ((called, arguments),) = parse_pieces([written.decode()], syntax)
        assert called == "save", arguments
        Order.model_validate_json(json.dumps(arguments), strict=True)


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(
    ("arguments", "fits"),
    [
        ({"colour": None}, True),
        ({"urgent": True, "note": "a\n<", "code": "AB1", "colour": "red"}, True),
        ({"colour": "red", "pet": {"kind": "dog", "friends": [{"kind": "dog"}]}, "pair": [False, "7"]}, True),
        ({"colour": "banana"}, False),
        ({"urgent": True}, False),
        ({"colour": "red", "code": "ABC"}, False),
        ({"colour": "red", "note": "long"}, False),
        ({"colour": "red", "pet": {"kind": "cat", "lives": 10}}, False),
        ({"colour": "red", "host": "1.2.3"}, False),
        ({"colour": "red", "other": 1}, False),
    ],
)
def test_a_strict_tool_takes_its_arguments_in_any_order_and_only_those_that_fit(name, arguments, fits):
    syntax = strict_syntax(name, Order.model_json_schema())
    assert allows(syntax, write_calls([ToolCall("1", "save", dump(arguments))], syntax.calls)) == fits


@pytest.mark.parametrize("name", ["Qwen3.5", "LFM2"])
def test_pythons_spelling_is_allowed_where_templates_write_it(name):
    syntax = strict_syntax(name, Order.model_json_schema())
    text = write_calls(
        [ToolCall("1", "save", dump({"colour": None, "pair": [True, "7"], "note": "7"}))], syntax.calls
    )
    assert allows(syntax, text.replace("true", "True").replace("null", "None").replace('"7"', "'7'"))


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_strict_tool_leaves_the_others_free(tmp_path, family):
    rig = Rig(
        tmp_path, TEMPLATES[family], tools=[{"function": WEATHER}, {"function": NOTE | {"strict": True}}]
    )
    assert rig.accepts(rig.write("get-weather", days=30, other=[True, {"a": None}], city="Rome"))
    assert not rig.accepts(rig.write("note", days=1))


class Awkward(BaseModel):
    price: decimal.Decimal
    email: str = Field(json_schema_extra={"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"})
    tags: set[str]
    path: pathlib.Path


@pytest.mark.parametrize("family", ["hermes", "xml", "python", "gemma 4"])
@pytest.mark.parametrize(
    "extra", [{}, {"pattern": "(unclosed"}, {"not": {"type": "null"}}, {"$ref": "#/nowhere"}]
)
def test_a_tool_that_is_not_strict_can_be_required_whatever_its_schema(tmp_path, family, extra):
    parameters = Awkward.model_json_schema()
    parameters["properties"]["path"] |= extra
    function = {"name": "buy", "parameters": parameters}
    rig = Rig(tmp_path, TEMPLATES[family], tools=[{"function": function}], tool_choice="required")
    assert rig.accepts(rig.write("buy", price="1.50", email="a@b", tags=["a"], path="a/b"))
    assert extra or not rig.accepts(rig.write("buy", price="1.50"))
    with pytest.raises(RequestError, match="cannot be enforced"):
        Rig(tmp_path, TEMPLATES[family], tools=[{"function": function | {"strict": True}}])


@pytest.mark.parametrize("name", STYLES)
def test_pydantics_decimal_and_zods_email_are_enforced_despite_their_lookaheads(name):
    email = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.com$"}
    price = Awkward.model_json_schema()["properties"]["price"]
    syntax = strict_syntax(name, {"properties": {"price": price, "email": email}})
    for address, fits in [("a.b@c.com", True), ("a..b@c.com", False), ("a@c.org", False)]:
        call = ToolCall("1", "save", dump({"price": 1.5, "email": address}))
        assert allows(syntax, write_calls([call], syntax.calls)) == fits


@pytest.mark.parametrize("name", STYLES)
def test_a_free_object_takes_keys_that_are_no_identifiers_and_a_pattern_binds_branch_by_branch(name):
    files, word = {"type": "object", "additionalProperties": {"type": "integer"}}, {"pattern": "^foo|bar$"}
    syntax = strict_syntax(name, {"properties": {"files": files, "word": word}})
    for word, fits in [("foox", True), ("xbar", True), ("xfoo", False)]:
        call = ToolCall("1", "save", dump({"files": {"src/a.py": 1, "2024 é": 2}, "word": word}))
        assert allows(syntax, write_calls([call], syntax.calls)) == fits


@pytest.mark.parametrize("family", ["llama", "hermes", "mistral"])
def test_an_answer_in_json_is_allowed_beside_calls(tmp_path, family):
    tools = [{"function": NOTE | {"strict": True}}]
    for body in ({}, {"response_format": {"type": "json_object"}}):
        rig = Rig(tmp_path, TEMPLATES[family], tools=tools, **body)
        assert rig.accepts('{"name": "Bob", "age": 1}')
        assert rig.accepts('{"age": 1}')
        assert rig.accepts(rig.write("note", text="a"))


def test_a_tool_with_more_arguments_than_can_come_in_any_order_takes_them_in_its_own():
    syntax = strict_syntax("Hermes", {"properties": {f"k{n}": {"type": "integer"} for n in range(70)}})
    assert allows(syntax, write_calls([ToolCall("1", "save", dump({"k3": 1, "k69": 2}))], syntax.calls))


@pytest.mark.parametrize("special", [True, False])
def test_channels_frame_the_reasoning_the_answer_and_the_calls(tmp_path, special):
    thought = "<|channel|>analysis<|message|>{ hm<|end|><|start|>assistant"
    rig = Rig(tmp_path, HARMONY, special, response_format={"type": "json_object"})
    assert rig.accepts(thought + "<|channel|>final<|message|>{}")
    assert not rig.accepts(thought + "<|channel|>final<|message|>no")
    rig = Rig(tmp_path, HARMONY, special, tools=[{"function": NOTE}], tool_choice="required")
    assert rig.accepts(thought + "<|channel|>commentary to=functions.note <|constrain|>json<|message|>{}")
    assert not rig.accepts(thought + "<|channel|>final<|message|>no")


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("body", [{}, {"response_format": {"type": "json_object"}}])
@pytest.mark.parametrize(("opening", "thought"), [("", "<think>é é é é"), ("<think>", "é é é é é é é")])
def test_reasoning_is_closed_at_its_budget_between_two_characters(tmp_path, special, body, opening, thought):
    for budget in (7, 8, 9):
        rig = Rig(tmp_path, THINKING + opening, special, reasoning_budget=budget, **body)
        wanted, output = rig.encode(thought), []
        while len(allowed := rig.allowed(output)) > 1 or len(output) < budget:
            output.append(wanted[len(output)])
        assert budget <= len(output) <= budget + 1
        for token in rig.encode("</think>"):
            assert allowed == [token]
            output.append(token)
            allowed = rig.allowed(output)
        assert "\ufffd" not in rig.tokenizer.decode(output)
        assert rig.encode("{")[0] in allowed


@pytest.mark.parametrize("text", ["It needs no thought.", "<think>a</think>And so on, at length."])
def test_a_budget_leaves_an_answer_alone(tmp_path, text):
    assert Rig(tmp_path, THINKING, thinking={"type": "enabled", "budget_tokens": 4}).accepts(text)


def test_a_model_that_opens_its_own_reasoning_has_it_closed_on_request(tmp_path):
    rig = Rig(tmp_path, TEMPLATES["hermes"] + "{{ '</think>' if false }}", enable_thinking=False)
    assert rig.allowed(rig.encode("<think>")) == rig.encode("</think>")


def test_a_template_that_always_opens_reasoning_has_it_closed_on_request(tmp_path):
    rig = Rig(tmp_path, TEMPLATES["hermes"] + "{{ '</think>' if false }}<think>", enable_thinking=False)
    assert rig.allowed([]) == rig.encode("</think>")
