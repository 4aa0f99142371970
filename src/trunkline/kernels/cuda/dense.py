"""Hands the bulk of a long prefill's attention to cuDNN, which outruns Triton on contiguous rows.

cuDNN builds a plan at its first sight of each shape, so it gets only rectangles of a few sizes, all
seen while warming up. What they leave over stays with the Triton kernel.

            keys
        +--------+----+--.
   rows | cuDNN  |    |   \\
        +--------+----+    \\
        | Triton            \\
        +--------------------'
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.interface import Read
from trunkline.records import Slots

HEAD_DIMS = (64, 128)
ROW_COUNTS = (2048, 1024)
KEY_COUNTS = tuple(range(16384, 0, -2048))


class Rectangle(NamedTuple):
    """Some blocks of rows, each as (first row, rows), that see all of `slots`."""

    blocks: list[tuple[int, int]]
    slots: Slots


def carve(reads: Sequence[Read]) -> tuple[list[Rectangle], list[Read]]:
    """The rectangles in `reads`, and the reads that are left."""
    rectangles, left = [], []
    for read in reads:
        small = read.rows < ROW_COUNTS[-1] or len(read.slots) - read.rows < KEY_COUNTS[-1]
        if small or read.window or not read.causal:
            left.append(read)
            continue
        blocks = [(read.first_row + start, rows) for start, rows in _cover(read.rows, ROW_COUNTS)]
        stretches = list(_cover(len(read.slots) - read.rows, KEY_COUNTS))
        rectangles += [Rectangle(blocks, read.slots[start : start + keys]) for start, keys in stretches]
        rows, keys = sum(rows for _, rows in blocks), sum(keys for _, keys in stretches)
        rows_left = read.rows - rows
        left.append(Read(read.first_row, rows, read.slots[keys : len(read.slots) - rows_left], causal=True))
        if rows_left:
            left.append(Read(read.first_row + rows, rows_left, read.slots, causal=True))
    return rectangles, left


def _cover(length: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """(start, size) of stretches that cover as much of `length` as `sizes` allow, largest first."""
    start = 0
    for size in sizes:
        while length - start >= size:
            yield start, size
            start += size


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Takes [tokens, heads, dim]. Returns the same, and the log-sum-exps as [heads, rows]."""
    batch = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    # The public function does not return the log-sum-exp.
    out, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*batch, None, True, scale=scale)
    return out[0].transpose(0, 1).contiguous(), log_sums.contiguous()
