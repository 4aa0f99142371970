"""Identifies a model by what its state depends on, never by its name."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import xxhash

from trunkline.errors import StartupError
from trunkline.hub import read_json


def fingerprint(folder: Path, settings_that_matter: Mapping[str, str]) -> bytes:
    """A hash of the settings, and of the contents of the config and the weights, if there are any."""
    names = {"config.json", *(path.name for path in folder.glob("*.safetensors"))}
    if (index := folder / "model.safetensors.index.json").is_file():  # it may name shards in other folders
        shards = set(read_json(index).get("weight_map", {}).values())
        names |= {index.name, *(name for name in shards if (folder / name).is_file())}
    contents = {name: _hash_file(folder / name) for name in names}
    return xxhash.xxh3_128_digest(json.dumps([contents, dict(settings_that_matter)], sort_keys=True).encode())


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
