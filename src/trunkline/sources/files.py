"""Reads text and JSON files, with errors that name the file."""

import json
import math
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError

MAX_FILE_BYTES = 32 * 2**20  # of a template, a pin or a config file


def read_text(path: Path, max_bytes: float = math.inf) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise StartupError(f"{path} is over the limit of {max_bytes / 2**20:g} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:  # UTF-16 without a byte-order mark passes for UTF-8
            raise UnicodeError("it has NUL bytes")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from None
    return text


def _untagged(content: dict[str, Any]) -> Any:
    """transformers writes a float that JSON lacks as {"__float__": "Infinity"}."""
    return float(str(content["__float__"])) if content.keys() == {"__float__"} else content


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_untagged)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content
