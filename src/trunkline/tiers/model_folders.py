"""Where a server's extra models keep their disk tiers: each in a folder of its own, inside the first's.

Two engines cannot share a folder, since each keeps the index in memory. This module imports no torch.
"""

import hashlib
import re
from pathlib import Path

_PREFIX = "trunkline-model-"


def model_folder(server_folder: Path, name: str) -> Path:
    name = name.casefold()
    readable = re.sub(r"[^a-z0-9.]+", "-", name)[:64]
    return server_folder / f"{_PREFIX}{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def server_folder_of(folder: Path) -> Path:
    return folder.parent if folder.name.startswith(_PREFIX) else folder


def model_folders_in(server_folder: Path) -> list[Path]:
    """With those of models that this run does not have."""
    return sorted(server_folder.glob(f"{_PREFIX}*"))
