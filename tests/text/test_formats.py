"""Seeded properties that hold for every format."""

import json
from random import Random

import pytest

from tests.text.replies import parse_pieces, syntax_of
from trunkline.text.calls import ToolCall, dump
from trunkline.text.formats.description import Tags
from trunkline.text.formats.markers import fill
from trunkline.text.formats.table import CALL_FORMATS, REASONING_FORMATS
from trunkline.text.formats.writing import write_calls
from trunkline.text.parsing import cursor

formats = pytest.mark.parametrize("name", CALL_FORMATS)
WORDS = [
    "a",
    "é",
    "東",
    "😀",
    " ",
    "\n",
    "\n\n",
    "\t",
    '"',
    "'",
    "\\",
    "\\n",
    "{",
    "}",
    "[",
    "]",
    "(",
    ")",
    ",",
    ":",
    "<",
    ">",
    "90210",
    "true",
]
KEYS = ["path", "text", "from", "name", "arguments", "max-size", "x1"]


def random_string(random, form):
    """Words surround each marker. Without them, some strings would be another call's very text."""
    markers = [
        fill(marker, name="other", key="other", id="1", index="1", type="string", is_string="true")
        for marker in form.markers
    ]
    markers = [f"w{marker.strip()} w" for marker in markers if marker not in form.ends]
    return (
        "w"
        + "".join(random.choice(random.choice([WORDS, markers])) for _ in range(random.randrange(6)))
        + random.choice(["", " ", "\n"])
    )


def random_argument(random, form, definitions, depth=0):
    """A schema, written in one of the ways that pydantic and zod have, and a value that fits it."""
    kind = random.choice(
        ["string", "string", "enum", "integer", "number", "boolean", *["array", "object"] * (depth < 2)]
    )
    if kind == "object":
        schema, value = random_object(random, form, definitions, depth + 1)
    elif kind == "array":
        items, item = random_argument(random, form, definitions, depth + 1)
        schema, value = {"type": "array", "items": items}, [item] * random.randrange(3)
    elif kind == "enum":
        schema, value = {"enum": ["3.10", "true", "[]"]}, random.choice(["3.10", "true", "[]"])
    else:
        string = random.choice([random_string(random, form)] * 3 + ["90210", "false", ""])
        values = {
            "string": string,
            "integer": random.randrange(-9, 10**12),
            "number": 2.5,
            "boolean": random.random() < 0.5,
        }
        schema, value = {"type": kind}, values[kind]
    match random.randrange(5):
        case 0:
            definitions[name := f"D{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, value
        case 1:
            return {"anyOf": [schema, {"type": "null"}]}, random.choice([value, None])
        case 2:
            return {"allOf": [schema], "description": "A thing."}, value
    return schema, value


def random_object(random, form, definitions, depth=0):
    members = {
        key: random_argument(random, form, definitions, depth)
        for key in random.sample(KEYS, random.randrange(5))
    }
    schema = {"type": "object", "properties": {key: members[key][0] for key in sorted(members)}}
    return schema, {key: value for key, (_, value) in members.items() if random.random() < 0.9}


def random_calls(random, form):
    definitions = {}
    schema, arguments = random_object(random, form, definitions)
    count = 1 if form.between is None else random.randrange(1, 3)
    return schema | {"$defs": definitions}, [ToolCall("123456789", "save", dump(arguments))] * count


def cut_up(random, text):
    cuts = sorted(random.choices(range(len(text) + 1), k=random.choice([0, 3, len(text) // 3])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@formats
def test_random_calls_survive_writing_and_reading_in_any_chunks(name):
    random, form = Random(name), CALL_FORMATS[name]
    for _ in range(60):
        parameters, calls = random_calls(random, form)
        text = write_calls(calls, form)
        read = parse_pieces(
            cut_up(random, text),
            syntax_of(name, parameters=parameters, reasoning=REASONING_FORMATS.get(name)),
        )
        assert dump(read) == dump([(call.name, json.loads(call.arguments)) for call in calls]), text


@formats
def test_a_call_that_is_cut_short_is_whole_or_text(name):
    random, form = Random(name), CALL_FORMATS[name]
    arguments = {"path": "a b", "count": 123, "text": "c\nd"}
    text = write_calls([ToolCall("123456789", "save", dump(arguments))], form)
    for length in range(1, len(text)):
        read = parse_pieces(cut_up(random, text[:length]), syntax_of(name), is_cut=True)
        assert read == [("text", text[:length])] or read[0] == ("save", arguments)


@formats
def test_a_call_without_any_one_of_its_markers_is_the_same_call_or_text(name):
    form, arguments = CALL_FORMATS[name], {"path": "a b", "text": "c"}
    text, calls = write_calls([ToolCall("123456789", "save", dump(arguments))], form), 0
    # Without the whole of its opener, an argument reads exactly as a closer within the value before it would.
    sole_opener = (
        form.arguments.opener[0] if isinstance(form.arguments, Tags) and not form.arguments.opener[1:] else ""
    )
    markers = [each for each in form.markers if each not in ("", sole_opener)]
    for marker in {fill(each, name="save", key=key).strip() for each in markers for key in arguments}:
        for start in (at for at in range(len(text)) if text.startswith(marker, at)):
            read = parse_pieces(text[:start] + text[start + len(marker) :].lstrip("\n"), syntax_of(name))
            found = [part for part in read if part[0] != "text"]
            assert found in ([], [("save", arguments)]), (marker, start)
            calls += len(found)
    assert calls


@formats
def test_any_jumble_of_markers_reads_the_same_in_any_chunks(name):
    random, form, reasoning = Random(name), CALL_FORMATS[name], REASONING_FORMATS.get(name)
    markers = [*form.markers, *(reasoning.markers if reasoning else ["<think>", "</think>"])]
    pieces = [
        fill(marker, name="save", key=key, id="1", index="1", type="string", is_string="true")
        for marker in markers
        for key in ("path", "text")
    ]
    pieces += [
        write_calls([ToolCall("1", "save", '{"path": "a"}')], form),
        '{"path": "a"}',
        " ",
        "\n",
        "word",
    ] * 2
    syntax = syntax_of(name, **({"reasoning": reasoning} if reasoning else {}))
    for _ in range(40):
        text = "".join(random.choices(pieces, k=random.randrange(12)))
        assert (
            parse_pieces(text, syntax)
            == parse_pieces([text], syntax)
            == parse_pieces(cut_up(random, text), syntax)
        ), text


@formats
def test_the_work_is_linear_in_the_reply(name, monkeypatch):
    """Work is counted as the characters that lie before the cursor whenever it moves or asks for more."""
    form, work = CALL_FORMATS[name], [0]

    def counting(method):
        def counted(self, *args):
            work[0] += len(self._text) + 1
            return method(self, *args)

        return counted

    for method in ("take", "_read_more"):
        monkeypatch.setattr(cursor.Cursor, method, counting(getattr(cursor.Cursor, method)))
    begun, _, rest = write_calls([ToolCall("1", "save", '{"text": "HOLE"}')], form).partition("HOLE")
    closer = fill(form.arguments.closer, key="text") if isinstance(form.arguments, Tags) else '"'
    replies = [
        ("", "\n"),
        ("<think>", " "),
        ("", begun),
        ("", begun + rest),
        (begun, "word "),
        (begun, closer + "w"),
        (begun, rest + "w"),
    ]
    for opening, repeated in replies:
        costs = []
        for chars in (1000, 10_000):
            work[0], text = 0, opening + repeated * (chars // len(repeated))
            parse_pieces([text[at : at + 16] for at in range(0, len(text), 16)], syntax_of(name))
            costs.append(work[0] / len(text))
        assert costs[1] < 1.5 * costs[0] + 1, (opening, repeated)
