"""Finds a model's files, in a folder or on the Hugging Face hub, and reads text and JSON files."""

import json
import math
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError

MAX_FILE_BYTES = 32 * 2**20  # of a template or a pin
# Nothing that can hold code or a pickle is ever fetched.
_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


def locate_model(model: str, *, weights: bool = True) -> Path:
    """The folder that holds `model`, downloaded if need be."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"{model} is a file: name a folder with config.json and safetensors weights")
    if not folder.is_dir():
        folder = _download(model, _TEXT_FILES + _WEIGHT_FILES * weights)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json: Trunkline loads Hugging Face safetensors models")
    return folder


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"the model folder {model} does not exist")
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{model} is not a folder, nor a model that the hub could give: {cause}") from None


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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content
