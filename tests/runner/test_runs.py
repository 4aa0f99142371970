import numpy as np

from trunkline.runner.runs import runs


def test_a_run_ends_at_a_gap_and_at_the_end_of_a_piece():
    slots = np.array([6, 7, 8, 9, 3, 2, 16, 17], np.int32)
    assert runs(slots) == [(0, 6, 4), (4, 3, 1), (5, 2, 1), (6, 16, 2)]
    assert runs(slots, 8) == [(0, 6, 2), (2, 8, 2), (4, 3, 1), (5, 2, 1), (6, 16, 2)]
    assert runs(slots[:0]) == []
