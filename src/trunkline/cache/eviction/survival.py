"""The statistics of adaptive eviction, on arrays of shape (role, uses, size, band of age).

Exposure is time spent waiting at an age. Hazard is reuses for each unit of exposure.
"""

from bisect import bisect_left
from math import prod

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Shape = tuple[int, ...]

# Ages, in requests, fall in bands that widen by half an octave. A band includes its end.
_EDGES = sorted({round(2 ** (step / 2)) for step in range(2, 45)})
_STARTS = np.array([0, *_EDGES], np.float64)
_WIDTHS = np.diff(_STARTS, append=_STARTS[-1] * 2**0.5)
_MIDDLES = _STARTS + _WIDTHS / 2
_BANDS = len(_STARTS)
_AHEAD = np.tri(_BANDS).T

# The same for every kind, and falling with age, so without evidence the order is LRU's. It is low, so
# that tokens are not held for longer than any reuse has yet been seen to take.
_PRIOR_HAZARD = 0.05 / (_MIDDLES + 8)
_PRIOR_REUSES = 4.0  # the weight of an estimate against the evidence that would refine it
_DOUBT = 1.5  # standard deviations within which a kind is taken to be like the others
_SURPRISE = 2.5  # standard deviations beyond which the traffic may have changed, and old evidence is halved
_SHOCK = 4.0  # and beyond which it has, and learning starts again from LRU
_USE_GROUPS = [0, 1, 3, 8]  # the bands of use count that begin each group watched for such a change

# Requests over which evidence fades. Old ages gather theirs slowly, so they keep it longer.
_LONG_MEMORY = 2048 + 4 * _MIDDLES
_SHORT_MEMORY = 96 + _MIDDLES / 4

_DISTANCES = np.abs(np.arange(_BANDS)[:, None] - np.arange(_BANDS))
_WIDE, _NARROW = 0.7**_DISTANCES, 0.25**_DISTANCES
_EVERY_KIND = (0, 1, 2)
# From coarse to fine: the axes to pool, how far to pool across ages, and the doubt to overcome.
_REFINEMENTS = (
    (_EVERY_KIND, _NARROW, 0.0),
    (_EVERY_KIND, _NARROW, 0.0),  # again, to sharpen what pooling ages has blurred
    ((1, 2), _WIDE, _DOUBT),
    ((1, 2), _NARROW, _DOUBT),
    ((2,), _WIDE, _DOUBT),
    ((1,), _WIDE, _DOUBT),
    ((), _WIDE, _DOUBT),
    ((), _NARROW, _DOUBT),
)
_TINY = 1e-100  # keeps 0 / 0 at 0


class Evidence:
    """Reuses and exposure, fading with time, and quickly when recent traffic contradicts them."""

    def __init__(self, kinds: Shape) -> None:
        self._long = np.zeros((2, *kinds, _BANDS))
        self._short = np.zeros_like(self._long)

    def add(self, reuses: Floats, exposure: Floats, elapsed: int) -> None:
        news = np.stack([reuses, exposure])
        for tally, memory in ((self._long, _LONG_MEMORY), (self._short, _SHORT_MEMORY)):
            tally *= np.exp(-elapsed / memory)
            tally += news
            tally[tally < _TINY] = 0  # or it would fade into subnormal numbers, which are slow
        long, short = (np.add.reduceat(t.sum((1, 3)), _USE_GROUPS, 1) for t in (self._long, self._short))
        surprise = max(_surprise(long, short, _WIDE), _surprise(long.sum(1), short.sum(1), _NARROW))
        if surprise > _SHOCK:
            self._long[:] = self._short[:] = 0
        elif surprise > _SURPRISE:
            self._long = (self._long + self._short) / 2

    def hazard(self) -> Floats:
        """Each refinement scales the estimate by reuses seen over reuses expected, shrunk towards 1."""
        reuses, exposure = self._long
        hazard = _PRIOR_HAZARD
        for axes, neighbours, doubt in _REFINEMENTS:
            by_age = (hazard * exposure).sum(axes, keepdims=True)
            expected, variance = by_age @ neighbours, by_age @ neighbours**2 + 0.5
            excess = reuses.sum(axes, keepdims=True) @ neighbours - expected
            excess *= np.maximum(0, 1 - doubt**2 * variance / (excess**2 + _TINY))
            if doubt:
                excess = np.maximum(excess, excess * self._maturity(axes))
            hazard = hazard * (1 + excess / (expected + _PRIOR_REUSES))
        return np.asarray(hazard)

    def _maturity(self, axes: Shape) -> Floats:
        """Near 1 for a kind that has been watched at the ages when reuse comes, and else near 0.

        When clients move in step, a whole kind is young at once, and its lack of reuse so far means nothing.
        """
        reuses, exposure = self._long
        reached = _survivors(exposure.sum(axes, keepdims=True))
        usual = _survivors(exposure.sum(_EVERY_KIND))
        when = reuses.sum(_EVERY_KIND)
        covered = np.minimum(1, 2 * reached / (usual + _TINY)) @ (when / (when.sum() + _TINY))
        return np.asarray(covered[..., None] ** 4)


def _surprise(long: Floats, short: Floats, neighbours: Floats) -> float:
    """How many standard deviations recent reuses lie from the long-run rate, at the worst age."""
    (reuses, exposure), (seen, recent_exposure) = long, short
    expected = recent_exposure * reuses / (exposure + _TINY)
    # Twice the root of a Poisson count has a variance of about 1, whatever its mean.
    return float(2 * np.abs(np.sqrt(seen @ neighbours + 0.4) - np.sqrt(expected @ neighbours + 0.4)).max())


def _survivors(exposure: Floats) -> Floats:
    """The share of groups that has been seen to reach each age."""
    counts = exposure / _WIDTHS
    return np.asarray(counts / (counts.max(-1, keepdims=True) + _TINY))


def band_of(age: int) -> int:
    """The band in which a group of this age spends its next unit of time."""
    return bisect_left(_EDGES, age + 1)


def count_ages(shape: Shape, kinds: Floats, ages: Floats, weights: Floats) -> Floats:
    """Sums weights by kind, given as an index into the flattened `shape`, and by band of age."""
    cells = kinds.astype(np.intp) * _BANDS + np.searchsorted(_STARTS[1:], ages)
    return np.asarray(np.bincount(cells, weights, prod(shape) * _BANDS), np.float64).reshape(*shape, _BANDS)


def time_in_bands(shape: Shape, kinds: Floats, ages: Floats, weights: Floats) -> Floats:
    """The exposure that groups have gathered in reaching these ages."""
    inside = count_ages(shape, kinds, ages, weights)
    reached = inside.cumsum(-1)
    beyond = reached[..., -1:] - reached
    within = count_ages(shape, kinds, ages, weights * ages) - inside * _STARTS
    return np.asarray(beyond * _WIDTHS + within)


def best_rates(hazard: Floats) -> Floats:
    """For each age, the most reuses for each unit of time that any choice of holding time gives."""
    risk = np.minimum(hazard * _WIDTHS, 5)  # capped so that survival never rounds to nothing
    reused = np.exp(risk - risk.cumsum()) * -np.expm1(-risk)
    reuses, held = (_AHEAD * reused).cumsum(1), (_AHEAD * (reused / hazard)).cumsum(1)
    return np.asarray((reuses / (held + _TINY)).max(1))
