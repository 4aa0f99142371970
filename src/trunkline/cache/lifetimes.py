"""Learns how soon each kind of stretch is reused, and from that what it is worth at each age.

This is survival analysis. A stretch is watched from the moment that it is let go. Its kind's hazard
at an age is the reuses seen at that age over the time spent at that age, so stretches that are still
waiting, or were forgotten unused, count for exactly as long as they were watched.
"""

from bisect import bisect_right
from enum import IntEnum
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Role(IntEnum):
    """What a stretch was to the last request that used it."""

    NEW = 0  # prompt tokens not seen before
    EARLIER = 1  # the turns that they follow
    SHARED = 2  # a prefix that other conversations use too
    OUTPUT = 3
    SUFFIX = 4  # new, and past a declared prefix
    PASSED = 5  # the end of a stretch whose beginning was reused without it


class Kind(NamedTuple):
    role: Role
    uses: int  # a band of the use count
    size: int  # a band of the newest turn's size


_USE_BANDS = (2, 3, 4, 6, 9, 16, 32, 128)
_SIZE_BANDS = (16, 64, 256, 1024, 4096, 16384)
_KINDS = (len(Role), len(_USE_BANDS) + 1, len(_SIZE_BANDS) + 1)

# Ages, in requests, fall in bands that widen by half an octave.
_AGES = [0, *sorted({round(2 ** (step / 2)) for step in range(2, 45)})]
_STARTS = np.array(_AGES, np.float64)
_WIDTHS = np.diff(_STARTS, append=_STARTS[-1] * 2**0.5)
_MIDDLES = _STARTS + _WIDTHS / 2
_SHAPE = (*_KINDS, len(_AGES))

# The prior falls with age and is the same for every kind, so without evidence the order is LRU's.
_PRIOR_HAZARD = 0.25 / (_MIDDLES + 8)
_PRIOR_REUSES = 4.0  # evidence of this many reuses moves an estimate halfway
_MEMORY = 2048 + 4 * _MIDDLES  # requests over which evidence fades; old ages gather theirs slowly


def _neighbours(falloff: float) -> Floats:
    bands = np.arange(len(_AGES))
    return np.asarray(falloff ** np.abs(bands[:, None] - bands), np.float64)


_WIDE, _NARROW = _neighbours(0.7), _neighbours(0.25)
# From coarse to fine: the axes of `Kind` to pool, and how far to pool across ages.
_REFINEMENTS = (
    ((0, 1, 2), _WIDE),
    ((0, 1, 2), _NARROW),
    ((1, 2), _WIDE),
    ((1, 2), _NARROW),
    ((2,), _WIDE),
    ((1,), _WIDE),
    ((), _WIDE),
    ((), _NARROW),
)


def kind_of(role: Role, uses: int, newest_tokens: int) -> Kind:
    return Kind(role, bisect_right(_USE_BANDS, uses), bisect_right(_SIZE_BANDS, newest_tokens))


def _index(kind: Kind) -> int:
    return (kind.role * _KINDS[1] + kind.uses) * _KINDS[2] + kind.size


class Lifetimes:
    """Time is counted in requests, so nothing depends on how fast they come."""

    def __init__(self) -> None:
        self.now = 0
        self._watches = np.zeros((64, 3))  # kind, start and weight; a free row weighs nothing
        self._free_rows = list(range(len(self._watches)))
        self._ended: list[tuple[float, float, float, bool]] = []  # kind, age, weight, reused
        self._reuses = np.zeros(_SHAPE)
        self._exposure = np.zeros(_SHAPE)
        self._open_exposure = np.zeros(_SHAPE)  # of the open watches, at the last tally
        self._tallied = 0
        self._hazard: Floats | None = None
        self._worths: dict[Kind, list[float]] = {}

    def tick(self) -> None:
        self.now += 1
        # A tally reads every watch, so tallies are spaced to cost each request the same.
        if self.now - self._tallied >= max(len(self._watches) // 256, min(32, 1 + self.now // 32)):
            self._tally()

    def watch(self, kind: Kind, weight: float) -> int:
        """Starts to watch a stretch, and returns the row that stands for it."""
        if not self._free_rows:
            self._free_rows = list(range(len(self._watches), 2 * len(self._watches)))
            self._watches = np.concatenate([self._watches, np.zeros_like(self._watches)])
        row = self._free_rows.pop()
        self._watches[row] = _index(kind), self.now, weight
        return row

    def end(self, row: int, share: float, *, reused: bool) -> None:
        """Stops watching a share of the stretch. A share of 1 frees the row."""
        kind, start, weight = self._watches[row].tolist()
        if reused or start < self.now:
            self._ended.append((kind, self.now - start, weight * share, reused))
        self._watches[row, 2] = weight * (1 - share)
        if share == 1:
            self._free_rows.append(row)

    def reclassify(self, row: int, kind: Kind, weight: float) -> None:
        """The stretch keeps its age, but the time that it has waited so far stays with its old kind."""
        old_kind, start, old_weight = self._watches[row].tolist()
        age = self.now - start
        self._ended += [(old_kind, age, old_weight, False), (_index(kind), age, -weight, False)]
        self._watches[row] = _index(kind), start, weight

    def worth(self, kind: Kind, age: int) -> float:
        """Expected reuses of a token for each request that it is held through."""
        if kind not in self._worths:
            if self._hazard is None:
                self._hazard = _estimate_hazard(self._reuses, self._exposure)
            self._worths[kind] = _best_rates(self._hazard[kind]).tolist()
        return self._worths[kind][bisect_right(_AGES, age) - 1]

    def _tally(self) -> None:
        kinds, starts, weights = self._watches.T
        open_exposure = _time_in_bands(kinds, self.now - starts, weights)
        kinds, ages, weights, reused = np.array(self._ended, np.float64).reshape(-1, 4).T
        exposure = _time_in_bands(kinds, ages, weights) + open_exposure - self._open_exposure
        fading = np.exp((self._tallied - self.now) / _MEMORY)
        self._exposure = self._exposure * fading + np.maximum(exposure, 0)
        # A reuse at age n ends the nth unit of waiting.
        self._reuses = self._reuses * fading + _histogram(kinds, _bands(ages), weights * reused)
        self._open_exposure, self._tallied = open_exposure, self.now
        self._ended.clear()
        self._hazard = None
        self._worths.clear()


def _bands(ages: Floats) -> NDArray[np.intp]:
    return np.searchsorted(_STARTS[1:], ages)


def _histogram(kinds: Floats, bands: NDArray[np.intp], weights: Floats) -> Floats:
    cells = kinds.astype(np.intp) * len(_AGES) + bands
    return np.bincount(cells, weights, prod(_SHAPE)).astype(np.float64, copy=False).reshape(_SHAPE)


def _time_in_bands(kinds: Floats, ages: Floats, weights: Floats) -> Floats:
    """The time that stretches of these ages have spent in each band of age."""
    bands = _bands(ages)
    inside = _histogram(kinds, bands, weights)
    beyond = inside.sum(-1, keepdims=True) - inside.cumsum(-1)
    return np.asarray(beyond * _WIDTHS + _histogram(kinds, bands, weights * (ages - _STARTS[bands])))


def _estimate_hazard(reuses: Floats, exposure: Floats) -> Floats:
    """Each refinement scales the estimate by reuses seen over reuses expected, shrunk towards 1."""
    hazard = np.broadcast_to(_PRIOR_HAZARD, _SHAPE)
    for axes, neighbours in _REFINEMENTS:
        seen = reuses.sum(axes, keepdims=True) @ neighbours
        expected = (hazard * exposure).sum(axes, keepdims=True) @ neighbours
        hazard = hazard * ((seen + _PRIOR_REUSES) / (expected + _PRIOR_REUSES))
    return hazard


def _best_rates(hazard: Floats) -> Floats:
    """For each age, the most reuses for each unit of time that any choice of holding time gives."""
    risk = np.minimum(hazard * _WIDTHS, 8)  # capped so that survival never rounds to nothing
    reused = np.exp(risk - risk.cumsum()) * -np.expm1(-risk)
    ahead = np.tri(len(_AGES)).T
    reuses, held = (ahead * reused).cumsum(1), (ahead * (reused / hazard)).cumsum(1)
    return np.asarray((reuses / np.maximum(held, 1e-300)).max(1))
