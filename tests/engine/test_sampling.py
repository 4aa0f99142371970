from collections import Counter

import pytest
import torch

from tests.engine.rig import Rig, poison_token, random_tokens
from tests.tiny import save_tiny_llama


def test_samples_follow_the_models_distribution(folder, oracle):
    rig, prompt = Rig(folder), random_tokens(10, 0)
    replies = [rig.ask(prompt, 1, choices=128, temperature=0.7, top_k=8, seed=seed) for seed in range(30)]
    counts = Counter(output[0] for reply in replies for output in reply.outputs)
    top = oracle.logprobs(prompt)[-1].topk(8)
    expected = dict(
        zip(top.indices.tolist(), (counts.total() * (top.values / 0.7).softmax(0)).tolist(), strict=True)
    )
    assert set(counts) == set(expected)
    chi_squared = sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items())
    assert chi_squared < 24.3  # 7 degrees of freedom, p = 0.001


def test_a_seed_gives_one_answer_whatever_it_is_batched_with(folder):
    rig, prompt = Rig(folder), random_tokens(10, 0)
    alone = rig.ask(prompt, 20, temperature=1, seed=-7)
    batch = [rig.submit(prompt, 20, temperature=1, seed=seed) for seed in (None, 1, -7, None)]
    rig.finish()
    assert batch[2].output == alone.output
    assert len({tuple(reply.output) for reply in batch}) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -0.7, "presence_penalty": 1.0},
        {"logit_bias": {5: 4.0, 9: 3.5}},
        {"repetition_penalty": 3.0, "frequency_penalty": -1.5, "penalty_window": 12},
    ],
    ids=str,
)
def test_penalties_and_bias_change_the_choice_but_not_the_scores(folder, oracle, options):
    rig, prompt = Rig(folder), random_tokens(120, 0)
    reply, output = rig.ask(prompt, 40, **options), []
    for _ in range(40):
        with torch.no_grad():
            logits = oracle.model(torch.tensor([prompt + output])).logits[0, -1].clone()
        window = (prompt + output)[-options.get("penalty_window", 0) :]
        for token in set(window):
            logits[token] *= options.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
        for token, times in Counter(window if "penalty_window" in options else output).items():
            logits[token] -= options.get("presence_penalty", 0) + times * options.get("frequency_penalty", 0)
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        output.append(int(logits.argmax()))
    assert reply.output == output != rig.ask(prompt, 40).output
    reply.assert_matches(oracle)


def test_each_request_gets_as_many_alternatives_as_it_asked_for(folder, oracle):
    rig = Rig(folder)
    replies = [rig.submit(random_tokens(9, 0), 2, logprobs=top) for top in (None, 5, 0, 2)]
    rig.finish()
    assert [[len(score.top) for score in reply.scores[0]] for reply in replies] == [
        [],
        [5, 5],
        [0, 0],
        [2, 2],
    ]
    top = oracle.logprobs(replies[1].prompt)[-1].topk(5)
    assert dict(replies[1].scores[0][0].top) == pytest.approx(
        dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)), abs=1e-3
    )


def test_a_stop_token_ends_the_reply(folder):
    rig, prompt = Rig(folder), random_tokens(9, 0)
    free = rig.ask(prompt, 10)
    stopped = rig.ask(prompt, 10, stop_tokens=frozenset({free.output[3]}))
    assert stopped.output == free.output[: free.output.index(free.output[3]) + 1]
    assert (free.finish_reasons, stopped.finish_reasons) == (["length"], ["stop"])


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    return poison_token(save_tiny_llama(tmp_path_factory.mktemp("poisoned")), 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("shared", "after"), [(3, 1), (100, 1), (100, 30)])
def test_a_nan_after_a_shared_prefix_fails_only_its_own_request(poisoned, dtype, shared, after):
    rig, prefix = Rig(poisoned, dtype=dtype), random_tokens(shared, 0)
    broken = rig.submit(prefix + [0] + [7] * after)
    sound = rig.submit(prefix + random_tokens(40, 1), logit_bias={0: -100.0})
    rig.finish()
    alone = rig.ask(sound.prompt, logit_bias={0: -100.0}, use_cache=False)
    assert (broken.failure, sound.failure, sound.cache.in_flight) == ("not_finite", None, shared)
    assert sound.logprobs() == pytest.approx(alone.logprobs(), abs=1e-3 if dtype == "float32" else 0.1)
    assert rig.ask(sound.prompt, 1).cache.device == len(sound.prompt) - 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_request_that_yields_nan_fails_alone_and_leaves_nothing(poisoned, dtype):
    rig = Rig(poisoned, dtype=dtype)
    broken, sound = rig.submit([7, 0, *random_tokens(40, 0)]), rig.submit(random_tokens(30, 1))
    rig.finish()
    assert (broken.failure, broken.output) == ("not_finite", [])
    assert sound.output == Rig(poisoned, dtype=dtype).ask(sound.prompt).output
    assert rig.stats.device_tokens == 30 + 3
