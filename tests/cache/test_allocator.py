import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trunkline.cache.allocator import SlotAllocator


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 200),
    st.sampled_from([1, 2, 16, 128]),
    st.lists(st.tuples(st.booleans(), st.integers(0, 99))),
)
def test_every_slot_can_be_had_and_none_twice(capacity, page_size, moves):
    allocator, held = SlotAllocator(capacity, page_size), []
    for take, amount in moves:
        if take:
            held += allocator.allocate(min(amount, capacity - len(held))).tolist()
        else:
            allocator.release(np.array(held[amount::2], np.int32))
            del held[amount::2]
        assert allocator.free == capacity - len(held)
    assert sorted(held + allocator.allocate(allocator.free).tolist()) == list(range(capacity))


def test_scraps_join_up_into_pages_again():
    allocator = SlotAllocator(64, 16)
    slots = allocator.allocate(64)
    for offset in range(3):
        allocator.release(slots[offset::3])
    for page in allocator.allocate(64).reshape(4, 16):
        assert page.tolist() == list(range(page[0], page[0] + 16))
