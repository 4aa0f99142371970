"""Subtrees that are out of their tree, and are freed a slice at a time so that no step is held up."""

from collections.abc import Iterable

from trunkline.cache.tree import Node

SLICE_NODES = 512


class ErasedNodes:
    """Tenants take turns, so one's small flush never waits for another's large one."""

    def __init__(self) -> None:
        self.tops: dict[str, list[Node]] = {}  # by tenant; the first has the next turn

    def __bool__(self) -> bool:
        return bool(self.tops)

    def __contains__(self, tenant: str) -> bool:
        return tenant in self.tops

    def add(self, tenant: str, tops: Iterable[Node]) -> None:
        """They may be roots. The tenant has the next turn."""
        waiting = self.tops.pop(tenant, [])
        waiting += tops
        if waiting:
            self.tops = {tenant: waiting, **self.tops}

    def take_slice(self) -> list[Node]:
        """Each comes without its links, so that dropping it frees it. Roots are left out."""
        if not self.tops:
            return []
        waiting = self.tops.pop(tenant := next(iter(self.tops)))
        taken: list[Node] = []
        while waiting and len(taken) < SLICE_NODES:
            if (node := waiting.pop()).parent:
                taken.append(node)
            waiting += node.children.values()
            node.children.clear()
            node.parent = None
        if waiting:
            self.tops[tenant] = waiting
        return taken
