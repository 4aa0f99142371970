"""Projections of stored parts, against the same arithmetic in plain torch."""

import pytest
import torch
from torch.nn import functional

from tests.models.rig import BACK_ENDS, assert_close
from trunkline.kernels.formats import FORMATS, StoredPart, WeightFormat
from trunkline.kernels.interface import GELU, SILU
from trunkline.models.layers.feed_forward import Mlp
from trunkline.models.layers.projection import LowRankDelta, Projection, Shard
from trunkline.models.loader import LayerLoader
from trunkline.models.weights import SafetensorsWeights
from trunkline.sources.config import read_config


@pytest.fixture(params=BACK_ENDS)
def kernels(request):
    torch.manual_seed(0)
    return BACK_ENDS[request.param](torch.float32)


@pytest.fixture
def in_blocks(monkeypatch):
    """Enters a new format in the table: eight signed bytes, after a byte that holds their exponent."""

    def decode(data):
        blocks = data.view(torch.int8).unflatten(1, (-1, 9)).float()
        return (blocks[..., 1:] * 2 ** blocks[..., :1]).flatten(1)

    def make(outputs, inputs):
        exponents = torch.randint(-9, -6, (outputs, inputs // 8, 1))
        values = torch.randint(-127, 128, (outputs, inputs // 8, 8))
        data = torch.cat([exponents, values], dim=2).flatten(1).to(torch.int8).view(torch.uint8)
        return StoredPart(data, "blocks"), (values * 2.0**exponents).flatten(1)

    monkeypatch.setitem(FORMATS, "blocks", WeightFormat(8, 9, decode))
    return make


def test_parts_may_differ_in_format(kernels, in_blocks):
    (q, q_weight), (k, k_weight), v = in_blocks(20, 48), in_blocks(6, 48), torch.randn(6, 48).half()
    x, bias = torch.randn(5, 48), torch.randn(32)
    projection = Projection(kernels, [q, k, StoredPart.of(v)], bias=bias)
    assert len(projection.matrices) == 2
    assert_close(projection(x), x @ torch.cat([q_weight, k_weight, v.float()]).T + bias)


@pytest.mark.parametrize("activation", [SILU, GELU], ids=["silu", "gelu"])
def test_a_gate_and_its_up_projection_may_differ_in_format(kernels, in_blocks, activation):
    (gate, gate_weight), up, x = in_blocks(21, 48), torch.randn(21, 48) / 7, torch.randn(5, 48)
    gates = x @ gate_weight.T
    gates = functional.silu(gates) if activation == SILU else functional.gelu(gates, approximate="tanh")
    assert_close(Projection(kernels, [gate, StoredPart.of(up)], activation=activation)(x), gates * (x @ up.T))


def test_a_low_rank_delta_is_added_before_the_activation(kernels):
    weight, shrink, expand, x = (
        torch.randn(40, 16),
        torch.randn(4, 16),
        torch.randn(40, 4),
        torch.randn(3, 16) / 4,
    )
    delta = LowRankDelta(*(Projection(kernels, [StoredPart.of(thin)]) for thin in (shrink, expand)))
    projection = Projection(kernels, list(map(StoredPart.of, weight.chunk(2))), activation=SILU, delta=delta)
    gate, up = (x @ (weight + expand @ shrink).T).chunk(2, dim=1)
    assert_close(projection(x), functional.silu(gate) * up)


def test_the_shards_of_an_mlp_add_up_to_it(kernels, tiny):
    folder, oracle = tiny("llama")
    config, weights = read_config(folder, ["llama"]), SafetensorsWeights(folder)
    loaders = [LayerLoader(config, weights, kernels, shard=(rank, 3)) for rank in range(3)]
    x = torch.randn(4, config.hidden_size)
    shares = [Mlp(load, "model.layers.0.mlp")(x) for load in loaders]
    assert_close(sum(shares), oracle.model.model.layers[0].mlp(x))


def test_shards_keep_blocks_whole_and_the_bias_single(in_blocks):
    (part, weight), bias = in_blocks(6, 48), torch.randn(6)
    shards = [Shard("rows", rank, 2) for rank in range(2)]
    assert torch.equal(torch.cat([shard.of(part).decode() for shard in shards], dim=1), weight)
    assert torch.equal(sum(shard.of_bias(bias) for shard in shards), bias)
    with pytest.raises(ValueError, match="between blocks of 8"):
        Shard("rows", 1, 4).of(part)
