"""Other servers' fields for constraining an answer. Every route accepts them all."""

import json
from collections.abc import Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.chat.tools import ANY_OBJECT, SCHEMA
from trunkline.text.grammar.answers import AnswerFormat, AnswerKind
from trunkline.text.grammar.rules import MAX_GRAMMAR_CHARS

_MAX_CHOICES = 2**15
_SOURCE = ft.string(0, MAX_GRAMMAR_CHARS)


def _format_of(kind: AnswerKind, content: ft.FieldType) -> ft.FieldType:
    """Its check returns a list of one format, or of none for an empty string."""

    def check(value: Any, name: str) -> list[AnswerFormat]:
        checked = content.check(value, name)
        return [AnswerFormat(kind, checked, name)] if checked else []

    return ft.FieldType(check, content.schema)


def _check_schema_text(value: str, name: str) -> Any:
    if not _SOURCE.check(value, name):
        return None
    try:
        schema = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not a schema in JSON: {error}", name) from None
    return _SCHEMA.check(schema, name)


def _check_choices(value: Any, name: str) -> Any:
    choices = _CHOICE_LIST.check(value, name)
    if sum(map(len, choices)) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"{name} is too long: the limit is {MAX_GRAMMAR_CHARS} characters", name)
    return choices


_SCHEMA = ft.converted(SCHEMA, lambda schema: schema or ANY_OBJECT)  # as llama.cpp reads an empty one
_CHOICE_LIST = ft.list_of(_SOURCE, 1, _MAX_CHOICES)
_JSON = _format_of("schema", ft.string_or(ft.FieldType(_check_schema_text, _SOURCE.schema), _SCHEMA))
_REGEX = _format_of("regex", _SOURCE)
_CHOICES = _format_of("choices", ft.FieldType(_check_choices, _CHOICE_LIST.schema))
_GRAMMAR = _format_of("grammar", _SOURCE)
_OUTPUT_KINDS = {
    "json": _JSON,
    "regex": _REGEX,
    "choice": _CHOICES,
    "grammar": _GRAMMAR,
    "json_object": _format_of("schema", ft.converted(ft.BOOLEAN, lambda is_on: is_on and ANY_OBJECT)),
}
_OUTPUT_FIELDS = {
    **_OUTPUT_KINDS,
    "structural_tag": ft.unsupported(""),
    "whitespace_pattern": ft.unsupported(),
    "disable_additional_properties": ft.unsupported(False),
    **dict.fromkeys(["disable_any_whitespace", "disable_fallback", "_backend_was_auto"], ft.BOOLEAN),
    "_backend": ft.STRING,
}
_OUTPUTS = ft.record(_OUTPUT_FIELDS)


def _check_structured_outputs(value: Any, name: str) -> list[AnswerFormat]:
    """Refuses unknown keys, since a misspelled one would leave the answer free."""
    checked = _OUTPUTS.check(value, name)
    for key in value.keys() - _OUTPUT_FIELDS.keys():
        ft.refuse(name, f"keyed by {' or '.join(_OUTPUT_KINDS)}", key)
    return [each for kind in _OUTPUT_KINDS for each in checked.get(kind, ())]


_STRUCTURED_OUTPUTS = ft.FieldType(
    _check_structured_outputs, {**(_OUTPUTS.schema or {}), "additionalProperties": False}
)
_OLLAMA_JSON = ft.converted(ft.one_of("json", ""), lambda word: word and ANY_OBJECT)

ANSWER_FORMAT_FIELDS = {
    # vLLM
    "structured_outputs": _STRUCTURED_OUTPUTS,
    "guided_json": _JSON,
    "guided_regex": _REGEX,
    "guided_choice": _CHOICES,
    "guided_grammar": _GRAMMAR,
    # llama.cpp
    "json_schema": _JSON,
    "grammar": _GRAMMAR,
    # SGLang
    "regex": _REGEX,
    "ebnf": _GRAMMAR,
    # Ollama
    "format": _format_of("schema", ft.string_or(_OLLAMA_JSON, _SCHEMA)),
}


def read_answer_format(checked: Mapping[str, Any], format_field: str) -> AnswerFormat | None:
    """`format_field` is what the route calls the schema that `checked` has under "response_format"."""
    formats: list[AnswerFormat] = [each for name in ANSWER_FORMAT_FIELDS for each in checked.get(name, ())]
    if (schema := checked.get("response_format")) is not None:
        formats.insert(0, AnswerFormat("schema", schema, format_field))
    if len(formats) > 1:
        first, second = formats[0].field, formats[1].field
        raise RequestError(f"{second} and {first} each constrain the answer: give only one of them", second)
    return formats[0] if formats else None
