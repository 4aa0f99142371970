"""The folders under one `--disk-cache`: a lone server's own, and one for each replica of a fleet.

A run uses only some of them. So before it starts, every folder is brought up to the latest pins and
flushes that any of them has, and a flush also erases the folders that no server is using. Extra models'
folders lie inside these. They have pins of their own, and share only the erasing.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from trunkline.tiers.disk.folder import LOCK_PATIENCE_SECONDS, DiskFolder, try_lock
from trunkline.tiers.disk.index import Index, IndexContents
from trunkline.tiers.disk.pins import PinTable
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.model_folders import model_folders_in, server_folder_of
from trunkline.tiers.shared.flush_record import FlushRecord

_REPLICA_NAME = re.compile(r"replica-\d+")
_FLEET_MARK = "trunkline-fleet"  # without it, folders of that name may be unrelated servers'
_TURN_PATIENCE_SECONDS = 60.0


class _Member(NamedTuple):
    folder: DiskFolder
    contents: IndexContents
    flushes: FlushRecord
    used_at: int


def divide(root: Path, count: int) -> list[Path]:
    """The folders for a fleet's replicas, ready for them to start."""
    root, log = root.expanduser(), FaultLog("disk cache")
    folders = [root / f"replica-{number}" for number in range(1, count + 1)]
    with log.surviving("cannot use the folder"):
        root.mkdir(0o700, parents=True, exist_ok=True)
        (root / _FLEET_MARK).touch(0o600)
    reconcile(root, folders, log)
    return folders


def reconcile(root: Path, starting: Sequence[Path], log: FaultLog) -> None:
    """`starting` are about to be used, and may be new. A folder that cannot be locked is left as it is."""
    paths = [path.expanduser() for path in starting]
    with log.surviving("cannot list the folder"):
        paths += [path for path in _used_folders(root.expanduser()) if path not in paths]
    if len(paths) == 1:
        return
    members, deadline = [], time.monotonic() + LOCK_PATIENCE_SECONDS
    with ExitStack() as locks:
        for folder in map(DiskFolder, paths):
            with log.surviving("cannot compare a folder's pins and flushes with the others'"):
                locks.callback(folder.release)
                used_at = folder.path.stat().st_mtime_ns if folder.path.exists() else 0
                folder.acquire(deadline - time.monotonic())
                if (flushes := FlushRecord(folder.flush_record)).read():
                    members.append(_Member(folder, Index(folder.path).read(), flushes, used_at))
        # Of pins without a stamp, the folder that was used last has the later. Any stamp overrules them.
        members.sort(key=lambda member: member.used_at)
        tables = [member.contents.pins.stamped(rank) for rank, member in enumerate(members, 2)]
        latest = reduce(PinTable.merged, tables, PinTable())
        stamps = (item for member in members for item in member.flushes.stamps.items())
        last_flushes = dict(sorted(stamps))
        for member in members:
            with log.surviving("cannot bring a folder's pins and flushes up to date"):
                _update(member, latest, last_flushes)


class Sibling(NamedTuple):
    folder: Path
    shares_pins: bool  # whether both are first models' folders, which `reconcile` keeps alike


@contextmanager
def others(folder: Path) -> Iterator[list[Sibling]]:
    """Engines take turns at these, so a locked one belongs to a running engine."""
    folder = folder.expanduser()
    ours = server_folder_of(folder)
    is_replica = _REPLICA_NAME.fullmatch(ours.name) and (ours.parent / _FLEET_MARK).exists()
    root = ours.parent if is_replica else ours
    siblings = [Sibling(path, folder == ours) for path in _used_folders(root)]
    siblings += [Sibling(path, False) for each in _server_folders(root) for path in model_folders_in(each)]
    with ExitStack() as turn:
        if siblings := [each for each in siblings if each.folder != folder and _is_used(each.folder)]:
            turn.callback(os.close, descriptor := os.open(root, os.O_RDONLY))
            if not try_lock(descriptor, _TURN_PATIENCE_SECONDS):
                raise TimeoutError("another engine is still erasing the folders that no server has")
        yield siblings


def _server_folders(root: Path) -> list[Path]:
    return [root, *sorted(path for path in root.glob("replica-*") if _REPLICA_NAME.fullmatch(path.name))]


def _used_folders(root: Path) -> list[Path]:
    return list(filter(_is_used, _server_folders(root)))


def _is_used(folder: Path) -> bool:
    return DiskFolder(folder).path.is_dir()


def _update(member: _Member, latest: PinTable, last_flushes: dict[str, int]) -> None:
    """The server that next opens the folder carries out the flushes that it has missed."""
    stamps = member.flushes.stamps
    missed = {key: stamp for key, stamp in last_flushes.items() if stamp > stamps.get(key, 0)}
    for owner in {entry.owner for entry in member.contents.entries}:
        if any(owner.hex()[:32] in key for key in missed):
            member.folder.mark_erase(owner)
    stamps |= missed
    member.flushes.write()
    if (pins := member.contents.pins.merged(latest)) != member.contents.pins:
        with closing(Index(member.folder.path)) as index:
            index.read()  # so that a damaged file is set aside
            index.rewrite(member.contents.entries, pins)
