"""Whose prompt goes next."""

from collections import Counter
from collections.abc import Iterable

from trunkline.scheduler.sequence import Sequence

# The oldest goes first once it has been passed over this many times.
PATIENCE = 8


class Turns:
    """Tenants alternate, least served first. Within one, priority decides, and then the least work left.

    Priority counts only inside a tenant, or any caller could put itself ahead of all others.
    """

    def __init__(self) -> None:
        self._served: Counter[str] = Counter()
        self._floor = 0  # a tenant that was idle earns no credit beyond this

    def order(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        places: Counter[str] = Counter()
        keys = {}
        for sequence in sorted(sequences, key=lambda s: (s.request.submit.priority, s.backlog, s.age_rank)):
            tenant = sequence.request.namespace.tenant
            places[tenant] += 1
            keys[sequence] = (places[tenant], max(self._served[tenant], self._floor))
        order = sorted(keys, key=keys.__getitem__)
        if order and (oldest := _oldest(order)).passed_over >= PATIENCE:
            order.remove(oldest)
            order.insert(0, oldest)
        return order

    def record(self, order: list[Sequence], served: dict[Sequence, int]) -> None:
        """`served` gives the tokens of those in `order` that had their turn."""
        for sequence, tokens in served.items():
            tenant = sequence.request.namespace.tenant
            self._floor = max(self._served[tenant], self._floor)
            self._served[tenant] = self._floor + tokens
        if served:
            oldest = _oldest(order)
            oldest.passed_over = 0 if oldest in served else oldest.passed_over + 1


def _oldest(sequences: list[Sequence]) -> Sequence:
    return min(sequences, key=lambda sequence: sequence.age_rank)
