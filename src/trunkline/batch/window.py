"""The prompts that are in the engine at once: as many as fill its batch, and no more than its cache holds.

The engine admits a request if its prompt fits, and preempts one if the replies then do not. What a preempted
request has computed may be evicted. The window avoids that, by counting the slots that its requests will have
taken by their end.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from trunkline.messages import EngineInfo, Submit
from trunkline.plan import MAX_RUNNING
from trunkline.records import NamedPin, common_length

_MAX_SEQUENCES = 2 * MAX_RUNNING  # so that the engine has a queue from which to refill its batch
# Most replies end far short of their limit, which by default is the whole context.
_FIRST_GUESS_TOKENS = 128
_GUESS_MEMORY = 32  # replies
_GUESS_MARGIN = 2


@dataclass
class _Entry:
    submit: Submit
    shared: int  # leading tokens that the entry before it holds too
    reply_tokens: int  # the room for each choice


class Window:
    """Prompts enter in sorted order, so the slots of their trie are the sum of what each adds to the last."""

    def __init__(
        self,
        info: EngineInfo,
        pins: Iterable[NamedPin] = (),
        pinned_slots: int = 0,
        *,
        has_storage: bool = False,
    ) -> None:
        self._has_storage = has_storage
        self._checkpoint_slots = info.checkpoint_tokens
        self._capacity = info.cache_tokens - pinned_slots
        self._device_pins = {pin.name for pin in pins if pin.keep == "device"}
        self._entries: list[_Entry] = []
        self._slots = info.checkpoint_tokens  # the one from which the first entry starts
        self._sequences = 0
        self._mean_reply_tokens = float(_FIRST_GUESS_TOKENS)
        self._mean_square_reply_tokens = self._mean_reply_tokens**2

    def affordable_forks(self, submit: Submit, forks: Sequence[int]) -> tuple[int, ...]:
        """Their checkpoints may take half of the room beside the prompt. Those that save most are kept."""
        if not self._checkpoint_slots:
            return tuple(forks[-1:])
        room = self._capacity - len(submit.prompt) + self._pinned_tokens(submit)
        tokens_saved = {fork: fork - before for before, fork in pairwise([0, *forks])}
        best_first = sorted(forks, key=tokens_saved.__getitem__, reverse=True)
        return tuple(sorted(best_first[: max(1, room // 2 // self._checkpoint_slots)]))

    def admit(self, submit: Submit) -> bool:
        """Adds it if it fits, or if the window is empty."""
        if self._sequences + submit.choices > _MAX_SEQUENCES:
            return False
        shared = _shared_tokens(self._entries[-1].submit, submit) if self._entries else 0
        reply_tokens = min(submit.sampling.max_tokens, self._reply_room()) + 1
        slots = self._slots_of(entry := _Entry(submit, shared, reply_tokens))
        if self._entries and self._slots + slots > self._capacity:
            return False
        self._entries.append(entry)
        self._slots += slots
        self._sequences += submit.choices
        return True

    def remove(self, request_id: int, output_tokens: int) -> None:
        index = next(at for at, entry in enumerate(self._entries) if entry.submit.request_id == request_id)
        entry = self._entries.pop(index)
        self._slots -= self._slots_of(entry)
        self._sequences -= entry.submit.choices
        reply_tokens = output_tokens / entry.submit.choices
        self._mean_reply_tokens += (reply_tokens - self._mean_reply_tokens) / _GUESS_MEMORY
        self._mean_square_reply_tokens += (reply_tokens**2 - self._mean_square_reply_tokens) / _GUESS_MEMORY
        if index < len(self._entries):  # the next one now pays for what only these two shared
            following = self._entries[index]
            self._slots -= self._slots_of(following)
            following.shared = min(following.shared, entry.shared)
            self._slots += self._slots_of(following)

    def _reply_room(self) -> int:
        """Where a few replies are far longer than the rest, they outstay them and fill the window.

        With KV alone, to preempt some is faster than to run fewer. But checkpoints are evicted before that,
        and each request then runs its whole prompt again. So there, a reply counts by its length.
        """
        room = _GUESS_MARGIN * self._mean_reply_tokens
        if self._checkpoint_slots:
            room = max(room, self._mean_square_reply_tokens / max(1, self._mean_reply_tokens))
        return int(room)

    def _slots_of(self, entry: _Entry) -> int:
        submit = entry.submit
        paid = max(entry.shared, self._pinned_tokens(submit))
        checkpoints = sum(fork > paid for fork in submit.forks or ()) + (submit.choices > 1)
        checkpoints += self._has_storage  # the engine sets room aside for one that it may load
        tokens = len(submit.prompt) - paid + submit.choices * entry.reply_tokens
        return tokens + checkpoints * self._checkpoint_slots

    def _pinned_tokens(self, submit: Submit) -> int:
        return submit.prefix_tokens if submit.prefix in self._device_pins else 0


def _shared_tokens(first: Submit, second: Submit) -> int:
    may_share = first.use_cache and second.use_cache and first.namespace == second.namespace
    return common_length(first.prompt, second.prompt) if may_share else 0
