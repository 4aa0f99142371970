"""Hashes files by content, and remembers the hashes of large ones, so that a start need not read them again.

A remembered hash is used only while all that `stat` says of its file is unchanged.
"""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from trunkline.errors import StartupError

logger = logging.getLogger(__name__)

_MIN_BYTES = 2**20
_MAX_REMEMBERED = 1024
# Timestamps tick as slowly as every two seconds, and a file server's clock may lag ours. A file that was
# written more recently than this could be written again and keep its timestamps.
_MIN_AGE_SECONDS = 60
_YEAR_2000 = 946_684_800  # read-only images give all their files one made-up date, usually in 1970 or 1980


def hash_files(paths: Iterable[Path]) -> list[str]:
    before = _load()
    remembered = dict(before)
    hashes = [_hash_file(path, remembered) for path in paths]
    if remembered != before:
        _save(dict(list(remembered.items())[-_MAX_REMEMBERED:]))
    return hashes


def _hash_file(path: Path, remembered: dict[str, str]) -> str:
    try:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            identity = f"{path.resolve()} {stat.st_dev} {stat.st_ino} {stat.st_size}"
            identity += f" {stat.st_mtime_ns} {stat.st_ctime_ns}"
            if identity in remembered:
                return remembered[identity]
            # Decided before reading: any write from now on gives an old file a new identity.
            is_old = _YEAR_2000 < max(stat.st_mtime, stat.st_ctime) < time.time() - _MIN_AGE_SECONDS
            if stat.st_size >= _MIN_BYTES:
                logger.info(
                    "hashing %s (%d MiB), to identify its stored cache", path.name, stat.st_size >> 20
                )
            digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if is_old and stat.st_size >= _MIN_BYTES:
        remembered[identity] = digest
    return digest


def _cache_file() -> Path:
    # Not inside a folder named trunkline, which is where people put --disk-cache.
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trunkline-file-hashes"


def _load() -> dict[str, str]:
    """The file holds a checksum and then JSON. It is ignored if it is damaged, or others may write to it."""
    with suppress(OSError, RuntimeError), _cache_file().open("rb") as file:  # RuntimeError: no home folder
        stat = os.fstat(file.fileno())
        checksum, _, content = file.read().partition(b"\n")
        is_private = stat.st_uid == os.geteuid() and not stat.st_mode & 0o022
        if is_private and checksum == xxhash.xxh3_128_hexdigest(content).encode():
            return dict(json.loads(content))
    return {}


def _save(remembered: dict[str, str]) -> None:
    content = json.dumps(remembered).encode()
    with suppress(OSError, RuntimeError):
        path = _cache_file()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name) as file:  # private to this user
            file.write(xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)
            file.flush()
            os.replace(file.name, path)  # closing then finds nothing to delete, which is an OSError too
