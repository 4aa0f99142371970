"""Subtrees that are out of their tree, and are freed a slice at a time so that no step is held up."""

from collections import OrderedDict
from typing import Any

from trunkline.cache.tree import Node

SLICE_NODES = 512


class ErasedNodes(OrderedDict[str, list[dict[Any, Node]]]):
    """By tenant. Tenants take turns, so a small flush never waits for another tenant's large one."""

    def add(self, tenant: str, tops: list[dict[Any, Node]]) -> None:
        """Takes over whole dicts of children or roots, which costs nothing for each node."""
        if tops := [siblings for siblings in tops if siblings]:
            self.setdefault(tenant, []).extend(tops)
            self.move_to_end(tenant, last=False)

    def take_slice(self) -> list[Node]:
        """The nodes come unlinked, so dropping one frees it. Roots are left out."""
        tenant, waiting = self.popitem(last=False)
        taken: list[Node] = []
        while waiting and len(taken) < SLICE_NODES:
            _, node = waiting[-1].popitem()
            if not waiting[-1]:
                waiting.pop()
            if node.parent:
                taken.append(node)
            if node.children:
                waiting.append(node.children)
            node.parent, node.children = None, {}
        if waiting:
            self[tenant] = waiting
        return taken
