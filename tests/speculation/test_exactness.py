"""A draft changes when tokens come, and never which."""

from collections import Counter

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.speculation.conftest import FEW_TOKENS
from trunkline.records import SpeculationCounts
from trunkline.speculation import costs

BIAS = dict.fromkeys(FEW_TOKENS, 12.0)
DOCUMENT = random_tokens(90, 0) + FEW_TOKENS * 2
SETTINGS = [
    {},
    {"logit_bias": BIAS, "logprobs": 3},
    {"logit_bias": BIAS, "temperature": 1.5, "seed": 3, "choices": 3},
    {"logit_bias": BIAS, "temperature": 0.8, "top_p": 0.9, "top_k": 5, "seed": 4},
    {"logit_bias": BIAS, "frequency_penalty": 0.3, "presence_penalty": 0.5, "repetition_penalty": 1.1},
]


def ask_all(rig):
    replies = [rig.submit(DOCUMENT + random_tokens(n, n), 40 - n, **how) for n, how in enumerate(SETTINGS)]
    rig.finish()
    return replies


@pytest.fixture(scope="module")
def plain(folder):
    return Rig(folder)


@pytest.fixture(scope="module", params=["lookup", "draft", "chain", "tree"])
def options(request, drafters):
    return drafters[request.param]


@pytest.mark.parametrize(
    "sizing", [{}, {"draft_steps": None, "draft_tokens": None}], ids=["fixed", "automatic"]
)
def test_a_batch_gets_the_same_tokens_and_scores(folder, plain, oracle, options, sizing, monkeypatch):
    cheap_rows = costs.StepCosts({1: 1.0, 512: 1.1}, 0.0)
    monkeypatch.setattr(costs, "measure", lambda _: cheap_rows)
    replies = ask_all(Rig(folder, **options | sizing))
    for reply, expected in zip(replies, ask_all(plain), strict=True):
        assert reply.outputs == expected.outputs
        reply.assert_matches(oracle)
        for score, other in zip(reply.scores[0], expected.scores[0], strict=True):
            assert [token for token, _ in score.top] == [token for token, _ in other.top]
    assert sum((reply.speculation for reply in replies), SpeculationCounts()).acceptance_length > 1.1


def test_a_reply_ends_in_the_middle_of_a_draft(folder, plain, drafters):
    rig, whole = Rig(folder, **drafters["draft"]), plain.ask(DOCUMENT, 12).output
    for length in range(1, 12):
        assert rig.ask(DOCUMENT, length).output == whole[:length]
        stopped = rig.ask(DOCUMENT, 12, stop_tokens=frozenset([whole[length]]))
        assert (stopped.output, stopped.finish_reasons) == (whole[: whole.index(whole[length]) + 1], ["stop"])
    assert rig.ask(DOCUMENT, 9).speculation == SpeculationCounts(steps=2, tokens=8)


def test_only_verified_tokens_are_cached(folder, oracle, options):
    rig = Rig(folder, **options)
    first = rig.ask(DOCUMENT, 30, logit_bias=BIAS)
    assert rig.stats.device_tokens == len(DOCUMENT) + 29
    sequel = rig.ask([*DOCUMENT, *first.output, 5])
    assert sequel.cache.device == len(DOCUMENT) + 29
    sequel.assert_matches(oracle)


def test_a_request_that_fills_the_cache_still_ends(folder, plain, options):
    reply = Rig(folder, cache_tokens=len(DOCUMENT) + 20, **options).ask(DOCUMENT, 20, logit_bias=BIAS)
    assert reply.output == plain.ask(DOCUMENT, 20, logit_bias=BIAS).output


def test_sampled_tokens_follow_the_models_distribution(folder, oracle, drafters):
    """Pearson's test, over the 81 replies of four tokens, against transformers' probabilities."""
    prompt, temperature, length = random_tokens(5, 1), 2.0, 4
    chances = {(): 1.0}
    for _ in range(length):
        chances = {
            (*start, token): chance * share
            for start, chance in chances.items()
            for logits in [oracle.logprobs([*prompt, *start])[-1, FEW_TOKENS]]
            for token, share in zip(FEW_TOKENS, (logits / temperature).softmax(0).tolist(), strict=True)
        }
    rig = Rig(folder, **drafters["tree"])
    how = {"logit_bias": dict.fromkeys(FEW_TOKENS, 80.0), "logprobs": None}
    replies = [rig.ask(prompt, length, choices=60, temperature=temperature, seed=n, **how) for n in range(50)]
    counts = Counter(tuple(output) for reply in replies for output in reply.outputs)
    expected = {output: chance * counts.total() for output, chance in chances.items()}
    statistic = sum((counts[output] - count) ** 2 / count for output, count in expected.items())
    p_value = torch.special.gammaincc(torch.tensor((len(chances) - 1) / 2), torch.tensor(statistic / 2))
    assert p_value > 0.001
    assert rig.stats.speculation.acceptance_length > 1.5


def test_lookup_recalls_earlier_replies_of_its_own_namespace_only(folder):
    """The reply is noise that its seed decides, so nothing but an earlier copy can predict it."""
    rig, noise = Rig(folder, speculate="lookup", draft_steps=8), {"temperature": 1000.0, "seed": 1}

    def accepted(seed, **options):
        speculation = rig.ask(random_tokens(4, seed), 40, **noise, **options).speculation
        return speculation.tokens - speculation.steps

    assert accepted(0, tenant="a") == 0
    assert accepted(1, tenant="a") > 20
    assert accepted(2, tenant="b") == 0
    rig.flush("a")
    assert accepted(3, tenant="a", use_cache=False) == 0
    assert accepted(4, tenant="a") == 0
