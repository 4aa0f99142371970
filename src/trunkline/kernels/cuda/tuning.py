"""Tile sizes. They were swept on Hopper, and shrink where wider elements or a smaller card demand it.

Those for int8 weights and for experts were derived from the others, not swept. Those for heads of over 256
elements were chosen by the registers and shared memory that they compile to.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.cuda.planning import TileShape
from trunkline.sources.shapes import Heads


class Card(NamedTuple):
    name: str
    processors: int
    hopper: bool  # or a later data-centre card: over 200 KB of shared memory, and chained launches

    @staticmethod
    def of(device: torch.device) -> "Card":
        found = torch.cuda.get_device_properties(device)
        return Card(found.name, found.multi_processor_count, found.major in (9, 10))


class AttentionTile(NamedTuple):
    lanes: int  # rows times `tile_heads`
    block_keys: int
    warps: int
    stages: int
    per_processor: int  # programs that keep one processor busy
    least_keys: int
    turns: int

    def tile_heads(self, heads: Heads) -> int:
        """The query heads that share a KV head, or an even share of them if they outnumber the lanes."""
        group = heads.query // heads.key_value
        return cdiv(group, cdiv(group, self.lanes))

    def programs(self, heads: Heads) -> int:
        """For each item."""
        return heads.key_value * cdiv(heads.query // heads.key_value, self.tile_heads(heads))

    def shape(self, card: Card, heads: Heads) -> TileShape:
        items = max(1, card.processors * self.per_processor // self.programs(heads))
        rows = self.lanes // self.tile_heads(heads)
        return TileShape(rows, items, self.least_keys, self.block_keys, self.turns)


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int


NARROW = AttentionTile(lanes=16, block_keys=64, warps=4, stages=2, per_processor=4, least_keys=64, turns=1)
WIDE = AttentionTile(lanes=128, block_keys=128, warps=8, stages=5, per_processor=1, least_keys=256, turns=4)
FEW_ROWS = (16, 32, 64)
# Widening for cuBLAS moves five bytes a weight, and each pass of the few-row kernel one.
_MOST_INT8_ROWS = 4 * FEW_ROWS[-1]


# Triton's own two take microseconds a call, which add up over a step's launches.
def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def block_dim(dim: int) -> int:
    return max(16, next_power_of_2(dim))


def lead_dim(dim: int) -> int:
    """The smaller of two tiles that hold a head exactly, as 64 and 512 hold 576; or 0 if no two do."""
    lead = dim & -dim
    return lead if dim.bit_count() == 2 and lead >= 16 else 0


@cache
def attention_tiles(card: Card, heads: Heads, dtype: torch.dtype) -> tuple[AttentionTile, ...]:
    narrow, wide = NARROW, WIDE
    if heads.dim > 256:
        # A lane's sums take 2 KB of registers, so tiles have fewer lanes, and more warps to hold them.
        roomy = card.hopper and dtype.itemsize == 2
        narrow = narrow._replace(block_keys=32 if roomy else 16, warps=8, per_processor=2)
        wide = wide._replace(lanes=32 if roomy else 16, block_keys=narrow.block_keys, stages=2)
    elif heads.dim > 128 or dtype.itemsize > 2:
        keys = 16 if heads.dim * dtype.itemsize > 512 and not card.hopper else 32
        narrow = narrow._replace(block_keys=keys)
        wide = wide._replace(lanes=128 // dtype.itemsize, block_keys=keys, stages=2, per_processor=2)
    elif not card.hopper:
        wide = wide._replace(lanes=64, block_keys=64, warps=4, stages=3, per_processor=2)
    group = next_power_of_2(heads.query // heads.key_value)
    if max(narrow.lanes, group) >= wide.lanes:
        return (wide,)
    return narrow._replace(lanes=max(narrow.lanes, group)), wide


def matmul_tile(card: Card, x: Tensor, weight: Tensor) -> MatmulTile | None:
    """None leaves the matmul to cuBLAS."""
    rows, (outputs, inputs), int8 = len(x), weight.shape, weight.itemsize == 1
    most_rows = _MOST_INT8_ROWS if int8 else FEW_ROWS[-1] if card.hopper else 1
    # With other widths, a view's rows would differ in alignment, and each kind would be compiled.
    if inputs % 8 or x.itemsize > 2 or rows > most_rows:
        return None
    if rows == 1:
        return MatmulTile(1, outputs=4 if int8 else 2, inputs=min(1024, next_power_of_2(inputs)), stages=1)
    block_rows = next(block for block in FEW_ROWS if block >= min(rows, FEW_ROWS[-1]))
    if not card.hopper:
        return MatmulTile(block_rows, outputs=64, inputs=128, stages=3)
    if outputs > 128 * card.processors:
        return MatmulTile(block_rows, outputs=128, inputs=128, stages=4)
    # Too few programs to cover each other's waits, so each keeps more loads in flight: as many
    # bytes in int8 as in 16 bits, where shared memory holds that much of `x`.
    block_inputs = 256 if int8 and block_rows == FEW_ROWS[0] else 128
    return MatmulTile(block_rows, outputs=64, inputs=block_inputs, stages=7)


def expert_tile(x: Tensor) -> MatmulTile:
    """Fits the shared memory of every card. The matmuls by head use it too."""
    inputs = 128 // x.itemsize
    if len(x) <= FEW_ROWS[-1]:
        return MatmulTile(FEW_ROWS[0], outputs=64, inputs=2 * inputs, stages=4)
    return MatmulTile(FEW_ROWS[-1], outputs=256 // x.itemsize, inputs=inputs, stages=4)
