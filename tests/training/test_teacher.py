from array import array
from itertools import count
from random import Random

import pytest
import torch

from tests.engine.rig import random_tokens
from tests.tiny import Oracle
from trunkline.settings import Settings
from trunkline.sources.folder import FolderSource
from trunkline.training.prompts import Turn
from trunkline.training.teacher import Teacher


def open_teacher(folder):
    return Teacher(
        Settings(model=str(folder), device="cpu", dtype="float32", threads=1), FolderSource(folder)
    )


def conversation(prompt, temperature):
    """Its second turn finds the first in the cache."""
    reply = yield Turn(array("i", prompt), 5, temperature, False)
    yield Turn(array("i", prompt + reply + [7, 8]), 6, temperature, True)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_samples_hold_the_models_states_also_where_the_cache_was_hit(make_model, family):
    folder = make_model(family, num_hidden_layers=8, eos_token_id=None)
    teacher, oracle = open_teacher(folder), Oracle(folder)
    shared = random_tokens(600, seed=0)  # more than one step's worth
    prompts = [shared + random_tokens(3, seed) for seed in (1, 2)] + [shared[:9]] * 2
    conversations = map(conversation, prompts, (1.0, 1.0, 0.0, 0.0))

    samples = list(teacher.generate(conversations, frozenset(), Random(0), lambda: False))

    assert sorted(len(sample.tokens) for sample in samples) == [22, 22, 616, 616]
    for tokens, features, hidden in samples:
        with torch.no_grad():
            states = oracle.model(tokens[None, :-1].long(), output_hidden_states=True).hidden_states
        expected = torch.cat([states[layer][0] for layer in (2, 4, 5)], dim=1)
        torch.testing.assert_close(features.float(), expected, rtol=0.01, atol=0.01)
        torch.testing.assert_close(hidden.float(), states[-1][0, -6:], rtol=0.01, atol=0.01)


def test_replies_that_are_cut_short_are_kept(make_model):
    teacher, steps = open_teacher(make_model(eos_token_id=None)), count()
    endless = (iter([Turn(array("i", [5, token]), 100, 0, True)]) for token in range(3, 6))

    samples = list(teacher.generate(endless, frozenset(), Random(0), lambda: next(steps) == 4))

    assert [tuple(map(len, sample)) for sample in samples] == [(6, 5, 4)] * 3
