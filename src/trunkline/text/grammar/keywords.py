"""Prepares a part of a JSON schema for llguidance."""

import re
from collections.abc import Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.schema import follow

_HOLDS_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "contains"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
)
_NAMES_SCHEMAS = frozenset({"properties", "patternProperties"})
# These restrict no value. Definitions are added back when something refers to them.
_ANNOTATIONS = frozenset(
    {"$defs", "definitions", "$schema", "$id", "$comment", "title", "description", "default", "examples"}
    | {"discriminator", "deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType"}
)
# Any other format, such as pydantic's "path", is only a label.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # lookarounds, back references and word boundaries
_DOTS_IN_EMAIL = r"(?!\.)(?!.*\.\.)"  # part of zod's email pattern; the format already implies it
_MAX_NODES = 2**15


def restrictions(node: Mapping[str, Any], *, strict: bool) -> dict[str, Any]:
    """Returns the keywords of `node` that are to be enforced."""
    kept = {key: value for key, value in node.items() if key not in _ANNOTATIONS}
    if "discriminator" in node and "oneOf" in kept:
        kept["anyOf"] = kept.pop("oneOf")  # the tag makes them exclusive, which llguidance cannot see
    if kept.get("format") not in _FORMATS:
        kept.pop("format", None)
    if kept.get("format") == "email" and isinstance(kept.get("pattern"), str):
        kept["pattern"] = kept["pattern"].replace(_DOTS_IN_EMAIL, "", 1)
    if isinstance(kept.get("anyOf"), list):  # zod's "undefined"
        kept["anyOf"] = [option for option in kept["anyOf"] if option != {"not": {}}]
    if not strict and has_unenforceable_pattern(kept):
        del kept["pattern"]
    elif strict and isinstance(options := kept.get("anyOf"), list):
        # The remaining options still fit, as for a Decimal.
        kept["anyOf"] = [option for option in options if not has_unenforceable_pattern(option)] or options
    return kept


def has_unenforceable_pattern(node: Any) -> bool:
    """Whether it has a pattern that no grammar can enforce."""
    pattern = str(node.get("pattern")) if isinstance(node, Mapping) else ""
    is_email = isinstance(node, Mapping) and node.get("format") == "email"
    return bool(_NOT_REGULAR.search(pattern.replace(_DOTS_IN_EMAIL, "", 1) if is_email else pattern))


def standalone(node: Any, root: Any, field: str, *, strict: bool) -> dict[str, Any]:
    """Returns a copy of `node` with the definitions that it needs from `root`, and no others."""
    numbers: dict[str, int] = {}
    references: list[str] = []
    nodes_left = _MAX_NODES

    def copy(node: Any) -> Any:
        nonlocal nodes_left
        if (nodes_left := nodes_left - 1) < 0:
            raise RequestError(f"{field} has a schema of over {_MAX_NODES} parts to enforce", field)
        if isinstance(node, list):
            return [copy(each) for each in node]
        if not isinstance(node, Mapping):
            return node
        copied = restrictions(node, strict=strict)
        for key, value in copied.items():
            if key in _HOLDS_SCHEMAS:
                copied[key] = copy(value)
            elif key in _NAMES_SCHEMAS and isinstance(value, Mapping):
                copied[key] = {name: copy(each) for name, each in value.items()}
            elif key == "$ref" and follow(value, root) is not None:
                if numbers.setdefault(value, len(numbers)) == len(references):
                    references.append(value)
                copied[key] = f"#/$defs/{numbers[value]}"
        if copied.pop("nullable", None) is True:  # OpenAPI's keyword
            return {"anyOf": [copied, {"type": "null"}]}
        return copied

    copied = copy(node if isinstance(node, Mapping) else {})
    # `copy` appends to `references` while we iterate over it.
    definitions = {str(numbers[reference]): copy(follow(reference, root)) for reference in references}
    return {**copied, "$defs": definitions} if definitions else dict(copied)
