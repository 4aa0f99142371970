import json

import pytest

from tests.text.families import CALLS, NOTE, TEMPLATES, TOOLS, WEATHER, template_of
from tests.text.replies import STRING, parse, parse_pieces, syntax_of
from trunkline.text.chat import Chat
from trunkline.text.formats.description import ReasoningFormat
from trunkline.text.formats.table import REASONING_FORMATS
from trunkline.text.parsing.parser import ReplyParser
from trunkline.text.reply import ReplySyntax
from trunkline.text.schema import Schema


def tags(body, opener="<tool_call>\n<function=save>\n", closer="\n</function>\n</tool_call>"):
    return opener + body + closer


def tag(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>"


PATH = tag("path", "a.txt")
CALL = tags(PATH)
NO_TOOL = CALL.replace("save", "no_tool")
SAVED = ("save", {"path": "a.txt"})
OBJECT = '{"name": "save", "arguments": {"path": "a.txt"}}'


def same(found, expected):
    """Python takes 1 for True and for 1.0, and JSON does not."""
    return json.dumps(found) == json.dumps(expected)


@pytest.mark.parametrize("family", TEMPLATES)
def test_calls_are_read_back_from_what_the_template_writes(family):
    template, calls = template_of(family), CALLS[-1:] if family == "llama" else CALLS
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    text = template.render(Chat(messages, add_generation_prompt=False, tools=TOOLS))
    written = text.rpartition("<|turn|>assistant\n")[2].removesuffix("</s>\n")
    schemas = {tool["name"]: Schema.of(tool["parameters"]) for tool in (WEATHER, NOTE)}
    read = parse_pieces(written, ReplySyntax(calls=template.probed.calls, schemas=schemas))
    assert read == [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize(
    "text",
    [
        tags("<parameter=path>\na.txt\n<parameter=text>\nhi\n</parameter>"),
        tags(f"{PATH}\n<parameter=text>\nhi"),
        tags("<parameter=path>\na.txt\n<parameter=text>\nhi"),
        tags(f"{PATH}\n{tag('text', 'hi')}", closer="\n</tool_call>"),
        tags(f"{PATH}\n{tag('text', 'hi')}", closer="\n</function>"),
        tags(f"{PATH}\n{tag('text', 'hi')}", closer=""),
        tags("<parameter=path>a.txt<parameter=text>hi</parameter>"),
        tags(f"{PATH}\n{tag('text', 'hi')}").replace("</parameter>", ""),
        tags(f"{PATH}\n{tag('text', 'hi')}").replace("\n", "\n  "),
        tags("<parameter=path>\na.txt\n  <parameter=text >\nhi\n</parameter>"),
        tags(f"{PATH}\n{tag('text', 'hi')}").replace("\n", "\r\n"),
        tags(f"{PATH}\n{tag('text', 'hi')}", opener="<function=save>\n"),
        tags(f"{PATH}\n{tag('text', 'hi')}", "<function=save>\n", "\n</function>"),
        tags("<parameter=path>a.txt</parameter><parameter=text>hi</parameter>"),
        '<tool_call>{"name": "save", "arguments": {"path": "a.txt", "text": "hi"}}</tool_call>',
    ],
)
def test_a_call_in_tags_is_read_whichever_marker_is_missing(text):
    assert parse(text) == [("save", {"path": "a.txt", "text": "hi"})]


@pytest.mark.parametrize(
    "value",
    [
        "<parameter>x</parameter>\n<more/>",
        "a\n</parameter>\nb",
        "ends with </parameter>",
        "</function>",
        "a\n</function>\n</tool_call>\nb",
        "a\n</parameter>\n</function>\n</tool_call>",
        "<tool_call> and <function=save> and <parameter=text>",
        "<parameter=path>\nwas given already",
        f"{tag('a', '1')}\n{tag('b', '2')}",
        f"Like so:\n{tags(tag('count', '1'))}\n{CALL}\nand so on",
        "</think>",
        "\n  indented\n\n",
        "",
    ],
)
@pytest.mark.parametrize("following", ["", "\n" + tag("count", "3")])
def test_a_marker_inside_a_value_is_part_of_it(value, following):
    arguments = {"path": "a.txt", "text": value, **({"count": 3} if following else {})}
    assert parse(tags(f"{PATH}\n{tag('text', value)}{following}")) == [("save", arguments)]


@pytest.mark.parametrize("between", ["\n</function>\n", "\n", "\n</function>\n<tool_call>\n"])
def test_two_functions_are_two_calls(between):
    text = tags(f"{PATH}{between}<function=save>\n{tag('text', 'hi')}")
    assert parse(text) == [SAVED, ("save", {"text": "hi"})]


PLACE = {"type": "object", "properties": {"zip": {"$ref": "#/$defs/Zip"}}}
PETS = [
    {"properties": {"kind": {"const": kind}, "tag": {"type": each}}}
    for kind, each in [("cat", "integer"), ("dog", "string")]
]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/Zip"}, "90210", "90210"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}], "title": "Zip"}, "90210", "90210"),
        ({"$ref": "#/properties/other"}, "true", "true"),
        ({"enum": ["3.10"]}, "3.10", "3.10"),
        ({"const": "1"}, "1", "1"),
        ({"enum": [1, "2"]}, "1", 1),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"anyOf": [STRING, {"type": "array"}]}, '["a", "b"]', ["a", "b"]),
        ({"type": ["string", "array"]}, "[a link](b)", "[a link](b)"),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"oneOf": [STRING, {"type": "null"}]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        (STRING, "null", "null"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, '"3"', 3),
        ({"type": "number"}, "-1e3", -1000.0),
        ({"type": "array", "items": STRING}, "['a', 2, True]", ["a", "2", "True"]),
        ({"type": "array", "prefixItems": [STRING], "items": {"type": "integer"}}, '(1, "2")', ["1", 2]),
        (PLACE, '{"zip": 90210, "other": None}', {"zip": "90210", "other": None}),
        ({"oneOf": PETS}, '{"kind": "dog", "tag": 7}', {"kind": "dog", "tag": "7"}),
        ({"anyOf": [{"not": {}}, STRING]}, "90210", "90210"),
        ({"allOf": [STRING, {"type": ["integer", "string"]}]}, "3", "3"),
        ({"type": "object", "patternProperties": {"^a": STRING}}, '{"a": 1.10}', {"a": "1.10"}),
        ({"anyOf": [{"type": "integer"}, {"enum": ["auto"]}]}, "3.0", 3),
        ({}, "12", 12),
        ({}, "007", "007"),
        ({"$ref": "#/properties/key"}, "a", "a"),
    ],
)
def test_a_value_has_the_type_of_its_schema_however_that_is_written(schema, written, value):
    parameters = {"properties": {"key": schema, "other": STRING}, "$defs": {"Zip": STRING}}
    assert same(parse(tags(tag("key", written)), parameters=parameters), [("save", {"key": value})])


@pytest.mark.parametrize(
    ("calls", "text", "arguments"),
    [
        ("LFM2", 'save(text="cd src\necho \\"hi\\"")', {"text": 'cd src\necho "hi"'}),
        ("LFM2", """save(text='it's "a", b)', count=1,)""", {"text": """it's "a", b)""", "count": 1}),
        ("LFM2", 'save(text="""a\n"b" c""", path=\'\\d+\\u00e9\')', {"text": 'a\n"b" c', "path": "\\d+é"}),
        ("LFM2", "save(path=3.10, on=true, off=False)", {"path": "3.10", "on": True, "off": False}),
        ("LFM2", OBJECT, SAVED[1]),
        (
            "LFM2",
            "save(text='open('f', mode='w')\nx = [g('a')]\nh()')",
            {"text": "open('f', mode='w')\nx = [g('a')]\nh()"},
        ),
        ("Hermes", '{"name": "save", "arguments": {"text": "a\nb\t\\\'"}}', {"text": "a\nb\t'"}),
        ("Hermes", "{'name': 'save', 'arguments': {'text': 'a', 'on': True,},}", {"text": "a", "on": True}),
        (
            "Hermes",
            '{"arguments": {"path": 3.10, "count": "3"}, "name": "save"}',
            {"path": "3.10", "count": 3},
        ),
        ("Hermes", '{"name": "save", "arguments": "{\\"path\\": \\"a.txt\\"}"}', SAVED[1]),
        ("Hermes", '{"name": "save", "parameters": {"text": {"a": [1]}}}', {"text": '{"a": [1]}'}),
        (
            "Hermes",
            '{"name": "save", "arguments": {"text": "\\ud83d\\ude00 \\ud83d"}}',
            {"text": "😀 \ufffd"},
        ),
        ("Hermes", '{"name": "save", "arguments": {"text": "</tool_call>"}', {"text": "</tool_call>"}),
        ("Hermes", f'[{{"type": "function", "function": {OBJECT}}}]', SAVED[1]),
        ("Hermes", '{"name": "save"}', {}),
    ],
)
def test_json_and_python_are_read_in_either_spelling(calls, text, arguments):
    around = (
        "<tool_call>\n{}\n</tool_call>" if calls == "Hermes" else "<|tool_call_start|>[{}]<|tool_call_end|>"
    )
    assert same(parse(around.format(text), calls), [("save", arguments)])


def test_arguments_that_need_no_mending_stay_as_they_were_written():
    arguments = '{ "count":3,\n"text":"\\u00e9" }'
    parser = ReplyParser(syntax_of("Hermes"))
    parts = parser.add(f'<tool_call>{{"name": "save", "arguments": {arguments}}}</tool_call>')
    assert [part.text for part in parts + parser.finish(is_cut=False)] == [arguments]


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ("Qwen3.5", "Write <tool_call> before a call."),
        ("Qwen3.5", "Use <function=save> to save, or <function=save></function> alone.\n"),
        ("Qwen3.5", tags(tag("count", "many"))),
        ("Qwen3.5", tags(f"{PATH}\n{tag('path', 'b.txt')}")),
        ("Qwen3.5", tags(f"{PATH}\nparameter=text>\nhi\n</parameter>")),
        ("Qwen3.5", tags(f"<parameter=path>\na.txt\n<function=save>\n{tag('text', 'hi')}")),
        ("Qwen3.5", CALL.replace("save", "no_tool")),
        ("Qwen3.5", tags(tag("text", CALL), opener="<tool_call>\n<function=no_tool>\n")),
        ("Qwen3.5", tags("<parameter=text>\nhalf a sen", closer="")),
        ("Qwen3.5", tags(f"<parameter=path>\na.txt\n{tag('mode', 'w')}")),
        ("Qwen3.5", tags("<parameter=path>\na.txt\n</path>")),
        ("Qwen3.5", tags(f"{PATH}\n\nhi\n</parameter>")),
        ("Qwen3.5", tags("<parameter=path>\na.txt\n</parameter")),
        ("GLM", "<tool_call>save<arg_key>path</arg_key><arg_value>a</arg_key></tool_call>"),
        ("Llama 3", '{"name": "save", "type": "button"}'),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"path": ...}}</tool_call>'),
        ("LFM2", '<|tool_call_start|>[save(path="a", count:3, text="b")]<|tool_call_end|>'),
        ("Mistral", 'save {"path": "a"} is the call to make'),
        ("Mistral", '[TOOL_CALLS]save[ARGS]{"path": "a"}, "text": "b"}'),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"path": "a"}}, "text": "b"}</tool_call>'),
        ("Gemma 4", '<|tool_call>call:save{path:<|"|>a<|"|> text:<|"|>b<|"|>}<tool_call|>'),
        ("Gemma 4", '<|tool_call>call:save{path:<|"|>a, text: <|"|>b<|"|>}<tool_call|>'),
        (
            "GLM",
            "<tool_call>save<arg_key>path</arg_key><arg_value>a</arg_value>text</arg_key><arg_value>b</arg_value></tool_call>",
        ),
        ("GLM", "save it for later"),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"text": "say "hi""}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"path": "C:\\dir\\new"}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"path": "a"}, "text": "b"}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"path": "a"} "text": "b"}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "save", "path": "a"}</tool_call> b'),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"n": NaN}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "save", "arguments": {"path": "a"</tool_call>'),
        (
            "Hermes",
            '<tool_call>{"name": "save", "arguments": {"a": ' + "[" * 500 + "]" * 500 + "}}</tool_call>",
        ),
        ("Hermes", f"The format is {OBJECT}, as you see."),
        ("Llama 3", '{"name": "Lasso", "parameters": {"alpha": 1}}'),
        ("Llama 3", '{"name": "Ann", "age": 3}'),
        ("LFM2", '<|tool_call_start|>[save("a.txt")]<|tool_call_end|>'),
        ("LFM2", '<|tool_call_start|>[save(path="a" text="b")]<|tool_call_end|>'),
        ("LFM2", '<|tool_call_start|>[save(path="a" + "b")]<|tool_call_end|>'),
        ("Gemma 4", '<|tool_call>call:save{path:<|"|>a,text:<|"|>b<|"|>}<tool_call|>'),
    ],
)
def test_what_is_no_call_or_cannot_be_read_is_text_and_unchanged(calls, text):
    assert parse(text, calls) == [("text", text)]


@pytest.mark.parametrize(
    ("calls", "text", "parts"),
    [
        ("Qwen3.5", f"I will.\n\n{CALL.removeprefix('<tool_call>')}", [("text", "I will."), SAVED]),
        ("Qwen3.5", f"One.\n{CALL}\n\n  Two.\n", [("text", "One."), SAVED, ("text", "\n\n  Two.\n")]),
        ("Qwen3.5", f"One. {CALL}Two.", [("text", "One."), SAVED, ("text", " Two.")]),
        ("Qwen3.5", f"{CALL}\nTwo.\n{CALL}\n", [SAVED, ("text", "Two."), SAVED]),
        ("Qwen3.5", f"Write <tool_call> so:\n{CALL}", [("text", "Write <tool_call> so:"), SAVED]),
        ("Hermes", f"So:\n{OBJECT}\n</tool_call>", [("text", "So:"), SAVED]),
        ("Hermes", f"<tool_call>{OBJECT}\n{OBJECT}</tool_call>", [SAVED, SAVED]),
        ("Hermes", f"<tool_call>{OBJECT}<tool_call>{OBJECT}", [SAVED, SAVED]),
        ("Llama 3", f"<|python_tag|>{OBJECT}; {OBJECT}", [SAVED, SAVED]),
        ("LFM2", '[save(path="a.txt")]', [SAVED]),
        ("GLM", "<tool_call>look</tool_call>", [("look", {})]),
        (
            "GLM",
            "So. save<arg_key>path</arg_key><arg_value>a.txt</arg_value></tool_call>",
            [("text", "So."), SAVED],
        ),
        ("Mistral", 'So.save[ARGS]{"path": "a.txt"}', [("text", "So."), SAVED]),
        ("Qwen3.5", f"{CALL}\n{NO_TOOL}\n{CALL}", [SAVED, ("text", NO_TOOL), SAVED]),
        ("Qwen3.5", f"{CALL}\nIt ends with </function>.", [SAVED, ("text", "It ends with </function>.")]),
        ("Qwen3.5", f"{CALL}\n{tag('count', 1)}", [SAVED, ("text", tag("count", 1))]),
        (
            "Hermes",
            f'As {{"name": "x and so on.\n<tool_call>{OBJECT}',
            [("text", 'As {"name": "x and so on.'), SAVED],
        ),
        (
            "LFM2",
            '<|tool_call_start|>[no(), save(path="a.txt"); look()]',
            [("text", "<|tool_call_start|>[no()"), SAVED, ("look", {})],
        ),
        ("Gemma 4", "<|tool_call>call:look{}<tool_call|><|tool_response>made up", [("look", {})]),
    ],
)
def test_text_beside_calls_keeps_its_white_space(calls, text, parts):
    assert parse(text, calls) == parts


THOUGHT, ANSWER = ("reasoning", "hm"), ("text", "yes")


@pytest.mark.parametrize(
    ("text", "start", "parts"),
    [
        ("hm\n</think>\n\nyes", "reasoning", [THOUGHT, ANSWER]),
        ("<think>\nhm\n</think>\n\nyes", "reasoning", [THOUGHT, ANSWER]),
        ("\n<think>hm</think> yes", "open", [THOUGHT, ANSWER]),
        ("<think>\n\n</think>\n\n    code", "open", [("text", "    code")]),
        ("</think>\nyes", "closed", [ANSWER]),
        (" no <think>a</think>", "open", [("text", " no <think>a</think>")]),
        ("<think>a</think>", "answer", [("text", "<think>a</think>")]),
        ("hm <tool_call> b</think>yes", "reasoning", [("reasoning", "hm <tool_call> b"), ANSWER]),
        (f"hm{CALL}\n</think>\n", "reasoning", [THOUGHT, SAVED]),
        (f"hm{CALL}", "reasoning", [THOUGHT, SAVED]),
        (f"hm{CALL}</think>yes{CALL}", "reasoning", [THOUGHT, SAVED, ANSWER]),
        (f"hm{CALL}, no</think>yes", "reasoning", [("reasoning", f"hm{CALL}, no"), ANSWER]),
        (f"hm{CALL}, so</think>", "reasoning", [("reasoning", f"hm{CALL}, so"), SAVED]),
        (
            f"hm{CALL}</think>{tags('', closer='</function>')}",
            "reasoning",
            [("reasoning", f"hm{CALL}"), ("save", {})],
        ),
    ],
)
def test_reasoning_is_set_apart_and_a_call_there_counts_unless_it_was_a_draft(text, start, parts):
    assert parse(text, start=start) == parts


def test_reasoning_that_is_not_set_apart_keeps_both_its_markers():
    parts = parse("hm\n</think>\n\nyes", start="reasoning", separate_reasoning=False)
    assert parts == [("reasoning", "<think>\nhm\n</think>\n\n"), ANSWER]


ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
ARGUMENTS = '<|message|>{"path": "a.txt"}'


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("Harmony", f"{ANALYSIS}<|channel|>final<|message|>yes<|return|>", [THOUGHT, ANSWER]),
        (
            "Harmony",
            f"{ANALYSIS} to=functions.save<|channel|>commentary json{ARGUMENTS}<|call|>x",
            [THOUGHT, SAVED],
        ),
        (
            "Harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>yes<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.save <|constrain|>json{ARGUMENTS}",
            [THOUGHT, ANSWER, SAVED],
        ),
        ("Harmony", f"<|channel|>analysis to=functions.save code{ARGUMENTS}", [SAVED]),
        (
            "Harmony",
            "<|channel|>analysis<|message|>hm<|start|>assistant<|channel|>final json<|message|>yes",
            [THOUGHT, ANSWER],
        ),
        (
            "Harmony",
            "<|channel|>final<|message|>So to=functions.save {}",
            [("text", "So to=functions.save {}")],
        ),
        ("Gemma 4", "<|channel>thought\nhm\n<channel|>yes", [THOUGHT, ANSWER]),
        ("Granite 3", "<think>hm</think><response>yes</response>", [THOUGHT, ANSWER]),
        ("Granite 3", "<response>yes</response>", [("text", "<response>yes</response>")]),
        ("Mistral", "[THINK]hm[/THINK]yes", [THOUGHT, ANSWER]),
    ],
)
def test_reasoning_and_answers_are_read_from_any_markers(name, text, parts):
    reasoning = REASONING_FORMATS.get(name) or ReasoningFormat("[THINK]", "[/THINK]")
    assert parse(text, name, reasoning=reasoning) == parts


def test_only_the_first_call_counts_unless_calls_may_be_parallel():
    assert parse(f"{CALL}\n{CALL}\nDone.", parallel=False) == [SAVED]


@pytest.mark.parametrize("text", [CALL.removeprefix("<tool_call>\n"), f"<think>{CALL}</think>"])
def test_a_strict_tool_is_called_only_where_its_grammar_holds(text):
    assert SAVED in parse(text)
    assert SAVED not in parse(text, enforced=frozenset({"save"}))


@pytest.mark.parametrize("text", [f"[{OBJECT}]", OBJECT, '{"name":"save","parameters":{"path":"a.txt"}}'])
def test_a_format_without_an_opener_calls_a_strict_tool_only_in_its_grammars_words(text):
    assert parse(text, "Llama 3") == [SAVED]
    assert parse(text, "Llama 3", enforced=frozenset({"save"})) == [("text", text)]


def test_a_schema_that_multiplies_is_read_only_so_far():
    schema = Schema.of({"anyOf": [{"$ref": "#/$defs/e"}] * 400, "$defs": {"e": {"enum": [0] * 100_000}}})
    assert (schema.options, schema.types) == (None, frozenset())


def test_text_streams_at_once_and_a_call_as_soon_as_the_next_begins():
    parser = ReplyParser(syntax_of())
    assert [part.text for piece in ["Hi,", " there!"] for part in parser.add(piece)] == ["Hi,", " there!"]
    assert [part.name for part in parser.add(f"{CALL}\n<tool_call>\n<function=save>\n<")] == ["save"]
