"""Why a prompt was not reused further. Everything here looks at one namespace and leaves the cache alone."""

from array import array
from typing import NamedTuple

from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.recent import RecentTree
from trunkline.cache.tree import PrefixMatch
from trunkline.messages import EXCERPT_TOKENS, Miss, Submit
from trunkline.records import CHECKPOINT, Namespace, Stamped, Tokens
from trunkline.tier_jobs import Divergence

_NEGLIGIBLE_TOKENS = 16  # about what unrelated chats share through their template
_HISTORY_RATIO = 16  # tokens remembered for each token of capacity
_MIN_HISTORY_TOKENS, _MAX_HISTORY_TOKENS = 2**20, 2**26


class ComputedHistory(RecentTree):
    """The ids of what has been computed lately, cached or not. It tells `evicted` from `new`."""

    def add(self, namespace: Namespace, tokens: Tokens) -> None:
        tip = self.seen(namespace, tokens)
        if rest := tokens[tip.end :]:
            if tip.parent and not tip.children:
                self.tokens += len(rest)
                tip.tokens += rest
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
    instead: Tokens  # that sequence's next tokens, if it had any
    computed: int  # at some time
    present: int  # in memory, or on their way there


class MissDiagnoser:
    def __init__(self, cache: PrefixCache) -> None:
        tokens = _HISTORY_RATIO * (cache.placement.device.capacity + cache.placement.host_capacity)
        self.history = ComputedHistory(max(_MIN_HISTORY_TOKENS, min(tokens, _MAX_HISTORY_TOKENS)))
        self._cache = cache

    def record(self, work: Stamped, computed: Tokens) -> None:
        if self._cache.epochs.is_current(work):
            self.history.add(work.namespace, computed)

    def match_on_arrival(self, submit: Submit) -> ArrivalMatch:
        namespace, prompt = submit.namespace, submit.prompt
        live, past = self._cache.tree.match(namespace, prompt), self.history.tree.match(namespace, prompt)
        known = max(live.length, past.length)
        instead = _other_branch(past, prompt, known) or self._quote_tree(submit, live, known)
        written = sum(min(node.written, live.overlap(node)) for node in live.nodes)
        present = sum(min(node.promised, live.overlap(node)) for node in live.nodes)
        return ArrivalMatch(known, instead, max(past.length, written), present)

    def diagnose(self, submit: Submit, arrival: ArrivalMatch, stored: Divergence, reused: int) -> Miss | None:
        """Explains why no more than `reused` tokens of the prompt were reused."""
        known, instead, computed, present = arrival
        prompt, checkpoints = submit.prompt, self._cache.checkpoint_tokens > 0
        # Storage knows what memory has forgotten, or never saw: an earlier run's prompts, or a peer's.
        if stored.known > known or (stored.known == known and not instead):
            known, instead = stored
        if submit.sampling.prompt_logprobs is not None:  # it asked for cached tokens to run again
            reused = max(reused, present, stored.known)
        if reused > known:  # from the disk, or from a request that was admitted in the meantime
            match = self._cache.tree.match(submit.namespace, prompt[:reused])
            known, instead = reused, self._quote_tree(submit, match, reused)
        if not known:
            return Miss("new", 0, 0, instead)
        reusable = max(computed, stored.known, present if checkpoints else 0)
        reusable = min(reusable, len(prompt) - 1)  # the last token always runs
        lost = reusable - reused
        if lost > 0 and not (instead and lost < min(_NEGLIGIBLE_TOKENS, len(prompt) - known)):
            has_kv = checkpoints and max(present, stored.known) >= reusable
            return Miss("no_checkpoint" if has_kv else "evicted", reused, known, instead)
        return Miss("diverged", known, known, instead) if instead else None

    def _quote_tree(self, submit: Submit, match: PrefixMatch, known: int) -> Tokens:
        """Nothing while a running request keeps flushed text in the tree. The history never has any."""
        paths = (path for path in self._cache.paths if path.namespace == submit.namespace)
        if all(map(self._cache.epochs.is_current, paths)):
            return _other_branch(match, submit.prompt, known)
        return array("i")


def _other_branch(match: PrefixMatch, prompt: Tokens, known: int) -> Tokens:
    """If the match is `known` tokens long, how its newest branch goes on that is not the prompt's own."""
    branch = array("i")
    if not match.nodes or match.length != known or known == len(prompt):
        return branch
    node, own = match.nodes[-1], prompt[known]
    branch += node.tokens[match.overlap(node) : match.overlap(node) + EXCERPT_TOKENS]
    while len(branch) < EXCERPT_TOKENS:
        skipped = (CHECKPOINT,) if branch else (CHECKPOINT, own)
        token = next((token for token in reversed(node.children) if token not in skipped), None)
        if token is None:
            break
        node = node.children[token]
        branch += node.tokens[: EXCERPT_TOKENS - len(branch)]
    return array("i") if branch and branch[0] == own else branch
