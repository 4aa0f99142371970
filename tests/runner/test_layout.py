from array import array

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trunkline.kernels.interface import MAX_SHARED_READS
from trunkline.plan import Span
from trunkline.runner.layout import lay_out


def span_on(slots, rows=1):
    start = len(slots) - rows
    return Span(np.array(slots, np.int32), start, array("i", slots[start:]), start)


def test_a_common_prefix_is_read_once_whatever_the_order():
    documents = [list(range(4096)), list(range(5000, 6000))]
    spans = [span_on([*documents[user % 2], *range(9000 + 10 * user, 9005 + 10 * user)]) for user in range(8)]
    assert sum(len(read.slots) for read in lay_out(spans, 1).reads) == 4096 + 1000 + 8 * 5


def test_only_whole_blocks_of_a_common_prefix_are_read_together():
    spans = [span_on([*range(300), 9000 + user]) for user in range(3)]
    reads = [(read.rows, read.position, len(read.slots)) for read in lay_out(spans, 128).reads]
    assert reads == [(3, 0, 256), *[(1, 256, 45)] * 3]


def test_a_long_document_is_shared_even_below_many_short_forks():
    trunk = list(range(5000))
    depths = [70, 140, 210, 280] + [5000] * 8
    spans = [span_on([*trunk[:depth], 9000 + user]) for user, depth in enumerate(depths)]
    assert sum(len(read.slots) for read in lay_out(spans, 1).reads) < 5000 + 1000


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 20), st.integers(0, 500), st.integers(1, 200), st.integers(1, 12)),
        min_size=1,
        max_size=20,
    ),
    st.sampled_from([1, 48, 128]),
)
def test_every_row_reads_exactly_its_own_path(branches, block_keys):
    paths, spans = [[]], []
    for index, (parent, depth, length, rows) in enumerate(branches):
        paths.append(paths[parent % len(paths)][:depth] + list(range(200 * index, 200 * index + length)))
        spans.append(span_on(paths[-1], min(rows, length)))
    layout = lay_out(spans, block_keys)
    path_by_token = {path[at]: path[: at + 1] for path in paths for at in range(len(path))}
    for row, (token, position, write_slot) in enumerate(layout.inputs.T.tolist()):
        reads = [read for read in layout.reads if 0 <= row - read.first_row < read.rows]
        hidden = [read.causal * (read.first_row + read.rows - 1 - row) for read in reads]
        seen = [
            slot for read, n in zip(reads, hidden, strict=True) for slot in read.slots[: len(read.slots) - n]
        ]
        assert seen == path_by_token[token]
        assert (position, write_slot) == (len(seen) - 1, token)
        assert [read.position for read in reads] == [seen.index(read.slots[0]) for read in reads]
        assert not any(read.position % block_keys for read in reads)
        assert len(reads) <= 1 + MAX_SHARED_READS
