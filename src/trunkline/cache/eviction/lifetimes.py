"""Learns how soon each kind of group is reused, and from that what it is worth at each age.

A group is watched from the moment that it is released. Groups that are still waiting, or were forgotten
unused, count for exactly as long as they were watched, so slow reuse is not mistaken for none.
"""

from bisect import bisect_right
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trunkline.cache.eviction.survival import Evidence, Floats, band_of, best_rates, count_ages, time_in_bands


class Role(IntEnum):
    """What a group was to the last request that used it."""

    NEW = 0  # prompt tokens not seen before
    EARLIER = 1  # the turns that they follow
    SHARED = 2  # a prefix that other conversations use too
    OUTPUT = 3
    SUFFIX = 4  # new, and past a declared prefix
    PASSED = 5  # the end of a group whose beginning was reused without it


class GroupKind(NamedTuple):
    role: Role
    uses: int  # a band of the use count
    size: int  # a band of the newest turn's size


_USE_BANDS = (*range(2, 12), 13, 17, 33, 129)
_SIZE_BANDS = (16, 64, 256, 1024, 4096, 16384)
_KINDS = (len(Role), len(_USE_BANDS) + 1, len(_SIZE_BANDS) + 1)


def kind_of(role: Role, uses: int, newest_tokens: int) -> GroupKind:
    return GroupKind(role, bisect_right(_USE_BANDS, uses), bisect_right(_SIZE_BANDS, newest_tokens))


def _index(kind: GroupKind) -> int:
    return (kind.role * _KINDS[1] + kind.uses) * _KINDS[2] + kind.size


class Lifetimes:
    """Time is counted in requests, so nothing depends on how fast they come."""

    def __init__(self) -> None:
        self.now = 0
        self._watches = np.zeros((64, 3))  # kind, start and weight; a free entry has weight 0
        self._free_watches = list(range(len(self._watches)))
        self._ended: list[tuple[float, float, float, bool]] = []  # kind, age, weight, reused
        self._evidence = Evidence(_KINDS)
        self._open_exposure: Floats | float = 0.0  # of the open watches, at the last tally
        self._tallied = 0
        self._hazard: Floats | None = None
        self._worths: dict[GroupKind, list[float]] = {}

    def tick(self) -> None:
        self.now += 1
        # A tally reads every watch, so tallies are spaced to cost each request the same.
        if self.now - self._tallied >= max(len(self._watches) // 256, min(32, 1 + self.now // 32)):
            self._tally()

    def start(self, kind: GroupKind, weight: float) -> int:
        """Starts to watch a group, and returns the index of the watch."""
        if not self._free_watches:
            self._free_watches = list(range(len(self._watches), 2 * len(self._watches)))
            self._watches = np.concatenate([self._watches, np.zeros_like(self._watches)])
        watch = self._free_watches.pop()
        self._watches[watch] = _index(kind), self.now, weight
        return watch

    def end(self, watch: int, share: float, *, reused: bool) -> None:
        """Stops watching a share of the group. A share of 1 ends the watch."""
        kind, start, weight = self._watches[watch].tolist()
        if reused or start < self.now:  # so the list grows only as the clock runs
            self._ended.append((kind, self.now - start, weight * share, reused))
        self._watches[watch, 2] = weight * (1 - share)
        if share == 1:
            self._free_watches.append(watch)

    def reclassify(self, watch: int, kind: GroupKind, weight: float) -> None:
        """The group keeps its age, but the time that it has waited so far stays with its old kind."""
        old_kind, start, old_weight = self._watches[watch].tolist()
        age = self.now - start
        self._ended += [(old_kind, age, old_weight, False), (_index(kind), age, -weight, False)]
        self._watches[watch] = _index(kind), start, weight

    def worth(self, kind: GroupKind, age: int) -> float:
        """Expected reuses of a token for each request that it is held through."""
        if kind not in self._worths:
            if self._hazard is None:
                self._hazard = self._evidence.hazard()
            self._worths[kind] = best_rates(self._hazard[kind]).tolist()
        return self._worths[kind][band_of(age)]

    def _tally(self) -> None:
        kinds, starts, weights = self._watches.T
        open_exposure = time_in_bands(_KINDS, kinds, self.now - starts, weights)
        kinds, ages, weights, reused = np.array(self._ended, np.float64).reshape(-1, 4).T
        exposure = time_in_bands(_KINDS, kinds, ages, weights) + open_exposure - self._open_exposure
        reuses = count_ages(_KINDS, kinds, ages, weights * reused)
        self._evidence.add(reuses, np.maximum(exposure, 0), self.now - self._tallied)
        self._open_exposure, self._tallied = open_exposure, self.now
        self._ended.clear()
        self._hazard = None
        self._worths.clear()
