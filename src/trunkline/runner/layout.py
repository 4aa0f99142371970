"""Lays a step's spans out as rows. This runs on the CPU, and is the same for every device."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from trunkline.kernels.interface import Read
from trunkline.plan import Span
from trunkline.runner.sharing import find_sharing


@dataclass(slots=True)
class StepLayout:
    inputs: NDArray[np.int32]  # [3, rows]: tokens, positions, write slots
    reads: list[Read]  # which rows attend to which slots
    output_rows: list[int]  # one for each sample, in order; then the rows to score, span by span
    first_rows: list[int]  # of each span
    long_rope: NDArray[np.bool_] | None = None  # for each row; None if it is false for all

    @property
    def rows(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def written_slots(self) -> NDArray[np.int32]:
        slots: NDArray[np.int32] = self.inputs[2]
        return slots[slots >= 0]


def lay_out(spans: Sequence[Span], block_keys: int) -> StepLayout:
    """Shared prefixes end at multiples of `block_keys`."""
    order, shared_prefixes = find_sharing(spans, block_keys)
    row_starts = [0, *accumulate([len(spans[index].tokens) for index in order])]
    reads = []
    shared_tokens = [0] * len(order)
    for first, count, start, end in shared_prefixes:
        rows = row_starts[first + count] - row_starts[first]
        slots = spans[order[first]].slots[start:end]
        reads.append(Read(row_starts[first], rows, slots, causal=False, position=start))
        shared_tokens[first : first + count] = [end] * count

    tokens, positions, write_slots = array("i"), array("i"), array("i")
    first_rows = [0] * len(spans)
    for index, first_row, shared in zip(order, row_starts, shared_tokens, strict=False):
        span = spans[index]
        first_rows[index], rows = first_row, len(span.tokens)
        if rows:
            reads.append(Read(first_row, rows, span.slots[shared:], True, None, shared))
        tokens += span.tokens
        if rows == 1:  # as nearly all are, and much quicker
            positions.append(span.start)
            write_slots.append(span.slots.item(-1) if span.write_from == span.start else -1)
        else:
            positions.extend(range(span.start, span.end))
            write_slots.extend([-1] * (span.write_from - span.start) + span.slots[span.write_from :].tolist())

    placed = list(zip(spans, first_rows, strict=True))
    sampled = [row + len(span.tokens) - 1 - sample.back for span, row in placed for sample in span.samples]
    scored = [row + at for span, row in placed if span.score_targets for at in range(len(span.score_targets))]
    inputs = np.frombuffer(tokens + positions + write_slots, np.int32).reshape(3, len(tokens))
    layout = StepLayout(inputs, reads, sampled + scored, first_rows)
    if any(span.long_rope for span in spans):
        layout.long_rope = np.repeat([spans[index].long_rope for index in order], np.diff(row_starts))
    return layout


def reads_of_rows(reads: Sequence[Read], rows: Sequence[int]) -> list[Read]:
    """The reads of a step that has only `rows`, which are in ascending order, and sees the same slots."""
    narrowed = []
    for read in reads:
        end_row = read.first_row + read.rows
        covered = range(bisect_left(rows, read.first_row), bisect_left(rows, end_row))
        # A causal read's rows are consecutive, so it is cut at each gap.
        for _, run in groupby(covered, key=lambda at: read.causal and rows[at] - at):
            places = list(run)
            unseen = end_row - 1 - rows[places[-1]] if read.causal else 0
            slots = read.slots[: len(read.slots) - unseen]
            narrowed.append(read._replace(first_row=places[0], rows=len(places), slots=slots))
    return narrowed
