"""The ways in which models write tool calls."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from trunkline.errors import RequestError

Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name
Found: TypeAlias = list[tuple[str, Any]]  # names, with their arguments

_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
# Escapes are passed over outside strings too, or each quote in an unclosed one would be tried as a start.
_PYTHON_PIECE = re.compile(r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|\\['"\\]|[][(){},]""", re.DOTALL)
_BETWEEN_JSON_CALLS = r'(?:\s*,\s*"id"\s*:\s*"\w*")?[][\s},;]*'
BRACES_IN_HEAD = 2  # at most, with the one that opens the arguments


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, as the model or the client wrote it


def dump(value: Any) -> str:
    """As chat templates write JSON, and as our grammars have models write it."""
    return json.dumps(value, ensure_ascii=False)


def read_arguments(arguments: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(read := json.loads(arguments), dict):
            dump(read).encode()  # an escape can make a lone surrogate, which would pass for a mark
            return read
    message = f"this model needs a call's arguments to be a JSON object, not {arguments[:100]!r}"
    raise RequestError(message, "messages")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls whose arguments are one JSON object, which can be passed on as it is written."""

    sign: str  # in a template's rendering of probe(key="value"), without white space
    opener: str  # empty if calls can only begin a reply
    closer: str = ""  # empty if they run to its end
    markers: tuple[str, ...]  # what a vocabulary may hold as special tokens
    call: tuple[str, str, str]  # before the name, between name and arguments, and after them
    around: tuple[str, str] = ("", "")  # all of a reply's calls
    separator: str | None  # None if a reply has one call at most
    short_ids: bool = False  # the template insists on nine letters or digits
    # All that comes before a call's arguments, with the name as its group.
    head: re.Pattern[str] | None = re.compile(
        _BETWEEN_JSON_CALLS + r'\{\s*"name"\s*:\s*"([^"\\{]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
    )

    def write(self, calls: Sequence[Call]) -> str:
        before, between, after = self.call
        written = (f"{before}{call.name}{between}{self._write(call.arguments)}{after}" for call in calls)
        return (self.separator or "").join(written).join(self.around)

    def _write(self, arguments: str) -> str:
        return arguments

    def read(self, body: str, schemas: Schemas) -> Found:
        """The calls in a finished stretch that `head` did not match. Empty if it is anything else."""
        try:
            calls = json.loads(body)
            found = [
                (call["name"], call.get("arguments", call.get("parameters", {})))
                for call in (calls if isinstance(calls, list) else [calls])
            ]
            found = [(name, json.loads(given) if isinstance(given, str) else given) for name, given in found]
            return found if all(name in schemas and isinstance(given, dict) for name, given in found) else []
        except (*_NOT_A_LITERAL, KeyError):
            return []

    @staticmethod
    def leftover(body: str) -> str:
        """What follows a streamed call's arguments, less the punctuation that ends the call."""
        return re.sub("^" + _BETWEEN_JSON_CALLS, "", body)


class XmlFormat(CallFormat):
    """Each argument has a tag, and only the tool's schema tells the string 1 from the number."""

    def read(self, body: str, schemas: Schemas) -> Found:
        function = re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", body, re.DOTALL)
        if function is None:
            return []
        properties = schemas.get(function[1], {}).get("properties") or {}
        arguments = {}
        for key, text in _read_parameters(function[2]):
            types, value = types_of(properties.get(key)), _read_literal(text.strip(), text)
            is_text = "string" in types and not (value is None and "null" in types)
            arguments[key] = text if is_text else value
        return [(function[1], arguments)]


def _read_parameters(body: str) -> Iterator[tuple[str, str]]:
    for parameter in body.split("</parameter>")[:-1]:
        # The second branch passes over an unclosed tag at once, so that it is not read again from within.
        tags = re.finditer(r"<parameter=(?:([^>\n]++)>\n?|[^>\n]*)", parameter)
        if tag := next((tag for tag in tags if tag[1]), None):
            yield tag[1], parameter[tag.end() :].removesuffix("\n")


class PythonFormat(CallFormat):
    """A list of calls with keyword arguments. Names need not be Python's, so `ast` reads only the values."""

    def _write(self, arguments: str) -> str:
        return ", ".join(f"{key}={dump(value)}" for key, value in read_arguments(arguments).items())

    def read(self, body: str, schemas: Schemas) -> Found:
        found: Found = []
        for text in _split_at_commas(body.strip().removeprefix("[").removesuffix("]")):
            call = re.fullmatch(r"([\w.-]+)\((.*)\)", text, re.DOTALL)
            pairs = [argument.partition("=") for argument in _split_at_commas(call[2])] if call else []
            if call is None or not all(equals for _, equals, _ in pairs):
                return super().read(body, schemas)  # these models write JSON when the prompt asks for it
            values = {key.strip(): _read_literal(text.strip(), text.strip("'\" ")) for key, _, text in pairs}
            found.append((call[1], values))
        return found


def types_of(schema: Any) -> set[str]:
    """The JSON types that a schema names."""
    if not isinstance(schema, Mapping):
        return set()
    named, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    return types.union(*map(types_of, options)) if isinstance(options, list) else types


def _read_literal(text: str, otherwise: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(*_NOT_A_LITERAL):
            value = read(text)
            json.dumps(value, allow_nan=False)
            return value
    return otherwise


def _split_at_commas(text: str) -> Iterator[str]:
    """At those outside brackets and quotes."""
    depth = start = 0
    for piece in _PYTHON_PIECE.finditer(text):
        depth += (piece[0] in "[({") - (piece[0] in "])}")
        if piece[0] == "," and depth == 0:
            yield text[start : piece.start()].strip()
            start = piece.end()
    if last := text[start:].strip():
        yield last


# Qwen 2 and 3, and ours for templates that know no tools.
HERMES = CallFormat(
    sign='<tool_call>{"name":"probe","arguments":{"key":"value"}}',
    opener="<tool_call>",
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    call=('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    separator="\n",
)
LLAMA = CallFormat(
    sign='{"name":"probe","parameters":{"key":"value"}}',
    opener="",
    markers=(),
    call=('{"name": "', '", "parameters": ', "}"),
    separator=None,
)
MISTRAL_LIST = CallFormat(
    sign='[TOOL_CALLS][{"name":"probe","arguments":{"key":"value"}',
    opener="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]",),
    call=('{"name": "', '", "arguments": ', "}"),
    around=("[TOOL_CALLS][", "]"),
    separator=", ",
    short_ids=True,
)
MISTRAL = CallFormat(
    sign='[ARGS]{"key":"value"}',
    opener="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    call=("[TOOL_CALLS]", "[ARGS]", ""),
    separator="",
    short_ids=True,
    head=re.compile(r"\s*(?:\[TOOL_CALLS\])?([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)"),
)
QWEN_XML = XmlFormat(
    sign="<tool_call><function=probe><parameter=key>value",
    opener="<tool_call>",
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    call=("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
    separator="\n",
    head=None,
)
LFM = PythonFormat(
    sign="<|tool_call_start|>[probe(key=",
    opener="<|tool_call_start|>",
    closer="<|tool_call_end|>",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    call=("", "(", ")"),
    around=("<|tool_call_start|>[", "]<|tool_call_end|>"),
    separator=", ",
    head=None,
)
FORMATS = (HERMES, LLAMA, MISTRAL_LIST, MISTRAL, QWEN_XML, LFM)
# Llama 3 may put a token before a call, which a reply shows only with its special tokens.
CALL_MARKERS = frozenset(["<|python_tag|>", *(marker for calls in FORMATS for marker in calls.markers)])
