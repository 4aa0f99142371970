"""Finds a model's chat templates in its folder, ranked as transformers ranks them."""

import logging
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources.hub import MAX_FILE_BYTES, read_json, read_text

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def read_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """By name. A lone template is named "default"."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    templates = {name: read_text(path) for name, path in files.items() if path.is_file()}
    templates = templates or _by_name(tokenizer_config.get("chat_template"), folder / "tokenizer_config.json")
    # Only transformers' processors read this file, and they put it first.
    legacy, has_processor = (
        folder / "chat_template.json",
        any((folder / name).is_file() for name in _PROCESSOR_FILES),
    )
    if legacy.is_file() and (has_processor or not templates):
        return _by_name(read_json(legacy).get("chat_template"), legacy) or templates
    return templates


def read_override(path: Path) -> str:
    source = read_text(path, MAX_FILE_BYTES)
    if not source.strip():
        raise StartupError(f"--chat-template {path} is empty")
    # They may be an editor's, or the author's way to keep a line end, of which Jinja drops one.
    if source[len(source.rstrip()) :].count("\n") > 1:
        logger.warning("--chat-template %s ends with blank lines, which may then end every prompt", path)
    return source


def _by_name(entry: Any, path: Path) -> dict[str, str]:
    if entry is None or isinstance(entry, str):
        return {} if entry is None else {"default": entry}
    if isinstance(entry, list) and all(isinstance(each, dict) for each in entry):
        entry = {str(each.get("name")): each.get("template") for each in entry}
    if not isinstance(entry, dict) or not all(isinstance(source, str) for source in entry.values()):
        raise StartupError(f"{path}: chat_template must be a string, or a list of names with templates")
    return entry
