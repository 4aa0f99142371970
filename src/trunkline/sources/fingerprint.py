"""Identifies a model by what its state depends on, never by its name."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from trunkline.errors import StartupError
from trunkline.sources.hub import SHARD_INDEX, weight_files


def fingerprint(folder: Path, settings_that_matter: Mapping[str, str], *, pickles: bool = False) -> bytes:
    """A hash of the settings, and of the contents of the config and the weights, if there are any."""
    names = {"config.json", *(path.name for path in folder.glob("*.safetensors"))}
    if (index := folder / SHARD_INDEX).is_file():
        names.add(index.name)
    with suppress(StartupError):  # random weights need no files
        # These may be shards in other folders, or a head's pickle.
        loaded = weight_files(folder, pickles=pickles)
        names |= {os.path.relpath(path, folder) for path in loaded if path.is_file()}
    contents = {name: _hash_file(folder / name) for name in names}
    return xxhash.xxh3_128_digest(json.dumps([contents, dict(settings_that_matter)], sort_keys=True).encode())


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
