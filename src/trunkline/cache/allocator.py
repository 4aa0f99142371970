"""Hands out one pool's slots."""

import numpy as np

from trunkline.records import Slots


class SlotAllocator:
    """Counts in slots, so no capacity is lost to part-used pages. Pages only keep runs contiguous."""

    def __init__(self, capacity: int, page_size: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self._page_size = page_size
        pages = capacity // page_size
        # A stack, lowest on top: memory that is never needed is never touched.
        self._whole_pages = np.arange(pages - 1, -1, -1, dtype=np.int32)
        self._whole_count = pages
        # By page: the free slots of pages that are partly in use.
        self._partial_pages: dict[int, list[int]] = {}
        if capacity % page_size:
            self._partial_pages[pages] = list(range(pages * page_size, capacity))

    def allocate(self, count: int) -> Slots:
        assert 0 <= count <= self.free
        self.free -= count
        slots = self._take_pages(min(count // self._page_size, self._whole_count))
        rest: list[int] = []
        while missing := count - len(slots) - len(rest):
            if self._partial_pages:
                page, loose = self._partial_pages.popitem()
            else:
                loose = self._take_pages(1).tolist()
                page = loose[0] // self._page_size
            rest += loose[:missing]
            if len(loose) > missing:
                self._partial_pages[page] = loose[missing:]
        return np.concatenate([slots, np.array(rest, np.int32)]) if rest else slots

    def release(self, slots: Slots) -> None:
        if not len(slots):
            return
        self.free += len(slots)
        slots = np.sort(slots, kind="stable")  # near linear on runs
        if self._page_size == 1:
            self._return_pages(slots)
            return
        page_of_slot = slots // self._page_size
        edges = np.concatenate([[0], np.flatnonzero(page_of_slot[1:] != page_of_slot[:-1]) + 1, [len(slots)]])
        starts, ends = edges[:-1], edges[1:]
        whole = ends - starts == self._page_size
        for index in np.flatnonzero(~whole).tolist():
            page = page_of_slot.item(starts[index])
            loose = self._partial_pages.pop(page, []) + slots[starts[index] : ends[index]].tolist()
            if len(loose) == self._page_size:
                whole[index] = True
            else:
                self._partial_pages[page] = sorted(loose)
        self._return_pages(page_of_slot[starts[whole]])

    def _take_pages(self, count: int) -> Slots:
        self._whole_count -= count
        return self._slots_of(self._whole_pages[self._whole_count : self._whole_count + count][::-1])

    def _return_pages(self, ascending: Slots) -> None:
        self._whole_pages[self._whole_count : self._whole_count + len(ascending)] = ascending[::-1]
        self._whole_count += len(ascending)

    def _slots_of(self, pages: Slots) -> Slots:
        offsets = np.arange(self._page_size, dtype=np.int32)
        return np.add.outer(pages * self._page_size, offsets).ravel()
