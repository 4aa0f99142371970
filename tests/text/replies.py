"""Runs the reply parser over text, cut up in several ways."""

import json

from trunkline.text.formats.description import ReasoningFormat
from trunkline.text.formats.table import CALL_FORMATS
from trunkline.text.parsing.parser import ReplyParser
from trunkline.text.reply import ReplySyntax, merge
from trunkline.text.schema import Schema

THINK = ReasoningFormat("<think>", "</think>")
STRING = {"type": "string"}
SAVE = {"type": "object", "properties": {"path": STRING, "text": STRING, "count": {"type": "integer"}}}


def syntax_of(calls="Qwen3.5", *, parameters=SAVE, reasoning=THINK, start="open", **others):
    schemas = {"save": Schema.of(parameters), "look": Schema.of({})}
    return ReplySyntax(reasoning, start, calls=CALL_FORMATS.get(calls), schemas=schemas, **others)


def parse_pieces(pieces, syntax, *, is_cut=False):
    """Each call as its name and arguments, and each other part as its kind and text."""
    parser = ReplyParser(syntax)
    parts = [part for piece in pieces for part in parser.add(piece)] + parser.finish(is_cut=is_cut)
    return [(part.name, json.loads(part.text)) if part.name else part[:2] for part in merge(parts)]


def parse(text, calls="Qwen3.5", *, is_cut=False, **syntax):
    """Checks that the result is the same however the text is cut up."""
    first, *others = (
        parse_pieces(
            [text[at : at + size] for at in range(0, len(text), size)],
            syntax_of(calls, **syntax),
            is_cut=is_cut,
        )
        for size in (1, 2, 3, 7, len(text) + 1)
    )
    assert all(json.dumps(other) == json.dumps(first) for other in others)
    return first
