"""The whole engine on a card, with graphs and lookahead, against transformers in float32."""

import random
from array import array
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.gpu.rig import needs_card, rounded
from tests.speculation.conftest import FEW_TOKENS
from tests.speculation.heads import PlainHead
from tests.tiny import FAMILIES, STATEFUL_FAMILIES, VOCAB_SIZE, Oracle, save_tiny, save_tiny_llama
from trunkline.engine.assembly import assemble
from trunkline.messages import Generated, Prefilled, Submit
from trunkline.records import Sampling
from trunkline.settings import Settings

pytestmark = needs_card
GREEDY = Sampling(12, temperature=0, logprobs=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


def start(folder, **options):
    engine, info = assemble(Settings(model=str(folder), dtype="float32", **options), folder)
    assert info.backend.startswith("cuda")
    return engine


def tokens_of(count, seed):
    return [seed, *random.Random(seed).choices(range(VOCAB_SIZE), k=count - 1)]


def ask(engine, oracle, prompts, sampling=GREEDY):
    """Sends the prompts together, and checks every output token's log-probability."""
    for number, prompt in enumerate(prompts):
        engine.handle(Submit(number, array("i", prompt), sampling))
    replies = defaultdict(lambda: SimpleNamespace(tokens=[], logprobs=[]))
    for event in engine.run_until_idle().events:
        reply = replies[event.request_id]
        if isinstance(event, Prefilled):
            reply.cache, reply.prompt_scores = event.cache, event.prompt_scores
        elif isinstance(event, Generated):
            reply.tokens += event.tokens
            reply.logprobs += [score.logprob for score in event.scores]
    for number, prompt in enumerate(prompts):
        reply = replies[number]
        assert len(reply.tokens) == sampling.max_tokens
        assert reply.logprobs == pytest.approx(oracle.scores(prompt, reply.tokens), abs=1e-3)
    return [replies[number] for number in range(len(prompts))]


@pytest.fixture(scope="module")
def engine(folder):
    return start(folder, cache_tokens=20_000)


def test_cold_then_a_hit_at_any_token(engine, oracle):
    prompt = tokens_of(700, 10)
    (cold,) = ask(engine, oracle, [prompt])
    assert cold.cache.cached_tokens == 0
    for branch in (1, 181, 699):
        (hit,) = ask(engine, oracle, [[*prompt[:branch], (prompt[branch] + 1) % VOCAB_SIZE, 5, 6]])
        assert hit.cache.device == branch
    (follow_up,) = ask(engine, oracle, [[*prompt, *cold.tokens, 7]])
    assert follow_up.cache.device >= 700 + 11


def test_a_document_in_flight_is_computed_once(engine, oracle):
    document = tokens_of(1500, 11)
    replies = ask(engine, oracle, [document + tokens_of(9, user) for user in range(20)])
    assert sum(reply.cache.cached_tokens for reply in replies) == 19 * 1500
    assert any(reply.cache.in_flight for reply in replies)


def test_a_cached_prompt_is_scored_again(engine, oracle):
    prompt = tokens_of(200, 12)
    ask(engine, oracle, [prompt])
    (reply,) = ask(engine, oracle, [prompt], Sampling(1, logprobs=0, prompt_logprobs=2))
    expected = oracle.scores(prompt[:1], prompt[1:])
    assert [score.logprob for score in reply.prompt_scores] == pytest.approx(expected, abs=1e-3)


def test_penalties_count_tokens_that_are_still_on_the_card(engine, oracle):
    prompt = tokens_of(30, 13)
    penalties = {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.3}
    sampling = Sampling(40, temperature=0, logprobs=0, logit_bias={9: 12.0}, **penalties)
    (reply,) = ask(engine, oracle, [prompt], sampling)
    assert 1 < reply.tokens.count(9) < 40
    for at, token in enumerate(reply.tokens):
        output = reply.tokens[:at]
        logits = oracle.model(torch.tensor([prompt + output])).logits[0, -1]
        logits = logits.detach().tolist()
        logits[9] += 12
        for seen in {*prompt, *output}:
            logits[seen] *= 1 / 1.3 if logits[seen] > 0 else 1.3
            logits[seen] -= 1.5 * output.count(seen) + 0.5 * (seen in output)
        assert logits[token] >= max(logits) - 1e-3


def test_a_seeded_sample_stays_in_its_top_k_whatever_it_is_batched_with(engine, oracle):
    prompt, sampling = tokens_of(30, 14), Sampling(30, top_k=4, top_p=0.95, seed=1, logprobs=0)
    (alone,) = ask(engine, oracle, [prompt], sampling)
    assert ask(engine, oracle, [tokens_of(90, 15), prompt], sampling)[1].tokens == alone.tokens
    ranked = oracle.logprobs(prompt + alone.tokens)[29:-1].topk(4).indices.tolist()
    assert len({top.index(token) for top, token in zip(ranked, alone.tokens, strict=True)}) > 1


@pytest.mark.parametrize("host_ratio", [0, 2])
def test_preempted_requests_resume(folder, oracle, host_ratio):
    engine = start(folder, cache_tokens=512, page_size=16, host_cache_ratio=host_ratio)
    ask(engine, oracle, [tokens_of(60, seed) for seed in range(6)], Sampling(150, temperature=0, logprobs=0))
    assert engine.report().stats.preemptions > 0


def test_prompts_come_back_from_the_host(folder, oracle):
    engine = start(folder, cache_tokens=1000, host_cache_ratio=4)
    prompts = [tokens_of(400, seed) for seed in range(8)]
    ask(engine, oracle, prompts)
    replies = ask(engine, oracle, [[*prompt, 3, 4] for prompt in prompts])
    assert min(reply.cache.cached_tokens for reply in replies) >= 400
    assert sum(reply.cache.host for reply in replies) >= 8 * 400 - 1000


def test_prompts_come_back_from_disk_after_a_restart(folder, oracle, tmp_path):
    options = {"cache_tokens": 1000, "host_cache_ratio": 2, "disk_cache": tmp_path / "cache"}
    prompts = [tokens_of(600, seed) for seed in range(3)]
    engine = start(folder, **options)
    ask(engine, oracle, prompts)
    engine.close()
    engine = start(folder, **options)
    for prompt in prompts:
        (reply,) = ask(engine, oracle, [[*prompt, 3, 4]])
        assert reply.cache.disk >= 600
    engine.close()


def on_card(folder, **options):
    return Rig(folder, **{"device": "cuda", "cache_tokens": 32768} | options)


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
    + [(family, "lookup") for family in STATEFUL_FAMILIES],
)
def test_drafts_are_accepted_and_rejected_without_a_trace(family, speculate, tmp_path):
    folder = save_tiny(family, tmp_path / "model")
    oracle, options = Oracle(folder), {}
    if speculate == "eagle3":  # the biased replies keep to tokens that this head knows
        head = PlainHead(oracle.model, taps=[1, 2, 4], vocabulary=FEW_TOKENS).save(tmp_path / "head")
        options = {"draft_model": str(head), "draft_topk": 2}
    how = {"logit_bias": dict.fromkeys(FEW_TOKENS, 30.0), "temperature": 3.0, "seed": 0}
    if speculate == "draft":  # the model itself, which only the penalty makes wrong
        options, how = {"draft_model": str(folder)}, {"presence_penalty": 2.0}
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
    for weight in oracle.model.parameters():
        if weight.ndim == 2:
            weight.data = rounded(weight.data).cpu()
    rig = on_card(folder, quantize="int8")
    replies = [rig.submit(random_tokens(length, length), 6, temperature=2.0, seed=0) for length in (3, 30)]
    rig.finish()
    for reply in replies:
        reply.assert_matches(oracle)
