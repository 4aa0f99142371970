"""Past some length, LongRoPE rotates a whole sequence by other factors."""

import pytest

from tests.engine.rig import Rig, random_tokens
from tests.tiny import LONG_ROPE_AFTER, Oracle, save_tiny

TEXT = random_tokens(LONG_ROPE_AFTER + 20, 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny("phi3_longrope", tmp_path_factory.mktemp("model"))


def assert_matches(reply, oracle):
    tokens = reply.prompt + reply.output
    expected = [oracle.logprobs(tokens[:at])[-1][tokens[at]] for at in range(len(reply.prompt), len(tokens))]
    assert reply.logprobs() == pytest.approx([float(value) for value in expected], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"speculate": "lookup", "draft_steps": 4}], ids=["plain", "drafts"])
def test_short_long_and_crossing_replies_match_transformers_and_share_only_their_own_state(folder, options):
    rig, oracle, repeating = Rig(folder, **options), Oracle(folder), {7: 50.0}
    lengths = [LONG_ROPE_AFTER - 20, LONG_ROPE_AFTER - 5, LONG_ROPE_AFTER, LONG_ROPE_AFTER + 1]
    for _ in range(2):
        replies = [rig.submit(TEXT[:length], 10, logit_bias=repeating) for length in lengths]
        rig.finish()
        for reply in replies:
            assert_matches(reply, oracle)
    assert [reply.cache.cached_tokens for reply in replies] == [length - 1 for length in lengths]


def test_an_uncached_reply_that_crosses_the_line_leaves_nothing(folder):
    rig = Rig(folder)
    assert_matches(rig.ask(TEXT[: LONG_ROPE_AFTER - 2], 6, use_cache=False), Oracle(folder))
    assert rig.stats.device_tokens == 0
