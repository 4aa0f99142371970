"""Reads options as people type them, on the command line or as `LLM`'s arguments."""

import os
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.settings import CHOICES, Settings, parse_size

_SIZES = ("cache_size", "disk_cache_size")
_DRAFT_SIZES = ("draft_steps", "draft_topk", "draft_tokens")
_PATHS = ("chat_template", "disk_cache")
_INTEGERS = ("threads", "max_model_len", "cache_tokens", "page_size", *_SIZES, *_DRAFT_SIZES)
_NUMBERS = ("pin_budget", "host_cache_ratio")


def make_settings(model: str | os.PathLike[str], **flags: Any) -> Settings:
    """None leaves a flag at its default."""
    values = {name: _read(name, value) for name, value in flags.items() if value is not None}
    return Settings(model=os.fspath(model), **values)


def _read(name: str, value: Any) -> Any:
    if name in CHOICES:
        return str(value).strip().lower()
    if name in _SIZES and isinstance(value, str):
        return parse_size(value)
    if name in _PATHS:
        return _path(value)
    if name == "shared_cache":
        return str(value).strip()
    if name == "draft_model":
        return os.fspath(value)
    if name == "pin":
        return tuple(map(_path, [value] if isinstance(value, str | os.PathLike) else value))
    if name == "api_key":
        return tuple(value)
    if name in _INTEGERS and type(value) is not int:
        raise StartupError(f"{name} must be an integer, not {value!r}")
    if name in _NUMBERS and not isinstance(value, int | float):
        raise StartupError(f"{name} must be a number, not {value!r}")
    return value


def _path(value: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(value))
