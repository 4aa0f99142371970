"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError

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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content
