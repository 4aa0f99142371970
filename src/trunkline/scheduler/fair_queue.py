"""Whose prompt goes next."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Iterator
from itertools import count

from trunkline.scheduler.sequence import Sequence

# The oldest goes first once it has been passed over this many times.
PATIENCE = 8


class FairQueue:
    """A queue. Tenants alternate, least served first. Within one, priority decides, then the least work left.

    Priority counts only inside a tenant, or any caller could put itself ahead of all others.
    A sequence's backlog must not change while it is here.
    """

    def __init__(self) -> None:
        self._lines: dict[str, list[Sequence]] = {}  # by tenant, each in order
        self._by_age: list[Sequence] = []
        self._served: Counter[str] = Counter()
        self._floor = 0  # a tenant that was idle earns no credit beyond this

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, sequence: Sequence) -> None:
        insort(self._lines.setdefault(sequence.request.namespace.tenant, []), sequence, key=_urgency)
        insort(self._by_age, sequence, key=age_of)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[tenant := sequence.request.namespace.tenant]
        del line[bisect_left(line, _urgency(sequence), key=_urgency)]
        del self._by_age[bisect_left(self._by_age, sequence.age_rank, key=age_of)]
        if not line:
            del self._lines[tenant]

    def clear(self) -> None:
        self._lines.clear()
        self._by_age.clear()

    def has_more_urgent(self, sequence: Sequence) -> bool:
        line = self._lines.get(sequence.request.namespace.tenant)
        return line is not None and line[0].request.outranks(sequence.request)

    def order(self, passed: Container[str] = ()) -> Iterator[Sequence]:
        """Costs only as much as is taken from it. It leaves out tenants from when they are in `passed`."""
        overdue = self._by_age[0] if self._by_age and self._by_age[0].passed_over >= PATIENCE else None
        if overdue and overdue.request.namespace.tenant not in passed:
            yield overdue
        lines = list(self._lines.items())
        for place in count():
            lines = [(tenant, line) for tenant, line in lines if place < len(line) and tenant not in passed]
            if not lines:
                return
            lines.sort(key=lambda entry: (self._credit(entry[0]), _urgency(entry[1][place])))
            for tenant, line in lines:
                if line[place] is not overdue and tenant not in passed:
                    yield line[place]

    def record(self, served: dict[Sequence, int]) -> None:
        """`served` gives the tokens of those that had their turn."""
        for sequence, tokens in served.items():
            tenant = sequence.request.namespace.tenant
            self._floor = self._credit(tenant)
            self._served[tenant] = self._floor + tokens
        if served and self._by_age:
            oldest = self._by_age[0]
            oldest.passed_over = 0 if oldest in served else oldest.passed_over + 1

    def _credit(self, tenant: str) -> int:
        return max(self._served[tenant], self._floor)


def age_of(sequence: Sequence) -> tuple[int, int]:
    return sequence.age_rank


def _urgency(sequence: Sequence) -> tuple[int, int, tuple[int, int]]:
    return sequence.request.submit.priority, sequence.backlog, sequence.age_rank
