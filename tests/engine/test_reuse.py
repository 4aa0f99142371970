"""However state is reused, log-probabilities are transformers' own."""

import pytest

from tests.engine.rig import Rig, random_tokens
from trunkline.records import CacheUsage, PinRequest


def test_cold_prompt_in_several_chunks(folder, oracle):
    reply = Rig(folder).ask(random_tokens(1300, 0), 8)
    reply.assert_matches(oracle)
    assert reply.cache == CacheUsage()
    assert reply.output == oracle.logprobs(reply.prompt + reply.output)[-9:-1].argmax(dim=1).tolist()


@pytest.mark.parametrize("page_size", [1, 16, 128])
def test_hit_at_any_branch_point(folder, oracle, page_size):
    rig, document = Rig(folder, page_size=page_size), random_tokens(260, 0)
    rig.ask(document)
    for branch in (180, 1, 15, 16, 17, 127, 128, 129, 259):
        reply = rig.ask([*document[:branch], 0, *random_tokens(5, branch)])
        assert reply.cache == CacheUsage(device=branch)
        reply.assert_matches(oracle)


def test_repeated_prompt_replays_only_its_last_token(folder, oracle):
    rig = Rig(folder)
    first, again = rig.ask(random_tokens(50, 0), 20), rig.ask(random_tokens(50, 0), 20)
    assert (again.cache.device, again.output) == (49, first.output)
    assert rig.stats.device_tokens == 50 + 19
    again.assert_matches(oracle)


def test_eight_users_on_a_document_that_is_still_being_computed(folder, oracle):
    rig, document = Rig(folder), random_tokens(1100, 0)
    replies = [rig.submit([*document, 3, *random_tokens(31, 0)], 12)]
    rig.step()
    replies += [rig.submit([*document, 3 + user, *random_tokens(31, user)], 12) for user in range(1, 8)]
    rig.finish()
    assert rig.stats.prefill_tokens == 1100 + 8 * 32
    assert [reply.cache for reply in replies] == [CacheUsage()] + 7 * [CacheUsage(device=512, in_flight=588)]
    for reply in replies:
        reply.assert_matches(oracle)


def test_output_of_a_running_request_is_reused(folder, oracle):
    rig = Rig(folder)
    first = rig.submit(random_tokens(70, 0), 60)
    rig.step(30)
    second = rig.submit([*first.prompt, *first.output, 0, 0], 40)
    rig.finish()
    assert second.cache.cached_tokens == 70 + 30
    first.assert_matches(oracle)
    second.assert_matches(oracle)


def test_others_and_a_retry_go_on_from_where_a_hang_up_got_to(folder, oracle):
    rig, document = Rig(folder), random_tokens(1400, 0)
    first = rig.submit([*document, 1])
    rig.step()
    other = rig.submit([*document[:1000], 2])
    rig.hang_up(first)
    rig.finish()
    retry = rig.ask(first.prompt)
    assert (other.cache.cached_tokens, retry.cache.cached_tokens) == (512, 1000)
    assert rig.stats.prefill_tokens == 1400 + 2
    other.assert_matches(oracle)
    retry.assert_matches(oracle)


def test_choices_compute_the_prompt_once(folder, oracle):
    rig = Rig(folder)
    reply = rig.ask(random_tokens(200, 0), 10, choices=5, temperature=1, seed=0)
    assert (rig.stats.prefill_tokens, reply.cache.cached_tokens) == (200, 0)
    assert len({tuple(output) for output in reply.outputs}) == 5
    reply.assert_matches(oracle)


def test_batch_with_nested_shared_prefixes(folder, oracle):
    rig, trunk = Rig(folder), random_tokens(500, 0)
    lengths = [0, 0, 10, 70, 70, 150, 150, 230, 230, 310, 310, 500, 500]
    replies = [
        rig.submit([*trunk[:length], *random_tokens(3, at + 1)], 20) for at, length in enumerate(lengths)
    ]
    rig.finish()
    for reply in replies:
        reply.assert_matches(oracle)


@pytest.mark.parametrize("host_ratio", [0, 1])
def test_preempted_requests_resume_with_the_same_answer(folder, oracle, host_ratio):
    rig, options = Rig(folder, cache_tokens=200, host_cache_ratio=host_ratio), {"temperature": 1, "seed": 5}
    replies = [rig.submit(random_tokens(30, user), 90, **options) for user in range(5)]
    rig.finish()
    assert rig.stats.preemptions >= 3
    for reply in replies:
        assert reply.cache.cached_tokens == 0
        reply.assert_matches(oracle)
    assert Rig(folder).ask(replies[-1].prompt, 90, **options).output == replies[-1].output


@pytest.mark.parametrize("page_size", [1, 64])
def test_two_full_tiers_trade_places(folder, oracle, page_size):
    rig = Rig(folder, cache_tokens=400, host_cache_ratio=1, page_size=page_size)
    documents = [random_tokens(390, seed) for seed in (0, 1)]
    for document in documents:
        rig.ask(document)
    for document in documents * 2:
        reply = rig.ask(document)
        assert reply.cache.cached_tokens == 389
        assert reply.cache.host > 370
        reply.assert_matches(oracle)


def test_pin_outlasts_four_caches_of_other_traffic(folder, oracle):
    rig, prefix = Rig(folder, cache_tokens=1000), random_tokens(180, 0)
    rig.ask([*prefix, 1, 1, 1], pins=(PinRequest(180),))
    for seed in range(1, 11):
        rig.ask(random_tokens(400, seed), 1)
    reply = rig.ask([*prefix, 2, 2])
    assert reply.cache == CacheUsage(device=180, pinned_tokens=180)
    reply.assert_matches(oracle)


def test_cached_prompt_tokens_are_scored_again(folder, oracle):
    rig, prompt = Rig(folder), random_tokens(700, 0)
    rig.ask(prompt[:600])
    reply = rig.ask(prompt, 0, prompt_logprobs=2)
    expected = oracle.logprobs(prompt)[:-1]
    assert [score.logprob for score in reply.prompt_scores] == pytest.approx(
        oracle.scores(prompt[:1], prompt[1:]), abs=1e-3
    )
    assert [score.top[0][0] for score in reply.prompt_scores] == expected.argmax(dim=1).tolist()
    assert (reply.output, reply.cache.cached_tokens) == ([], 0)
