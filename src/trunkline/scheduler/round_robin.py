"""A queue in which tenants take turns."""

from collections import deque
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class RoundRobinQueue(Generic[_Item]):
    """A tenant that has more than `limit` items loses its own oldest, so a flood costs the others nothing."""

    def __init__(self, limit: int) -> None:
        self.by_tenant: dict[str, deque[_Item]] = {}  # the first has the next turn
        self._limit = limit

    def __len__(self) -> int:
        return sum(map(len, self.by_tenant.values()))

    def add(self, tenant: str, item: _Item) -> None:
        self.by_tenant.setdefault(tenant, deque(maxlen=self._limit)).append(item)

    def take(self) -> _Item:
        tenant = next(iter(self.by_tenant))
        items = self.by_tenant.pop(tenant)
        item = items.popleft()
        if items:
            self.by_tenant[tenant] = items
        return item
