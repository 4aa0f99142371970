"""Spares what a caller has said that its next prompts begin with. No policy's guess is better than that."""

from trunkline.cache.eviction.interface import Ranking
from trunkline.cache.tree import Node


def victim_sparing(ranking: Ranking, wanted_end: Node) -> Node | None:
    """The ranking's victim, but the path to `wanted_end` goes last, from its end.

    So do the checkpoints on that path, and those on held paths, whose requests may still start from them.
    """
    wanted, spared = set(wanted_end.upwards()), []

    def is_wanted(node: Node) -> bool:
        if node.is_checkpoint and node.parent:
            return node.parent in wanted or node.parent.holders > 0
        return node in wanted

    while (victim := ranking.victim()) and is_wanted(victim):
        ranking.discard(victim)
        spared.append(victim)
    for node in spared:
        ranking.add(node)
    return victim or max(spared, key=lambda node: (node.parent not in wanted, node.start), default=None)
