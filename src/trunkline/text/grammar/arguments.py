"""Writes the grammar of one tool's arguments, in any call format: JSON, literals or tags."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from llguidance import regex_to_lark

from trunkline.text import schema
from trunkline.text.calls import dump
from trunkline.text.formats.description import COMPACT_JSON, JSON, Literals, Tags
from trunkline.text.formats.markers import fill
from trunkline.text.formats.writing import tag_markers, write_literal, write_tag_value
from trunkline.text.grammar.keywords import has_unenforceable_pattern, restrictions, standalone
from trunkline.text.grammar.rules import ANYTHING, GrammarRules, either, quote, unenforceable
from trunkline.text.schema import Option, Schema

# Patterns for keys that the schema does not list, in each kind of format.
_QUOTED_KEY = r"""/[^"'\\\x00-\x1f]{1,128}/"""
_KEY_IN_TAG = r'/[^\s<>"\/\x00-\x1f]([^<>"\x00-\x1f]{0,126}[^\s<>"\x00-\x1f])?/'
_BARE_KEY = r"""/[^\s,:(){}\[\]<>"'=\x00-\x1f][^,:(){}\[\]<>"'=\x00-\x1f]{0,127}/"""
_ANY_KEY = "\0"
_MAX_IN_ANY_ORDER = 63  # llguidance has a bit for each, and one says whether any has been written
_MAX_REPEATS = 2**16
# The keywords that we can enforce outside JSON. For JSON, llguidance knows more.
_KEYWORDS = {
    *("type", "nullable", "properties", "required", "additionalProperties"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
}
_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
)
_HOURS = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOURS})"
_HOST = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD])+|P([0-9]+[YMD])*T([0-9]+[HMS])+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": rf"{_HOST}(\.{_HOST})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}(\.{_HOST})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-~]+",
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^]\\])*+\]?|[()|]", re.DOTALL)
_PYTHON_STRING = r"""/"([^"\\]|\\["'\\ntr])*"|'([^'\\]|\\["'\\ntr])*'/"""


class ArgumentGrammar:
    def __init__(
        self, rules: GrammarRules, style: Literals | Tags, root: Any, field: str, *, strict: bool
    ) -> None:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        self._rules = rules
        self._style = style
        self._root = root
        self._field = field
        self._strict = strict
        # The style of nested values. Templates often write Python's syntax for JSON, so both are allowed.
        self._inner = style if isinstance(style, Literals) and style.raw_quote else JSON
        self._by_node: dict[tuple[int, str | None], tuple[str, Any]] = {}

    def write(self) -> str:
        alternatives = []
        for option in self._options(self._root):
            # JSON Schema allows any other key by default, which no tool means.
            is_closed = bool(option.get("properties")) or option.keys() <= {"type", "properties", "required"}
            option = {"type": "object", **({"additionalProperties": False} if is_closed else {}), **option}
            if self._style.is_json and not self._is_enforceable(option):
                alternatives.append(self._json(option))
                continue
            self._require_enforceable(option)
            if isinstance(self._style, Tags):
                alternatives.append(self._members(option, self._tag, ""))
            else:
                alternatives.append(self._object(option, self._style))
        return either(*alternatives)

    def _options(self, node: Any) -> list[Option]:
        options = Schema([node], self._root).options
        if options is None and self._strict:
            raise unenforceable(self._field, "it is endless")
        self._rules.may_expand |= len(options or ()) != 1 or (isinstance(node, Mapping) and "$ref" in node)
        restricted: list[Option] = [restrictions(option, strict=self._strict) for option in options or [{}]]
        return [option for option in restricted if not has_unenforceable_pattern(option)] or restricted

    def _json(self, node: Any) -> str:
        prepared = standalone(node, self._root, self._field, strict=self._strict)
        return self._rules.json(prepared, strict=self._strict, compact=self._style == COMPACT_JSON)

    def _is_enforceable(self, option: Option) -> bool:
        return not self._strict or option.keys() <= _KEYWORDS

    def _require_enforceable(self, option: Option) -> None:
        """For places where the format cannot fall back on llguidance's JSON grammar."""
        if not self._is_enforceable(option):
            problem = f"{min(option.keys() - _KEYWORDS)}, in this model's format for calls"
            raise unenforceable(self._field, problem)

    def _rule_for(self, node: Any, key: str | None, write: Callable[[], str]) -> str:
        """Returns the node's rule. It is named before it is written, since a schema may refer to itself."""
        if (id(node), key) not in self._by_node:
            name = self._rules.new_name()
            self._by_node[id(node), key] = name, node  # keeping the node keeps its id from being used again
            self._rules.define(name, write())
        return self._by_node[id(node), key][0]

    def _members(self, option: Option, member: Callable[[str, Any], str], comma: str) -> str:
        """Allows the members in any order, since models follow their template's or their own."""
        rules, required = self._rules, set(map(str, schema.as_list(option.get("required"))))
        listed = schema.as_mapping(option.get("properties"))
        properties = {key: node for key, node in listed.items() if node is not False}
        properties |= dict.fromkeys(sorted(required - properties.keys()), True)
        if not properties:
            others = option.get("additionalProperties", True)
            other = None if others is False else member(_ANY_KEY, others)
            return f"({other} ({quote(comma)} {other})*)?" if other else '""'
        members = {key: rules.rule(member(key, node)) for key, node in properties.items()}
        if len(members) > _MAX_IN_ANY_ORDER:
            first = later = '""'  # the members from here on, when none has been written and when some have
            for key, written in reversed(members.items()):
                written = rules.rule(f"{written} {later}")
                first = written if key in required else rules.rule(f"{written} | {first}")
                later = rules.rule(f"{quote(comma)} {written}" + ("" if key in required else f" | {later}"))
            return first
        # The rule's parameter has a bit for each member that has been written. The required ones come first.
        ordered = [members[key] for key in sorted(members, key=lambda key: key not in required)]
        rest = rules.new_name()
        is_whole = f" %if is_ones([0:{len(required)}])" if required else ""
        more = [
            f"{quote(comma)} {each} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, each in enumerate(ordered)
        ]
        rules.define(f"{rest}::_", " | ".join([f'""{is_whole}', *more]))
        firsts = [f"{each} {rest}::{1 << bit:#x}" for bit, each in enumerate(ordered)]
        return rules.rule(" | ".join(firsts if required else ['""', *firsts]))

    def _keyed(self, marker: str, any_key: str = _KEY_IN_TAG) -> str:
        return f" {any_key} ".join(map(self._rules.marker, marker.split(_ANY_KEY)))

    def _object(self, option: Option, style: Literals) -> str:
        is_inner_json = style.is_json and not self._style.is_json

        def member(key: str, node: Any) -> str:
            shown = dump(key)[1:-1] if style.is_json and key != _ANY_KEY else key
            spellings = [fill(style.key, key=shown), *([f"'{shown}': "] if is_inner_json else [])]
            keyed = (self._keyed(each, _QUOTED_KEY if style.is_json else _BARE_KEY) for each in spellings)
            return f"{either(*keyed)} {self._literal(node)}"

        opening, closing = map(quote, style.brackets)
        return f"{opening} {self._members(option, member, style.comma)} {closing}"

    def _literal(self, node: Any) -> str:
        if self._style.is_json:
            return self._json(node)

        def write() -> str:
            options = self._options(node)
            return either(*(self._literal_of(option, kind) for option in options for kind in _kinds(option)))

        return self._rule_for(node, None, write)

    def _literal_of(self, option: Option, kind: str) -> str:
        rules, raw_quote = self._rules, self._inner.raw_quote
        if (choices := _choices(option, kind)) is not None:
            spellings = [write_literal(value, self._inner) for value in choices]
            if not raw_quote or kind == "null":
                spellings += map(repr, choices)  # Python's syntax
            return either(*map(rules.marker, spellings))
        if kind in ("integer", "number") or not self._is_enforceable(option):
            return self._json({**option, "type": kind, "nullable": False})
        if kind == "object":
            return self._object(option, self._inner)
        if kind == "array":
            return f'"[" {self._items(option, self._literal, self._inner.comma)} "]"'
        if raw_quote:
            return f"{rules.marker(raw_quote)} {self._bare_string(option, raw_quote)}"
        pattern, as_json = self._pattern(option), self._json({**option, "type": kind, "nullable": False})
        if pattern is None:
            return either(as_json, _PYTHON_STRING)
        return either(as_json, rules.terminal(rf""""'" ({pattern} & /[^'\\]*/) "'" """))

    def _items(self, option: Option, item: Callable[[Any], str], comma: str) -> str:
        least, most = _count(option.get("minItems")) or 0, _count(option.get("maxItems"))
        self._rules.may_expand |= bool(least or most)
        # So many items get rules of their own. The first has no comma.
        count = max(len(schema.prefix_of(option)), 1)
        if schema.item_of(option, count) is False:
            most = min(len(schema.prefix_of(option)), _MAX_REPEATS if most is None else most)
        rest = ""
        if most is None or most > count:
            bounds = f"{max(least - count, 0)},{'' if most is None else most - count}"
            rest = f"({quote(comma)} {item(schema.item_of(option, count))}){{{bounds}}}"
        for index in reversed(range(count if most is None else min(count, most))):
            written = f"{quote(comma) if index else ''} {item(schema.item_of(option, index))} {rest}"
            rest = self._rules.rule(written if index < least else f"({written})?")
        return rest or '""'

    def _tag(self, key: str, node: Any) -> str:
        def write() -> str:
            options = self._options(node)
            return either(*(self._tag_of(key, option, kind) for option in options for kind in _kinds(option)))

        return self._rule_for(node, key, write)

    def _tag_of(self, key: str, option: Option, kind: str) -> str:
        tags = self._style
        assert isinstance(tags, Tags)
        opener, closer = tag_markers(key, kind, tags)
        choices = _choices(option, kind)
        if kind == "string" and choices is None:
            self._require_enforceable(option)
            # A key that the model makes up is not known here, so only what precedes it can end the text.
            end, hole, after = closer.rstrip().partition(_ANY_KEY)
            rest = self._keyed(hole + after + closer[len(closer.rstrip()) :])
            return f"{self._keyed(opener)} {self._bare_string(option, end)} {rest}"
        is_nested = tags.nested and self._is_enforceable(option)
        if choices is not None and (kind == "string" or tags.nested):
            value = either(*(self._rules.marker(write_tag_value(choice, tags)) for choice in choices))
        elif is_nested and kind == "object":
            value = self._members(option, self._tag, "")
        elif is_nested and kind == "array":
            value = self._items(option, partial(self._tag, "item"), "")
        else:
            value = self._literal_of(option, kind)
        return f"{self._keyed(opener)} {value} {self._keyed(closer)}"

    def _bare_string(self, option: Option, end: str) -> str:
        if (pattern := self._pattern(option)) is None:
            return self._rules.text_through(end)
        return self._rules.matching_through(pattern, end)

    def _pattern(self, option: Option) -> str | None:
        """Returns a terminal for the allowed strings, or None if all are allowed."""
        patterns = [f"^({_FORMATS[option['format']]})$"] if "format" in option else []
        patterns += [str(option["pattern"])] if "pattern" in option else []
        least, most = _count(option.get("minLength")), _count(option.get("maxLength"))
        if least or most is not None:
            patterns.append(f"^(?s:.){{{least or 0},{'' if most is None else most}}}$")
        self._rules.may_expand |= bool(patterns)
        return " & ".join(map(_whole_match, patterns)) or None


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless a branch of it has its own anchors."""
    branches, depth, start = [], 0, 0
    for piece in _PATTERN_PIECE.finditer(pattern):
        depth += (piece[0] == "(") - (piece[0] == ")")
        if piece[0] == "|" and not depth:
            branches.append(pattern[start : piece.start()])
            start = piece.end()
    return either(*map(_whole_branch, [*branches, pattern[start:]]))


def _whole_branch(branch: str) -> str:
    is_anchored = branch.endswith("$") and not branch.endswith("\\$")
    inner = branch.removeprefix("^")[: -1 if is_anchored else None]
    before, after = ("" if anchored else ANYTHING for anchored in (branch.startswith("^"), is_anchored))
    return f"({before} /(?:{regex_to_lark(inner, 'dw')})/ {after})"


def _kinds(option: Option) -> list[str]:
    types = schema.types_of(option) or set(schema.TYPES)
    return [kind for kind in schema.TYPES if kind in types and _choices(option, kind) != []]


def _choices(option: Option, kind: str) -> list[Any] | None:
    """Returns all of the option's values of the type `kind`, or None if they cannot be listed."""
    listed = schema.choices_of(option)
    if listed is None or (kind == "null" and option.get("nullable") is True):
        return {"boolean": [True, False], "null": [None]}.get(kind)  # type: ignore[return-value]
    fitting = ("number", "integer") if kind == "number" else (kind,)
    return [each for each in listed if schema.type_of(each) in fitting]


def _count(value: Any) -> int | None:
    return min(value, _MAX_REPEATS) if isinstance(value, int) and value >= 0 else None
