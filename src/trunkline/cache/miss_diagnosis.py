"""Why a prompt was not reused further. Everything here looks at one namespace and leaves the cache alone."""

from array import array
from typing import NamedTuple

from trunkline.cache.recent import RecentTree
from trunkline.cache.tree import PrefixMatch, Tree
from trunkline.messages import EXCERPT_TOKENS, Miss
from trunkline.records import CHECKPOINT, Namespace, Tokens
from trunkline.tier_jobs import Divergence

_NEGLIGIBLE_TOKENS = 16  # about what unrelated chats share through their template


class ComputedHistory(RecentTree):
    """The ids of what has been computed lately, cached or not. It tells `evicted` from `new`."""

    def add(self, namespace: Namespace, tokens: Tokens) -> None:
        tip = self.seen(namespace, tokens)
        if rest := tokens[tip.end :]:
            if tip.parent and not tip.children:
                self.lengthen(tip, rest)
            else:
                tip = self.add_child(tip, rest)
        for node in tip.upwards():
            assert node.parent is not None
            # The newest branch goes last, which makes it the one that an explanation quotes.
            node.parent.children[node.tokens[0]] = node.parent.children.pop(node.tokens[0])
        self.touch(tip)


class ArrivalMatch(NamedTuple):
    """What was known of a prompt when it arrived, in leading tokens."""

    known: int  # the same as in an earlier sequence
    instead: Tokens  # how that sequence went on, if it did
    computed: int = 0  # at some time
    present: int = 0  # in memory, or on their way there

    def with_stored(self, stored: Divergence, *, checkpoints: bool) -> "ArrivalMatch":
        """Storage knows what memory has forgotten, or never saw: an earlier run's prompts, or a peer's."""
        known, instead, computed, present = self
        if stored.known > known or (stored.known == known and not instead):
            known, instead = stored
        if checkpoints:
            present = max(present, stored.known)
        return ArrivalMatch(known, instead, max(computed, stored.known), present)

    def extended(
        self, tree: Tree, namespace: Namespace, prompt: Tokens, known: int, *, may_quote: bool
    ) -> "ArrivalMatch":
        match = tree.match(namespace, prompt[:known])
        instead = _other_sequel(match, prompt) if may_quote and match.length == known else array("i")
        return self._replace(known=known, instead=instead)


def match_on_arrival(
    tree: Tree, history: ComputedHistory, namespace: Namespace, prompt: Tokens, *, may_quote: bool
) -> ArrivalMatch:
    """`may_quote` is about the tree. The trail never has flushed text."""
    live, past = tree.match(namespace, prompt), history.tree.match(namespace, prompt)
    known = max(live.length, past.length)
    quotable = [past, live] if may_quote else [past]
    sequels = (_other_sequel(match, prompt) for match in quotable if match.length == known)
    written = sum(min(node.written, live.overlap(node)) for node in live.nodes)
    present = sum(min(node.promised, live.overlap(node)) for node in live.nodes)
    return ArrivalMatch(known, next(filter(None, sequels), array("i")), max(past.length, written), present)


def diagnose_miss(
    prompt: Tokens, arrival_match: ArrivalMatch, reused: int, *, checkpoints: bool
) -> Miss | None:
    """Explains why only `reused` tokens of the prompt were, given what was seen on its arrival."""
    known, instead, computed, present = arrival_match
    if not known:
        return Miss("new", 0, 0, instead)
    reach = min(max(computed, present) if checkpoints else computed, len(prompt) - 1)  # the last token runs
    lost = reach - reused
    if lost > 0 and not (instead and lost < min(_NEGLIGIBLE_TOKENS, len(prompt) - known)):
        has_rows = checkpoints and present >= reach
        return Miss("no_checkpoint" if has_rows else "evicted", reused, known, instead)
    return Miss("diverged", known, known, instead) if instead else None


def _other_sequel(match: PrefixMatch, prompt: Tokens) -> Tokens:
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
