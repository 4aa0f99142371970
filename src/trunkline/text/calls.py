"""A tool call, in no protocol's words and no template's."""

import contextlib
import json
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object, but a client's history may hold any text


def dump(value: Any) -> str:
    """As chat templates write JSON, and as our grammars have models write it."""
    return json.dumps(value, ensure_ascii=False)


def whole_characters(text: str) -> str:
    """Joins pairs of surrogates, and replaces lone ones."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_arguments(arguments: str) -> dict[str, Any]:
    """For a template that needs an object. Any other text is shown to the model as one argument."""
    with contextlib.suppress(ValueError, RecursionError):
        # An escape can make a lone surrogate, which would pass for a mark.
        read = json.loads(whole_characters(dump(json.loads(arguments, strict=False))))
        if isinstance(read, dict):
            return read
    return {"arguments": arguments}
