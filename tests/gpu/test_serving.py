"""The whole engine on a card, with graphs and lookahead, against transformers in float32."""

import pytest
import torch

from tests.engine.conftest import folder as folder
from tests.engine.conftest import oracle as oracle
from tests.engine.rig import Rig, random_tokens
from tests.gpu.rig import needs_card, round_llama
from tests.speculation.conftest import FEW_TOKENS
from tests.speculation.heads import PlainHead
from tests.speculation.own_heads import save_with_head
from tests.tiny import FAMILIES, STATEFUL_FAMILIES, VOCAB_SIZE, Oracle, save_tiny, save_tiny_llama

pytestmark = needs_card


def on_card(folder, **options):
    return Rig(folder, **{"device": "cuda", "cache_tokens": 32768} | options)


def tokens_of(count, first):
    return [first, *random_tokens(count - 1, first)]


def ask(rig, oracle, prompts, max_tokens=12, **options):
    """Sends the prompts together, and checks every output token's log-probability."""
    replies = [rig.submit(prompt, max_tokens, **{"logprobs": 1} | options) for prompt in prompts]
    rig.finish()
    for reply in replies:
        assert len(reply.output) == max_tokens
        reply.assert_matches(oracle)
    return replies


@pytest.fixture(scope="module")
def rig(folder):
    return on_card(folder)


def test_cold_then_a_hit_at_any_token(rig, oracle):
    prompt = tokens_of(700, 10)
    (cold,) = ask(rig, oracle, [prompt])
    assert cold.cache.cached_tokens == 0
    for branch in (1, 181, 699):
        (hit,) = ask(rig, oracle, [[*prompt[:branch], (prompt[branch] + 1) % VOCAB_SIZE, 5, 6]])
        assert hit.cache.device == branch
    (follow_up,) = ask(rig, oracle, [[*prompt, *cold.output, 7]])
    assert follow_up.cache.device >= 700 + 11


def test_a_document_in_flight_is_computed_once(rig, oracle):
    document = tokens_of(1500, 11)
    replies = ask(rig, oracle, [document + tokens_of(9, user) for user in range(20)])
    assert sum(reply.cache.cached_tokens for reply in replies) == 19 * 1500
    assert any(reply.cache.in_flight for reply in replies)


def test_a_cached_prompt_is_scored_again(rig, oracle):
    prompt = tokens_of(200, 12)
    ask(rig, oracle, [prompt])
    (reply,) = ask(rig, oracle, [prompt], 1, prompt_logprobs=2)
    expected = oracle.scores(prompt[:1], prompt[1:])
    assert [score.logprob for score in reply.prompt_scores] == pytest.approx(expected, abs=1e-3)


def test_penalties_count_tokens_that_are_still_on_the_card(rig, oracle):
    prompt = tokens_of(30, 13)
    penalties = {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.3}
    (reply,) = ask(rig, oracle, [prompt], 40, logit_bias={9: 12.0}, **penalties)
    assert 1 < reply.output.count(9) < 40
    for at, token in enumerate(reply.output):
        output = reply.output[:at]
        logits = oracle.model(torch.tensor([prompt + output])).logits[0, -1]
        logits = logits.detach().tolist()
        logits[9] += 12
        for seen in {*prompt, *output}:
            logits[seen] *= 1 / 1.3 if logits[seen] > 0 else 1.3
            logits[seen] -= 1.5 * output.count(seen) + 0.5 * (seen in output)
        assert logits[token] >= max(logits) - 1e-3


def test_a_seeded_sample_stays_in_its_top_k_whatever_it_is_batched_with(rig, oracle):
    prompt, sampling = tokens_of(30, 14), {"temperature": 1.0, "top_k": 4, "top_p": 0.95, "seed": 1}
    (alone,) = ask(rig, oracle, [prompt], 30, **sampling)
    assert ask(rig, oracle, [tokens_of(90, 15), prompt], 30, **sampling)[1].output == alone.output
    ranked = oracle.logprobs(prompt + alone.output)[29:-1].topk(4).indices.tolist()
    assert len({top.index(token) for top, token in zip(ranked, alone.output, strict=True)}) > 1


@pytest.mark.parametrize("host_ratio", [0, 2])
def test_preempted_requests_resume(folder, oracle, host_ratio):
    rig = on_card(folder, cache_tokens=512, page_size=16, host_cache_ratio=host_ratio)
    ask(rig, oracle, [tokens_of(60, seed) for seed in range(6)], 150)
    assert rig.stats.preemptions > 0


def test_prompts_come_back_from_the_host(folder, oracle):
    rig = on_card(folder, cache_tokens=1000, host_cache_ratio=4)
    prompts = [tokens_of(400, seed) for seed in range(8)]
    ask(rig, oracle, prompts)
    replies = ask(rig, oracle, [[*prompt, 3, 4] for prompt in prompts])
    assert min(reply.cache.cached_tokens for reply in replies) >= 400
    assert sum(reply.cache.host for reply in replies) >= 8 * 400 - 1000


def test_prompts_come_back_from_disk_after_a_restart(folder, oracle, tmp_path):
    options = {"cache_tokens": 1000, "host_cache_ratio": 2, "disk_cache": tmp_path / "cache"}
    prompts = [tokens_of(600, seed) for seed in range(3)]
    rig = on_card(folder, **options)
    ask(rig, oracle, prompts)
    rig.engine.close()
    rig = on_card(folder, **options)
    for prompt in prompts:
        (reply,) = ask(rig, oracle, [[*prompt, 3, 4]])
        assert reply.cache.disk >= 600
    rig.engine.close()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_flight_and_from_disk_after_a_restart(family, tmp_path):
    folder, document = save_tiny(family, tmp_path / "model"), random_tokens(600, 0)
    rig, oracle = on_card(folder, disk_cache=tmp_path / "cache"), Oracle(folder)
    replies = [rig.submit([*document, 3 + user, *random_tokens(user, user)], 20) for user in range(3)]
    rig.finish()
    rig.engine.close()
    assert [reply.cache.in_flight for reply in replies] == [0, 600, 600]
    rig = on_card(folder, disk_cache=tmp_path / "cache")
    sequel = rig.ask([*replies[0].prompt, *replies[0].output, 5])
    rig.engine.close()
    assert sequel.cache.disk >= 620
    for reply in (*replies, sequel):
        reply.assert_matches(oracle)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_checkpoint_comes_back_from_the_host(family, tmp_path):
    folder, document = save_tiny(family, tmp_path), random_tokens(600, 0)
    rig = on_card(folder, cache_tokens=2048, host_cache_ratio=8)
    rig.ask(document, 0, boundaries=[600])
    rig.ask(random_tokens(2047, 1), 0, use_cache=False)
    reply = rig.ask([*document, 1, 2])
    assert reply.cache.cached_tokens == 600
    assert reply.cache.host >= 599
    reply.assert_matches(Oracle(folder))


@pytest.mark.parametrize(
    ("family", "speculate"),
    [("llama", "lookup"), ("llama", "draft"), ("llama", "eagle3"), ("qwen3_5", "eagle3")]
    + [("qwen3_5_moe", "mtp"), ("glm4_moe_lite", "mtp")]
    + [(family, "lookup") for family in STATEFUL_FAMILIES],
)
def test_drafts_are_accepted_and_rejected_without_a_trace(family, speculate, tmp_path):
    folder, options = tmp_path / "model", {}
    oracle = (
        save_with_head(family, folder).oracle if speculate == "mtp" else Oracle(save_tiny(family, folder))
    )
    if speculate == "eagle3":  # the biased replies keep to tokens that this head knows
        head = PlainHead(oracle.model, aux_layers=[1, 2, 4], vocabulary=FEW_TOKENS).save(tmp_path / "head")
        options = {"draft_model": str(head), "draft_topk": 2}
    how = {"logit_bias": dict.fromkeys(FEW_TOKENS, 30.0), "temperature": 3.0, "seed": 0}
    if speculate == "draft":  # the model itself, which only the penalty makes wrong
        options, how = {"draft_model": str(folder)}, {"presence_penalty": 2.0}
    if speculate == "mtp":  # which favours a few tokens, as its model does
        how = {}
    rig = on_card(folder, speculate=speculate, draft_steps=4, **options)
    replies = [rig.submit(random_tokens(length, 0), 48, **how) for length in (5, 240)]
    rig.finish()
    for reply in replies:
        assert 1.1 < reply.speculation.acceptance_length < 5
        reply.assert_matches(oracle)
        sequel = rig.ask([*reply.prompt, *reply.output, 5])
        assert sequel.cache.device >= len(sequel.prompt) - 2
        sequel.assert_matches(oracle)


def test_int8_gives_the_answers_of_the_rounded_model(tmp_path):
    folder = save_tiny_llama(tmp_path, tie_word_embeddings=True)
    oracle = Oracle(folder)
    round_llama(oracle.model.model)
    rig = on_card(folder, quantize="int8")
    replies = [rig.submit(random_tokens(length, length), 6, temperature=2.0, seed=0) for length in (3, 30)]
    rig.finish()
    for reply in replies:
        reply.assert_matches(oracle)
