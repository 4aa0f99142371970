"""Cuts requests into short slices of work, and decides whose turn it is.

A text's size is its length in UTF-8, which follows its tokens closely enough in every script.
"""

from collections.abc import Hashable
from concurrent.futures import Future

from trunkline.retrieval.messages import Item, Output, Task

SLICE_SECONDS = 0.05
_MIN_SLICE_BYTES, _MAX_SLICE_BYTES = 1024, 2**17
_ITEM_BYTES = 16  # for the special tokens, and all else that even one letter costs


class Job:
    """One request. Its future stays pending until the end, so that it can be cancelled at any time."""

    def __init__(self, tenant: str, task: Task, texts: list[str]) -> None:
        self.tenant = tenant
        self.items = [Item(task, text) for text in texts]
        shared_bytes = _ITEM_BYTES + len((task.query or "").encode())
        self.sizes = [shared_bytes + len(text.encode()) for text in texts]
        # Taken from the end. Like sizes need little padding, and a text that is too long is found first.
        self.waiting = sorted(range(len(texts)), key=self.sizes.__getitem__)
        self.size_class = sum(self.sizes).bit_length() // 3  # sizes within eight times each other
        self.last_turn = 0
        self.outputs: dict[int, Output] = {}
        self.future: Future[list[Output]] = Future()


class Slicer:
    """Tenants take turns, then a tenant's size classes, then the requests of a class.

    So a query waits for about one slice of a bulk job, even if that job was sent as many requests.
    """

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.slice_bytes = _MIN_SLICE_BYTES  # with the padding
        self._turn = 0
        self._last_turns: dict[Hashable, int] = {}

    def take(self) -> list[tuple[Job, int]]:
        """The next slice, as jobs with the indices of their items. Empty if there is no work."""
        self.jobs = [job for job in self.jobs if job.waiting and not job.future.done()]
        if not self.jobs:
            return []
        first, *others = sorted(self.jobs, key=self._place_in_line)
        self._turn += 1
        first.last_turn = self._turn
        self._last_turns[first.tenant] = self._last_turns[first.tenant, first.size_class] = self._turn
        longest = first.sizes[first.waiting[-1]]
        count = min(len(first.waiting), max(1, self.slice_bytes // longest))
        taken = [(first, first.waiting.pop()) for _ in range(count)]
        for job in others:  # those that fit whole come along, and keep their turn
            widened = max(longest, job.sizes[job.waiting[-1]])
            if widened * (len(taken) + len(job.waiting)) <= self.slice_bytes:
                taken += [(job, index) for index in job.waiting]
                job.waiting, longest = [], widened
        return taken

    def record(self, taken: list[tuple[Job, int]], seconds: float) -> None:
        """Sizes the next slices to take `SLICE_SECONDS`, whatever the model and the hardware."""
        padded_bytes = len(taken) * max(job.sizes[index] for job, index in taken)
        if 2 * padded_bytes >= self.slice_bytes:  # a nearly empty slice measures only the overhead
            fitting = min(int(padded_bytes * SLICE_SECONDS / seconds), 2 * self.slice_bytes)
            self.slice_bytes = max(_MIN_SLICE_BYTES, min(fitting, _MAX_SLICE_BYTES))

    def _place_in_line(self, job: Job) -> tuple[int, int, int]:
        turns = self._last_turns
        return turns.get(job.tenant, 0), turns.get((job.tenant, job.size_class), 0), job.last_turn
