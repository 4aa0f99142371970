"""Why a prompt was not reused further. Everything here looks at one namespace and leaves the cache alone."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from trunkline.cache.tree import Match, Node, Tier, Tree
from trunkline.messages import EXCERPT_TOKENS, Miss
from trunkline.records import CHECKPOINT, Namespace, Tokens

MAX_NODES = 2**16
_NEGLIGIBLE_TOKENS = 16  # about what unrelated chats share through their template


class Trail:
    """The ids of what has been computed lately, cached or not. It tells `evicted` from `new`."""

    def __init__(self, max_tokens: int) -> None:
        self.tree = Tree()
        self.tokens = 0
        self._max_tokens = max_tokens
        self._oldest_first: OrderedDict[Node, None] = OrderedDict()  # children before their parents

    def add(self, namespace: Namespace, tokens: Tokens) -> None:
        nodes, length = self.tree.match(namespace, tokens)
        tip = self.tree.boundary(nodes[-1], length) if nodes else self.tree.root(namespace)
        if rest := tokens[length:]:
            self.tokens += len(rest)
            if tip.parent and not tip.children:
                tip.tokens += rest
            else:
                tip = self.tree.add_child(tip, rest)
        for node in tip.upwards():
            assert node.parent is not None
            # The newest branch goes last, which makes it the one that an explanation quotes.
            node.parent.children[node.tokens[0]] = node.parent.children.pop(node.tokens[0])
            self._oldest_first[node] = None
            self._oldest_first.move_to_end(node)
        while self.tokens > self._max_tokens or len(self._oldest_first) > MAX_NODES:
            self._remove(next(iter(self._oldest_first)))

    def forget(self, doomed: Callable[[Namespace], bool]) -> None:
        for node in [node for node in self._oldest_first if doomed(node.namespace)]:
            self._remove(node)

    def _remove(self, leaf: Node) -> None:
        self.tokens -= leaf.size
        del self._oldest_first[leaf]
        self.tree.remove(leaf)


class Sighting(NamedTuple):
    """What was known of a prompt when it arrived, in leading tokens."""

    known: int  # the same as in an earlier sequence
    instead: Tokens  # how that sequence went on, if it did
    computed: int = 0  # at some time
    present: int = 0  # in memory, or on their way there


def look(tree: Tree, trail: Trail, namespace: Namespace, prompt: Tokens) -> Sighting:
    live, past = tree.match(namespace, prompt), trail.tree.match(namespace, prompt)
    known = max(live.length, past.length)
    sequels = [_other_sequel(match, prompt) for match in (past, live) if match.length == known]
    written = sum(min(node.written, live.overlap(node)) for node in live.nodes)
    present = sum(live.overlap(node) for node in live.nodes if node.tier is not Tier.NOWHERE)
    return Sighting(known, sequels[0] or sequels[-1], max(past.length, written), present)


def judge(
    tree: Tree, namespace: Namespace, prompt: Tokens, sighting: Sighting, reused: int, *, checkpoints: bool
) -> Miss | None:
    """Explains why only `reused` tokens of the prompt were, given what was seen on its arrival."""
    known, instead, computed, present = sighting
    if reused > known:  # from the disk, or from a request that was admitted in the meantime
        match = tree.match(namespace, prompt[:reused])
        known, instead = reused, _other_sequel(match, prompt) if match.length == reused else array("i")
    if not known:
        return Miss("new", 0, 0, instead)
    reach = min(max(computed, present) if checkpoints else computed, len(prompt) - 1)  # the last token runs
    lost = reach - reused
    if lost > 0 and not (instead and lost < min(_NEGLIGIBLE_TOKENS, len(prompt) - known)):
        return Miss(
            "no_checkpoint" if checkpoints and present >= reach else "evicted", reused, known, instead
        )
    return Miss("diverged", known, known, instead) if instead else None


def _other_sequel(match: Match, prompt: Tokens) -> Tokens:
    """What follows the match in the tree's newest branch there that is not the prompt's own."""
    sequel = array("i")
    if not match.nodes or match.length == len(prompt):
        return sequel
    node, own = match.nodes[-1], prompt[match.length]
    sequel += node.tokens[match.overlap(node) : match.overlap(node) + EXCERPT_TOKENS]
    while len(sequel) < EXCERPT_TOKENS:
        skipped = (CHECKPOINT,) if sequel else (CHECKPOINT, own)
        token = next((token for token in reversed(node.children) if token not in skipped), None)
        if token is None:
            break
        node = node.children[token]
        sequel += node.tokens[: EXCERPT_TOKENS - len(sequel)]
    return array("i") if sequel and sequel[0] == own else sequel
