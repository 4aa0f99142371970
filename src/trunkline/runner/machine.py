"""How much of this machine the process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# Left for activations and the front end.
_WORKING_BYTES = 512 * 2**20


def available_memory_bytes(root: Path = Path("/")) -> int:
    available: int = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        limit = _read_words(group / "memory.max") or _read_words(group / "memory.limit_in_bytes")
        if limit and limit[0] != "max":
            stat = _read_words(group / "memory.stat")
            # The group's usage counts cached files too, which the kernel gives back on demand.
            used = [int(stat[stat.index(name) + 1]) for name in ("anon", "total_rss") if name in stat]
            available = min(available, int(limit[0]) - sum(used))
    return max(0, available - _WORKING_BYTES)


def available_cores(root: Path = Path("/")) -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        quota = _read_words(group / "cpu.max") or [
            *_read_words(group / "cpu.cfs_quota_us"),
            *_read_words(group / "cpu.cfs_period_us"),
        ]
        if quota and quota[0] not in ("max", "-1"):
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and all above it, in either version of cgroups."""
    for line in _read_words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read_words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
