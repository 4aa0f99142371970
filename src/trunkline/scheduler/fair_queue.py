"""The order in which waiting sequences are admitted, and running prompts are prefilled."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Iterator
from itertools import count
from operator import attrgetter

from trunkline.scheduler.sequence import Sequence

# The oldest goes first once it has been passed over this many times.
MAX_TIMES_PASSED_OVER = 8
age_of = attrgetter("age_rank")


class FairQueue:
    """Tenants alternate, least served first. Within a tenant, priority decides, then the least work left.

    Priority counts only inside a tenant, or any caller could put itself ahead of all others.
    A sequence's `uncomputed` must not change while it is in the queue.
    """

    def __init__(self) -> None:
        self._by_tenant: dict[str, list[Sequence]] = {}  # by tenant, each in order
        self._by_age: list[Sequence] = []
        self._served: Counter[str] = Counter()
        self._floor = 0  # an idle tenant counts as served this much, so it cannot save up turns

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, sequence: Sequence) -> None:
        insort(self._by_tenant.setdefault(sequence.request.namespace.tenant, []), sequence, key=_urgency)
        insort(self._by_age, sequence, key=age_of)

    def remove(self, sequence: Sequence) -> None:
        queue = self._by_tenant[tenant := sequence.request.namespace.tenant]
        del queue[bisect_left(queue, _urgency(sequence), key=_urgency)]
        del self._by_age[bisect_left(self._by_age, sequence.age_rank, key=age_of)]
        if not queue:
            del self._by_tenant[tenant]

    def clear(self) -> None:
        self._by_tenant.clear()
        self._by_age.clear()

    def has_more_urgent(self, sequence: Sequence) -> bool:
        queue = self._by_tenant.get(sequence.request.namespace.tenant)
        return queue is not None and queue[0].request.outranks(sequence.request)

    def order(self, excluded: Container[str] = ()) -> Iterator[Sequence]:
        """Lazy, so it costs only what is taken. A tenant is left out as soon as it is in `excluded`."""
        oldest = self._by_age[0] if self._by_age else None
        overdue = oldest if oldest and oldest.passed_over >= MAX_TIMES_PASSED_OVER else None
        if overdue and overdue.request.namespace.tenant not in excluded:
            yield overdue
        queues, tenants = self._by_tenant, list(self._by_tenant)
        for index in count():
            tenants = [tenant for tenant in tenants if index < len(queues[tenant]) and tenant not in excluded]
            if not tenants:
                return
            tenants.sort(key=lambda tenant: (self._tokens_served(tenant), _urgency(queues[tenant][index])))
            for tenant in tenants:
                if queues[tenant][index] is not overdue and tenant not in excluded:
                    yield queues[tenant][index]

    def record(self, served: dict[Sequence, int]) -> None:
        """`served` gives the tokens of those that had their turn."""
        for sequence, tokens in served.items():
            tenant = sequence.request.namespace.tenant
            self._floor = self._tokens_served(tenant)
            self._served[tenant] = self._floor + tokens
        if served and self._by_age:
            oldest = self._by_age[0]
            oldest.passed_over = 0 if oldest in served else oldest.passed_over + 1

    def _tokens_served(self, tenant: str) -> int:
        return max(self._served[tenant], self._floor)


def _urgency(sequence: Sequence) -> tuple[int, int, tuple[int, int]]:
    return sequence.request.submit.priority, sequence.uncomputed, sequence.age_rank
