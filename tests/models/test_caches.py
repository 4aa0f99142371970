"""Pools, attention plans and checkpoints follow from what each layer declares."""

from array import array

import numpy as np
import pytest
import torch

from tests.models.rig import BACK_ENDS, random_tokens
from trunkline.models.caches import KvCache, KvLayout, PoolShape
from trunkline.models.decoder import Decoder
from trunkline.models.layers.attention import Attention
from trunkline.models.layers.block import Block
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.models.weights import DummyWeights
from trunkline.plan import Span, StateUse
from trunkline.runner.runner import Runner
from trunkline.sources.config import read_config
from trunkline.sources.shapes import Heads


class LoudWeights(DummyWeights):
    """Large enough for every layer to matter."""

    def get(self, name, *shape):
        return super().get(name, *shape) * (6 if len(shape) == 2 else 1)


def uneven_runner(folder, back_end):
    kernels = BACK_ENDS[back_end](torch.float32)
    load = LayerLoader(read_config(folder, ["llama"]), LoudWeights(kernels.device), kernels)
    caches = [
        KvCache(Heads(4, 2, 16), 16, torch.float32),
        KvCache(Heads(2, 1, 32), 32, torch.float16),
        KvCache(Heads(2, 2, 8), 8, torch.float32, window=5),
        KvCache(Heads(3, 1, 16), 16, torch.float16, window=9),
        KvCache(Heads(3, 3, 16), 16, torch.float32),
    ]
    norm = RmsNorm(load, "norm")
    layers = [
        [
            Block(
                norm,
                Attention(load, f"{index}", Rope(load.config.rope, cache.heads.dim, kernels), cache=cache),
            ),
            Block(norm, Mlp(load, f"{index}")),
        ]
        for index, cache in enumerate(caches)
    ]
    runner = Runner(Decoder(load, layers, norm), kernels)
    runner.state_slots = 2
    runner.allocate(64)
    return runner


def scores(runner, tokens, start, end, state):
    span = Span(np.arange(end, dtype=np.int32), start, tokens[start:end], start, state=state)
    span.score_targets = tokens[start + 1 : end + 1]
    return [score.logprob for score in runner.launch([span]).result().span_scores[0]]


def test_layers_may_differ_in_heads_window_and_dtype(tiny):
    folder, tokens = tiny("llama")[0], array("i", random_tokens(31))
    expected = scores(uneven_runner(folder, "reference"), tokens, 0, 30, StateUse(0))
    runner = uneven_runner(folder, "cpu")
    assert runner.pool_shapes == (PoolShape(10, 16, torch.float32), PoolShape(2, 32, torch.float16))
    assert runner.bytes_per_token == 10 * 16 * 4 + 2 * 32 * 2
    checkpoint = np.arange(40, 40 + runner.state_needs.checkpoint_tokens, dtype=np.int32)
    found = scores(runner, tokens, 0, 20, StateUse(0, checkpoints=[(13, checkpoint)]))[:13]
    found += scores(runner, tokens, 13, 14, StateUse(1, source=checkpoint))
    found += scores(runner, tokens, 14, 30, StateUse(1))
    assert found == pytest.approx(expected, abs=3e-3)


def test_a_layers_key_heads_are_followed_by_its_value_heads():
    """Stored KV has this layout."""
    first, second = (KvCache(Heads(4, 2, 8), 8, torch.float32) for _ in range(2))
    KvLayout([first, second]).bind([torch.arange(8.0).view(8, 1, 1)])
    planes = [part.flatten().tolist() for cache in (first, second) for part in (cache.keys, cache.values)]
    assert planes == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_shared_and_latent_caches_take_only_what_they_hold():
    shared, latent = KvCache(Heads(4, 2, 24), 16, torch.float16), KvCache(Heads(4, 1, 40), 0, torch.float16)
    layout = KvLayout([shared, latent, shared])
    assert [(planes, dim) for planes, dim, _ in layout.pool_shapes] == [(2, 24), (2, 16), (1, 40)]
