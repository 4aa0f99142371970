"""Writes a step's state updates as tables for the kernels in `convolution`, `delta` and `mamba`.

A chain's rows are consecutive and start from one state, so a program follows it with that state in
registers, and leaves a copy at each update's end.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from trunkline.kernels.interface import StateUpdate, chains

CHUNK_ROWS = 32  # of the matmul forms
TILE_ROWS = 16  # of the convolution: no fewer than a tail, so that only a chain's first tile reads one
MOST_STEPPED_ROWS = 15  # longer chains take the matmul form
ZEROS = -1  # in place of a source

Table = TypeVar("Table")


class StateUpdateTables(NamedTuple, Generic[Table]):
    """In all but the first and the last, an entry starts with a chain: its first update, and its last."""

    updates: Table  # first row, end row, source, target
    tiles: Table  # a chain, and the tile's first row
    stepped: Table  # a short chain
    chunked: Table  # a long chain, and its first chunk
    chunks: Table  # first row, and the end row of its update, where it stops short


def tabulate(updates: Sequence[StateUpdate]) -> StateUpdateTables[list[tuple[int, ...]]]:
    tables: StateUpdateTables[list[tuple[int, ...]]] = StateUpdateTables([], [], [], [], [])
    for members in chains(updates):
        chain = len(tables.updates), len(tables.updates) + len(members) - 1
        rows = range(members[0].first_row, members[-1].first_row + members[-1].rows)
        tables.tiles.extend((*chain, row) for row in rows[::TILE_ROWS])
        if stepped := len(rows) <= MOST_STEPPED_ROWS:
            tables.stepped.append(chain)
        else:
            tables.chunked.append((*chain, len(tables.chunks)))
        for first, count, position, source, target in members:
            end = first + count
            tables.updates.append((first, end, source if position else ZEROS, target))
            if not stepped:
                tables.chunks.extend((row, end) for row in range(first, end, CHUNK_ROWS))
    return tables
