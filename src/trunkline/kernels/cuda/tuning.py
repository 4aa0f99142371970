"""Tile sizes. They were swept on Hopper, and shrink where wider elements or a smaller card demand it."""

from typing import NamedTuple

import torch
from triton import next_power_of_2

from trunkline.kernels.cuda.planning import TileShape
from trunkline.kernels.interface import Heads


class Card(NamedTuple):
    name: str
    processors: int
    hopper: bool  # or a later data-centre card: over 200 KB of shared memory, and chained launches

    @staticmethod
    def of(device: torch.device) -> "Card":
        found = torch.cuda.get_device_properties(device)
        return Card(found.name, found.multi_processor_count, found.major in (9, 10))


class AttentionTile(NamedTuple):
    lanes: int  # rows times the query heads of a group
    block_keys: int
    warps: int
    stages: int
    per_processor: int  # programs that keep one processor busy
    least_keys: int

    def shape(self, card: Card, heads: Heads) -> TileShape:
        items = max(1, card.processors * self.per_processor // heads.key_value)
        return TileShape(
            self.lanes // (heads.query // heads.key_value), items, self.least_keys, self.block_keys
        )


class MatmulTile(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    stages: int


NARROW = AttentionTile(lanes=16, block_keys=64, warps=4, stages=3, per_processor=4, least_keys=64)
WIDE = AttentionTile(lanes=128, block_keys=64, warps=4, stages=3, per_processor=2, least_keys=256)
FEW_ROWS = 16


def block_dim(dim: int) -> int:
    return max(16, next_power_of_2(dim))


def attention_tiles(card: Card, heads: Heads, dtype: torch.dtype) -> list[AttentionTile]:
    narrow, wide = NARROW, WIDE
    if block_dim(heads.dim) * dtype.itemsize > 256 or dtype.itemsize > 2:
        narrow = narrow._replace(block_keys=32, stages=2)
        wide = wide._replace(lanes=64, block_keys=32, warps=8, stages=2)
    elif not card.hopper:
        wide = wide._replace(lanes=64, stages=2)
    group = next_power_of_2(heads.query // heads.key_value)
    return [tile._replace(lanes=max(tile.lanes, group)) for tile in (narrow, wide)]


def matmul_tile(rows: int, outputs: int, inputs: int) -> MatmulTile:
    tile = MatmulTile(8, 1024, 4, 1) if rows == 1 else MatmulTile(32, 256, 4, 4)
    return tile._replace(inputs=min(tile.inputs, next_power_of_2(inputs)))
