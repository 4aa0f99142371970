"""A tool call, independent of any protocol or template."""

import contextlib
import json
from typing import Any, NamedTuple

from trunkline.text.surrogates import mend


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object, but a client's history may hold any text


def dump(value: Any) -> str:
    """Writes JSON as chat templates do, and as our grammars make models write it."""
    return json.dumps(value, ensure_ascii=False)


def in_openai_format(call: ToolCall, arguments: Any) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def read_arguments(arguments: str) -> dict[str, Any]:
    """Parses arguments for a template that needs an object. Any other text becomes a single argument."""
    with contextlib.suppress(ValueError, RecursionError):
        # An escape can produce a lone surrogate, which would be mistaken for a mark (see markup.py).
        read = json.loads(mend(dump(json.loads(arguments, strict=False))))
        if isinstance(read, dict):
            return read
    return {"arguments": arguments}
