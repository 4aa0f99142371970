from collections import Counter

import pytest

from trunkline.retrieval.messages import Task
from trunkline.retrieval.slicing import SLICE_SECONDS, Job, Slicer


def add_job(slicer, texts, tenant=""):
    slicer.jobs.append(Job(tenant, Task(), texts))
    return slicer.jobs[-1]


def add_bulk(slicer, tenant=""):
    return add_job(slicer, ["x" * 200] * 1000, tenant)


def jobs_in(taken):
    return {job for job, _ in taken}


def test_each_text_is_taken_once_and_the_longest_first():
    slicer, lengths = Slicer(), [3, 5000, 0, 40, 700, 40, 41]
    add_job(slicer, ["x" * length for length in lengths])
    slices = [[lengths[index] for _, index in taken] for taken in iter(slicer.take, [])]
    assert slices == [[5000], [700], [41, 40, 40, 3, 0]]


def test_a_query_waits_for_one_slice_of_a_bulk_job_of_many_requests():
    slicer = Slicer()
    for _ in range(30):
        add_bulk(slicer)
    for _ in range(5):
        slicer.take()
        query = add_job(slicer, ["a query " * 40])
        assert query in jobs_in(slicer.take())


def test_a_flood_of_queries_leaves_a_bulk_job_every_other_slice():
    slicer = Slicer()
    bulk = add_bulk(slicer)
    for _ in range(1000):
        add_job(slicer, ["a query " * 10])
    assert [bulk in jobs_in(slicer.take()) for _ in range(6)] == [True, False] * 3


def test_tenants_get_equal_turns_and_so_do_their_requests():
    slicer = Slicer()
    crowd, alone = [add_bulk(slicer, "crowd") for _ in range(4)], add_bulk(slicer, "alone")
    turns = Counter(job for _ in range(16) for job in jobs_in(slicer.take()))
    assert turns == {alone: 8, **dict.fromkeys(crowd, 2)}


def test_small_requests_share_a_slice():
    slicer = Slicer()
    queries = {add_job(slicer, ["a query"], tenant) for tenant in "abcdefgh"}
    assert jobs_in(slicer.take()) == queries


def test_a_cancelled_request_gets_no_more_slices():
    slicer = Slicer()
    bulk = add_bulk(slicer)
    assert slicer.take()
    assert bulk.future.cancel()
    assert slicer.take() == slicer.jobs == []


@pytest.mark.parametrize("texts_in_a_slice", [10, 100])
def test_slices_come_to_take_their_time_at_any_speed(texts_in_a_slice):
    slicer = Slicer()
    add_bulk(slicer)
    for _ in range(8):
        taken = slicer.take()
        slicer.record(taken, len(taken) * SLICE_SECONDS / texts_in_a_slice)
    assert len(taken) == pytest.approx(texts_in_a_slice, abs=1)
