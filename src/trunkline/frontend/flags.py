"""Reads settings as people write them: on the command line, in a config file or as `LLM`'s arguments."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.frontend.foreign_flags import FOREIGN_FLAGS, FOREIGN_VALUES
from trunkline.settings import FLAGS, Flag, Settings
from trunkline.sources.files import MAX_FILE_BYTES, read_text

_TYPE_NAMES = {int: "an integer", float: "a number", str: "a string", Path: "a path"}


def make_settings(model: str | os.PathLike[str] | None, **flags: Any) -> Settings:
    """A flag that is None comes from the `config` file, or else has its default.

    The file's keys that are not among `flags` are checked but not used, so one file serves every command.
    """
    flags["model"] = model
    values = {name: _read(FLAGS[name], value) for name, value in flags.items() if value is not None}
    if "config" in values:
        in_file = _read_config_file(values["config"])
        values = {name: value for name, value in in_file.items() if name in flags} | values
    if "model" not in values:
        raise StartupError("the model is missing: give MODEL, or set model in a config file")
    try:
        return Settings(**values)
    except StartupError as error:  # each value is valid by now, so two of them disagree
        hint = f" (see also {values['config']})" if "config" in values else ""
        raise StartupError(f"{error}{hint}") from None


def advice_on(name: str, spell: Callable[[str], str] = str) -> str:
    """What to use for a name that is not a setting. `spell` writes a setting's name as this user would."""
    if foreign := FOREIGN_FLAGS.get("--" + name.lower().replace("_", "-")):
        return re.sub(
            r"(?<!fleet )--([a-z-]+)", lambda flag: spell(flag[1].replace("-", "_")), foreign.advice
        )
    return f"the nearest is {spell(get_close_matches(name.lower(), FLAGS, n=1, cutoff=0)[0])}"


def _read_config_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".yaml", ".yml"):  # as vLLM's is
        raise StartupError(f'{path} is YAML, and --config takes TOML, with lines such as host = "0.0.0.0"')
    try:
        table = tomllib.loads(read_text(path, MAX_FILE_BYTES))
    except (ValueError, RecursionError) as error:  # tomllib gives the place, and quotes no value
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        try:
            if name not in FLAGS:
                raise StartupError(f"there is no such setting; {advice_on(name)}")
            if name == "config":
                raise StartupError("a config file cannot name another")
            if name in values:
                raise StartupError("it is given twice, with dashes and with underscores")
            values[name] = _read(FLAGS[name], value)
        except StartupError as error:
            raise StartupError(f"{path}, key {key!r}: {error}") from None
    return values


def _read(flag: Flag, value: Any) -> Any:
    if flag.repeatable:
        is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        value = tuple(_read_one(flag, each) for each in (value if is_list else [value]))
    else:
        value = _read_one(flag, value)
    flag.validate(value)
    return value


def _read_one(flag: Flag, value: Any) -> Any:
    wanted = flag.value_type
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if flag.choices and not isinstance(value, list | dict):
        word = str(value).strip().lower()
        return FOREIGN_VALUES.get(flag.name, {}).get(word, word)
    if isinstance(value, str) and flag.parse:
        return flag.parse(value)
    if isinstance(value, str) and wanted is Path:
        return Path(os.path.expanduser(value))
    if isinstance(value, int | float if wanted is float else wanted) and not isinstance(value, bool):
        return value
    # A list or a table may hold a secret that was meant for another key.
    given = "" if flag.secret or isinstance(value, list | dict) else f", not {value!r}"
    raise StartupError(f"{flag.name} must be {_TYPE_NAMES[wanted]}{given}")
