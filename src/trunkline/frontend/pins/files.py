"""Reads what `--pin` names: a text file, a folder of them, or a `/v1/prefixes` body in a JSON file."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trunkline.errors import EngineError, StartupError
from trunkline.frontend.fields import OBJECT
from trunkline.frontend.pins.prefix import Prefix, read_prefix
from trunkline.sources.files import MAX_FILE_BYTES, read_text
from trunkline.text.calls import dump

logger = logging.getLogger(__name__)

# In a folder, such a file must be UTF-8 text. Any other is left out if it is not.
_TEXT_SUFFIXES = {
    ".txt",
    ".md",
    ".markdown",
    ".mdx",
    ".rst",
    ".adoc",
    ".tex",
    ".csv",
    ".tsv",
    ".htm",
    ".html",
}
# Hidden files, and the locks and old copies that editors leave.
_IGNORED_NAME = re.compile(r"(\.|~\$).*|#.*#|.*(~|\.(bak|orig|swp|tmp))", re.IGNORECASE | re.DOTALL)
_NAMED_IN_WARNING = 5


def read_pin_files(paths: Sequence[Path]) -> dict[Path, Prefix]:
    prefixes = {path: read_pin_file(path) for path in paths}
    path_by_name: dict[str, Path] = {}
    for path, prefix in prefixes.items():
        if (other := path_by_name.setdefault(prefix.name, path)) != path:
            raise StartupError(f"--pin {path} and --pin {other} would both be named {prefix.name!r}")
    return prefixes


def read_pin_file(path: Path) -> Prefix:
    with naming_pin_file(path):
        if path.is_dir():
            return _as_system_message(Path(os.path.abspath(path)).name, _read_folder(path))
        text = read_text(path, MAX_FILE_BYTES)
        if path.suffix.lower() == ".json":
            return read_prefix({"name": path.stem, **OBJECT.check(json.loads(text), "")})
        if not text.strip():
            raise ValueError("the file is empty")
        return _as_system_message(path.stem, _without_last_blank_lines(text))


@contextmanager
def naming_pin_file(path: Path) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise StartupError(f"--pin {path} is not JSON: {error}") from None
    except (ValueError, OSError, RecursionError, EngineError) as error:
        raise StartupError(f"--pin {path}: {error}") from None


def _as_system_message(name: str, content: str) -> Prefix:
    return read_prefix({"name": name, "messages": [{"role": "system", "content": content}]})


def _without_last_blank_lines(text: str) -> str:
    end = len(text.rstrip())
    return text[:end] + text[end:].partition("\n")[0]


def _read_folder(folder: Path) -> str:
    """Each text file under its name."""
    documents, left_out, size_chars = [], [], 0
    for path in _files_in(folder):
        name = path.relative_to(folder).as_posix()
        if (text := _read_if_text(path)) is None:
            left_out.append(name)
        elif text.strip():
            documents.append(f"<document name={dump(name)}>\n{_without_last_blank_lines(text)}\n</document>")
            if (size_chars := size_chars + len(text)) > MAX_FILE_BYTES:
                raise ValueError(f"its text is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    if left_out:
        names = ", ".join(map(repr, left_out[:_NAMED_IN_WARNING])) + " ..." * (
            len(left_out) > _NAMED_IN_WARNING
        )
        logger.warning("--pin %s leaves out %d that are not text files: %s", folder, len(left_out), names)
    if not documents:
        raise ValueError("the folder has no text files")
    return "\n\n".join(documents)


def _files_in(folder: Path) -> Iterator[Path]:
    """At any depth, in the order of their names whatever their case. Not hidden ones, nor linked folders."""
    for path in sorted(folder.iterdir(), key=lambda path: (path.name.casefold(), path.name)):
        if _IGNORED_NAME.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path)
        else:
            yield path


def _read_if_text(path: Path) -> str | None:
    if (
        path.exists() and not path.is_file()
    ) or path.suffix.lower() == ".pdf":  # whose bytes may all be ASCII
        return None
    try:
        return read_text(path, MAX_FILE_BYTES)
    except StartupError:
        if path.suffix.lower() in _TEXT_SUFFIXES or (path.exists() and not os.access(path, os.R_OK)):
            raise
        return None
