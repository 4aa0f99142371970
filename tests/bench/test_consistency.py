import threading

from tests.bench.mock_server import VOCAB_SIZE
from trunkline.bench.client import TimedReply
from trunkline.bench.consistency import Consistency
from trunkline.bench.prompts import PromptSource


class FickleServer:
    """Request 2 changes on a hit, and requests 2 and 5 if they meet others. A batch must come at once."""

    def __init__(self, users):
        self._batch = threading.Barrier(users, timeout=30)
        self._salts = []

    def chat(self, text, max_tokens, *, cache_prompt, cache_salt):
        number = int(text.rpartition("Request ")[2].partition(":")[0])
        is_hit = cache_prompt and cache_salt in self._salts
        self._salts += [cache_salt] * cache_prompt
        is_batched = cache_prompt and cache_salt != self._salts[0]
        if is_batched:
            self._batch.wait()
        changes = number in (2, 5) if is_batched else is_hit and number == 2
        return TimedReply(0, 1, 2, 400, max_tokens, 300 * is_hit, None, f"{number} {changes}", [])


def test_it_counts_the_replies_that_differ_from_the_cold_ones():
    result = Consistency(replies=6, users=3).run(FickleServer(3), PromptSource(VOCAB_SIZE, 0))
    assert (result.changed_when_cached, result.changed_when_batched) == ([2], [2, 5])
    assert {figure.key: figure.value for figure in result.figures()} == {
        "replies": 6,
        "changed_cached": 1,
        "changed_batched": 2,
        "changed": 2,
        "reused_cold": 0,
        "reused_cached": 6 * 300,
    }
