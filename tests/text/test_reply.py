import json

import pytest

from tests.text.families import CALLS, NOTE, TEMPLATES, TOOLS, WEATHER, template_of
from trunkline.text.calls import HERMES, LFM, LLAMA, QWEN_XML
from trunkline.text.chat import Chat
from trunkline.text.reply import ReplyParser, Syntax, merge

SCHEMAS = {tool["name"]: tool["parameters"] for tool in (WEATHER, NOTE)}


def parse(text, calls=HERMES, **syntax):
    """Checks that the result is the same however the text is cut up."""
    results = []
    for size in (1, 2, 3, 7, len(text) + 1):
        parser = ReplyParser(Syntax(calls=calls, schemas=SCHEMAS, **syntax))
        parts = [part for at in range(0, len(text), size) for part in parser.add(text[at : at + size])]
        parts += parser.add("", last=True)
        results.append([(part.name or part.kind, part.text) for part in merge(parts)])
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize("family", TEMPLATES)
def test_calls_are_read_back_from_what_the_template_writes(family):
    template, calls = template_of(family), CALLS[-1:] if family == "llama" else CALLS
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    text = template.render(Chat(messages, add_generation_prompt=False, tools=TOOLS))
    written = text.rpartition("<|turn|>assistant\n")[2].removesuffix("</s>\n")
    read = [(name, json.loads(arguments)) for name, arguments in parse(written, template.dialect.calls)]
    assert read == [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize(
    ("text", "syntax", "parts"),
    [
        (" a <tool_ca b\n", {}, [("text", " a <tool_ca b\n")]),
        ("<think>\nhm\n</think>\n\nyes ", {"thinking": "maybe"}, [("reasoning", "hm"), ("text", "yes ")]),
        ("<think>\n\n</think>\n\nyes", {"thinking": "maybe"}, [("text", "yes")]),
        (
            "a <tool_call> b</think>c",
            {"thinking": "begun"},
            [("reasoning", "a <tool_call> b"), ("text", "c")],
        ),
        ("no <think>", {"thinking": "maybe"}, [("text", "no <think>")]),
        ("<think>cut", {"thinking": "maybe"}, [("reasoning", "cut")]),
        ("<think>a</think>", {}, [("text", "<think>a</think>")]),
        (
            'So:\n<tool_call>{"name":"note","arguments":{ }}</tool_call>\nDone',
            {},
            [("text", "So:"), ("note", "{ }"), ("text", "Done")],
        ),
        ('<tool_call>{"arguments": {"a":1}, "name": "note"}</tool_call>', {}, [("note", '{"a": 1}')]),
        ('<tool_call>{"name": "note", "arguments": {"a": "b', {}, [("note", '{"a": "b')]),
        (
            '<tool_call>{"name": "note", "arguments": {"a": "</tool_call>"}}',
            {},
            [("note", '{"a": "</tool_call>"}')],
        ),
        ("<tool_call>[1]</tool_call> b", {}, [("text", "<tool_call>[1]</tool_call> b")]),
        (HERMES.write(CALLS), {"parallel": False}, [CALLS[0][1:]]),
        ('{"name": "Ann", "age": 3}', {"calls": LLAMA}, [("text", '{"name": "Ann", "age": 3}')]),
        (
            '{"name": "a", "parameters": {}}; {"name": "b", "parameters": {}}',
            {"calls": LLAMA},
            [("a", "{}"), ("b", "{}")],
        ),
        (
            "<|tool_call_start|>[note(text='a, b', on=True)]<|tool_call_end|>",
            {"calls": LFM},
            [("note", '{"text": "a, b", "on": true}')],
        ),
        (
            "<tool_call>\n<function=x>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>",
            {"calls": QWEN_XML},
            [("x", '{"on": true}')],
        ),
    ],
)
def test_a_reply_is_sorted_and_nothing_but_markup_is_lost(text, syntax, parts):
    assert parse(text, **syntax) == parts


def test_json_arguments_are_passed_on_before_the_call_ends():
    parser = ReplyParser(Syntax(calls=HERMES))
    (first,) = parser.add('<tool_call>\n{"name": "note", "arguments": {"text": "a')
    (second,) = parser.add("b")
    assert (first.name, first.text, second.text, second.id) == ("note", '{"text": "a', "b", first.id)


@pytest.mark.parametrize(
    ("syntax", "opening", "piece"),
    [
        (Syntax(thinking="maybe"), "", "\n"),
        (Syntax(thinking="begun"), "", " "),
        (Syntax(thinking="begun"), "a", " "),
        (Syntax(calls=HERMES), "a", "\n"),
        (Syntax(calls=HERMES), "<tool_call>", " ,"),
        (Syntax(calls=HERMES), "<tool_call>", "{"),
        (Syntax(calls=QWEN_XML), "<tool_call>", "<parameter=a>"),
        (Syntax(calls=LLAMA), '{"name": "', "a"),
    ],
)
def test_text_that_is_held_back_is_not_read_again_for_each_token(syntax, opening, piece):
    parser, read = ReplyParser(syntax), 0
    parser.add(opening)
    for _ in range(1000):
        parser.add(piece)
        read += len(parser._text)
    assert read < 1000 * 20


def test_a_call_is_read_past_any_number_of_unclosed_tags_and_quotes():
    body = "<parameter=" * 20_000 + "\n<parameter=text>\nhi\n</parameter>" + "<parameter=a>" * 20_000
    assert QWEN_XML.read(f"<function=note>{body}</function>", SCHEMAS) == [("note", {"text": "hi"})]
    unclosed = '"' + '\\"' * 50_000
    assert [name for name, _ in LFM.read(f"[note(text={unclosed}), note(text=1)]", SCHEMAS)] == ["note"] * 2
