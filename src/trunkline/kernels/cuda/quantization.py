"""Rounds weights to 8 bits, after evening out their channels as csrc/channels.h does."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP_INPUTS = 64
# The most weights that are held wider than they are stored, while packing or for cuBLAS.
_WIDENED_AT_ONCE = 2**27
_LARGEST_CHANNEL_SCALE = 256  # so that float16 holds 127 times it
_LEAST_CENTERED_ROWS = 1024  # fewer could have a long mean by chance
_LEAST_MEAN_LENGTH = 0.25  # of rows whose length is 1
# Both are relative to a channel's root mean square. Gaussian weights come to 1 bit and to about 4.
_SPARE_BITS_BELOW = 2  # for its geometric mean
_LARGEST_EVENED_WEIGHT = 8


class Mean(NamedTuple):
    """What was taken from each row before it was rounded: `times[row] * direction`. Both are float32."""

    times: Tensor
    direction: Tensor


class Scales(NamedTuple):
    """An int8 value stands for itself times one of each. All but `rows` are in the activations' dtype."""

    rows: Tensor  # float32 [outputs]
    groups: Tensor  # [outputs, groups of inputs]
    channels: Tensor  # [experts or 1, inputs]


class CudaMatrix(NamedTuple):
    values: Tensor  # [outputs, inputs]
    scales: Scales | None = None  # when the values are int8
    mean: Mean | None = None


def quantize(weights: Tensor, dtype: torch.dtype, *, center: bool = False) -> CudaMatrix:
    """Stacks [experts or 1, outputs, inputs]. Each group's largest magnitude becomes 127.

    Embeddings lie far to one side of zero, in the channels where activations are largest too, and 8 bits
    cannot spare that range. With `center`, a single matrix's mean is set apart if it is that long.
    """
    count, outputs, inputs = weights.shape
    channels = _Channels(weights)
    if center:
        channels.center()
    channels.temper()

    def stored(scales: Tensor) -> Tensor:
        return scales.clamp(min=torch.finfo(dtype).tiny).to(dtype)

    channel_scales = stored(
        channels.scales / channels.scales.amax(dim=2, keepdim=True) * _LARGEST_CHANNEL_SCALE
    )
    channels.scales = channel_scales.float()
    values = torch.empty(weights.shape, dtype=torch.int8, device=weights.device)
    row_scales = channels.scales.new_empty(count, outputs, 1)
    group_scales = channel_scales.new_empty(count, outputs, -(-inputs // GROUP_INPUTS))
    for rows in channels.slabs:
        padded = functional.pad(channels.evened(rows), (0, -inputs % GROUP_INPUTS))
        groups = torch.unflatten(padded, 2, (-1, GROUP_INPUTS))
        steps = groups.abs().amax(dim=3).clamp_(min=1e-30) / 127
        row_scales[:, rows] = steps.amax(dim=2, keepdim=True)
        group_scales[:, rows] = stored(steps / row_scales[:, rows])
        groups /= (row_scales[:, rows] * group_scales[:, rows])[..., None]
        values[:, rows] = groups.round_().clamp_(-127, 127).flatten(2)[..., :inputs]
    scales = Scales(row_scales.flatten(), group_scales.flatten(0, 1), channel_scales[:, 0])
    return CudaMatrix(values.flatten(0, 1), scales, channels.mean)


def slabs(rows: int, width: int) -> list[slice]:
    count = max(1, _WIDENED_AT_ONCE // width // 64) * 64  # so that every slab is aligned alike
    return [slice(start, start + count) for start in range(0, rows, count)]


class _Channels:
    """Scales that give every channel the same length once every row has the same length.

    What is not finite is passed over, and so spoils its own row alone.
    """

    def __init__(self, weights: Tensor) -> None:
        count, outputs, inputs = weights.shape
        self._weights = weights
        self.slabs = slabs(outputs, count * inputs)
        self.mean: Mean | None = None
        maxima = [weights[:, rows].nan_to_num(0, 0, 0).abs_().amax(dim=1) for rows in self.slabs]
        self.scales = torch.stack(maxima, dim=1).amax(dim=1, keepdim=True).float().clamp_(min=1e-30)
        self._balance()
        self._balance()  # the first started from maxima, which one large row may have set

    def center(self) -> None:
        if self._weights.shape[1] < _LEAST_CENTERED_ROWS:
            return
        mean = self._mean_of_unit_rows(lambda rows: rows).flatten()
        if mean.norm() >= _LEAST_MEAN_LENGTH:
            mean /= mean.norm()
            times = torch.cat([self.evened(rows)[0] @ mean for rows in self.slabs])
            self.mean = Mean(times, mean * self.scales.flatten())
            self._balance()

    def temper(self) -> None:
        """A scale rises above the typical one as far as most rows bear out, and falls as far as all do."""
        unit = self._weights.shape[2] ** 0.5
        logs = self._mean_of_unit_rows(lambda rows: rows.abs_().mul_(unit).log2_().nan_to_num_(0, 0, 0))
        largest = torch.stack([self._largest_by_rest(rows) for rows in self.slabs]).amax(dim=0)
        lowest = self.scales * (logs + _SPARE_BITS_BELOW).clamp_(max=0).exp2_()
        highest = self.scales * (largest * unit / _LARGEST_EVENED_WEIGHT).clamp_(min=1)
        typical = self.scales.log2().where(largest > 0, torch.nan).nanmean(dim=2, keepdim=True).exp2_()
        self.scales = typical.nan_to_num_(1).clamp(lowest, highest)

    def evened(self, rows: slice) -> Tensor:
        weights = self._weights[:, rows].to(torch.float32, copy=True)
        if self.mean:
            weights[0].addr_(self.mean.times[rows], self.mean.direction, alpha=-1)
        return weights.div_(self.scales)

    def _balance(self) -> None:
        shares = self._mean_of_unit_rows(Tensor.square_) * self._weights.shape[2]
        self.scales = (self.scales * shares.sqrt()).clamp_(min=1e-30)

    def _mean_of_unit_rows(self, term: Callable[[Tensor], Tensor]) -> Tensor:
        total = torch.zeros_like(self.scales)
        for rows in self.slabs:
            evened = self.evened(rows)
            unit_rows = evened.div_(evened.norm(dim=2, keepdim=True)).nan_to_num_(0, 0, 0)
            total += term(unit_rows).sum(dim=1, keepdim=True)
        return total / self._weights.shape[1]

    def _largest_by_rest(self, rows: slice) -> Tensor:
        """Relative to each row's length without its largest weight, which would hide its own size."""
        sizes = self.evened(rows).abs_()
        rest = sizes.masked_fill(sizes == sizes.amax(dim=2, keepdim=True), 0).norm(dim=2, keepdim=True)
        return sizes.div_(rest).nan_to_num_(0, 0, 0).amax(dim=1, keepdim=True)
