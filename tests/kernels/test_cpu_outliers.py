"""Channels and tokens thousands of times the rest, in every variant of the C++ kernels that can run here."""

import numpy as np
import pytest
import torch

from tests.kernels.reference import ReferenceKernels
from tests.kernels.rig import TensorWeights
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.interface import Read, Routing
from trunkline.sources.shapes import Heads

REFERENCE = TensorWeights(ReferenceKernels(torch.float32))
SCALES = [8192, 1 / 8192, 3e9]
BFLOAT16_ERROR, INT8_ERROR = 5e-3, 1e-2  # of a row, relative to its length


@pytest.fixture(params=VARIANTS)
def variant(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[False, True], ids=["bfloat16", "int8"])
def int8(request):
    return request.param


@pytest.fixture
def kernels(variant, int8):
    return TensorWeights(CpuKernels(torch.bfloat16, 2, variant), int8=int8)


def worst_row(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def factors(count, scale, spread):
    """Two channels at `scale`, or all of them anywhere between it and 1."""
    return scale ** (torch.rand(count) if spread else torch.randperm(count).lt(2).float())


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("scale", SCALES)
def test_a_matmul_is_as_exact_whatever_the_scales_of_its_inputs_and_outputs(kernels, int8, scale, spread):
    inputs, outputs = factors(256, scale, spread), factors(128, scale, spread)
    weight, x = torch.randn(128, 256) / inputs * outputs[:, None], torch.randn(90, 256) * inputs
    packed, tolerance = kernels.pack(weight), INT8_ERROR if int8 else BFLOAT16_ERROR
    for rows in (x[:3], x):
        assert worst_row(kernels.linear(rows, packed) / outputs, rows @ weight.T / outputs) < tolerance
    assert worst_row(kernels.embed(packed, torch.arange(128).int()) * inputs, weight * inputs) < tolerance


def test_one_huge_weight_costs_the_rest_of_its_channel_no_bits(kernels, int8):
    weight, x = torch.randn(256, 1024), torch.randn(3, 1024)
    weight[0, 5] = x[:, 5] = 3000
    found, tolerance = kernels.linear(x, kernels.pack(weight)), INT8_ERROR if int8 else BFLOAT16_ERROR
    assert worst_row(found[:, 1:], (x @ weight.T)[:, 1:]) < 3 * tolerance


def test_the_one_weight_of_a_faint_channel_costs_the_rest_of_its_row_no_bits(kernels, int8):
    weight = torch.randn(4096, 64)
    weight[1:, 5], weight[0, 5] = 1e-6 * weight[1:, 5], 2
    found = kernels.embed(kernels.pack(weight), torch.zeros(1).int())
    assert worst_row(found, weight[:1]) < 3 * (INT8_ERROR if int8 else BFLOAT16_ERROR)


def test_each_expert_may_have_its_own_outlier_channels(kernels, int8):
    gate, up, down = torch.randn(3, 4, 64, 64) / 8
    x, logits = torch.randn(30, 64), torch.randn(30, 4)
    expected = REFERENCE.mix_experts(x, logits, REFERENCE.pack_experts(gate, up, down), Routing(2, True))
    inner, hidden = torch.stack([factors(64, 5000, False) for _ in up]), factors(64, 5000, False)
    experts = kernels.pack_experts(gate / hidden, up * inner[:, :, None] / hidden, down / inner[:, None])
    found = kernels.mix_experts(x * hidden, logits, experts, Routing(2, True))
    assert worst_row(found, expected) < 2.5 * (INT8_ERROR if int8 else BFLOAT16_ERROR)  # three matmuls


def test_a_huge_activation_on_a_channel_of_zeros_changes_nothing(kernels):
    weight, x = torch.randn(64, 128).index_fill(1, torch.tensor([9]), 0), torch.randn(3, 128)
    packed = kernels.pack(weight)
    assert torch.equal(
        kernels.linear(x.index_fill(1, torch.tensor([9]), 1e9), packed), kernels.linear(x, packed)
    )


@pytest.mark.parametrize("pairs", [1, 12])
def test_massive_activations_on_ordinary_weights_leave_the_others_their_bits(kernels, int8, pairs):
    """They come in pairs that cancel, so that what is left shows."""
    weight, x = torch.randn(64, 512), torch.randn(90, 512)
    weight[:, pairs : 2 * pairs] = -weight[:, :pairs]
    x[::3, : 2 * pairs] = 4096 * torch.randn(30, pairs).repeat(1, 2)
    packed = kernels.pack(weight)
    together = kernels.linear(x, packed)
    assert worst_row(together, x.double() @ weight.double().T) < 1.2 * (
        INT8_ERROR if int8 else BFLOAT16_ERROR
    )
    assert torch.equal(together, torch.cat([kernels.linear(row[None], packed) for row in x]))


def test_8_bit_rows_that_share_a_long_mean_keep_their_differences(variant):
    kernels = TensorWeights(CpuKernels(torch.bfloat16, 2, variant), int8=True)
    weight, x = torch.randn(1024, 64) / 8, torch.randn(40, 64)
    weight[:, :8] += 2
    x[:, :8] = torch.tensor([3, -3] * 4)
    table = kernels.pack(weight)
    assert worst_row(kernels.linear(x, table), x @ weight.T) < INT8_ERROR
    assert worst_row(kernels.embed(table, torch.arange(1024).int()), weight) < INT8_ERROR / 3


def attend(kernels, queries, keys, values):
    reads = [Read(0, len(queries), np.arange(keys.shape[1], dtype=np.int32), causal=True)]
    plan = kernels.plan_attention(reads, len(queries), Heads(queries.shape[1], 1, keys.shape[2]))
    return kernels.attend(queries, keys.bfloat16(), values.bfloat16(), plan).view(queries.shape)


@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("scale", SCALES)
def test_attention_is_as_exact_whatever_the_scales_of_its_channels(variant, scale, spread, dim):
    of_keys, of_values = factors(dim, scale, spread), factors(dim, scale, spread)
    keys, values = torch.randn(1, 400, dim) * of_keys, torch.randn(1, 400, dim) * of_values
    inputs = torch.randn(40, 2, dim) / of_keys, keys, values
    found = attend(CpuKernels(torch.bfloat16, 2, variant), *inputs)
    assert worst_row(found / of_values, attend(REFERENCE, *inputs) / of_values) < 2 * BFLOAT16_ERROR


@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("channels", [slice(3, 4), slice(None)], ids=["one channel", "all channels"])
@pytest.mark.parametrize("size", [1e5, 1e30])
@pytest.mark.parametrize("plane", [0, 1], ids=["key", "value"])
def test_a_massive_token_costs_the_rows_before_it_no_precision(variant, plane, size, channels, dim):
    queries, pool = torch.randn(200, 2, dim), torch.randn(2, 1, 330, dim)
    pool[plane, 0, 280, channels] = size
    found = attend(CpuKernels(torch.bfloat16, 1, variant), queries, *pool)
    assert worst_row(found[:150], attend(REFERENCE, queries, *pool)[:150]) < 2 * BFLOAT16_ERROR


@pytest.mark.parametrize("dim", [64, 20])
def test_a_huge_term_in_every_score_leaves_the_differences_between_them(variant, dim):
    """As biases on keys and queries can make."""
    queries, (keys, values) = torch.randn(40, 2, dim), torch.randn(2, 1, 400, dim)
    queries[::2, :, 0], keys[0, 200:, 0] = 128, 128
    keys[0, :200, 1], queries[::2, :, 1] = 128, 128
    keys[0, :200, 0] = keys[0, 200:, 1] = 0
    queries[1::2, :, :2] = 0
    found = attend(CpuKernels(torch.bfloat16, 1, variant), queries, keys, values)
    assert worst_row(found, attend(REFERENCE, queries, keys, values)) < 2 * BFLOAT16_ERROR


@pytest.mark.parametrize("gap", [6, 9, 10.5, 11, 14])
def test_the_keys_that_a_sink_outweighs_lose_under_half_a_percent_of_a_value(variant, gap):
    """The worst case: all the others are equally faint, and have one value. The sink's is zero."""
    queries, keys, values = torch.zeros(1, 1, 64), torch.zeros(1, 300, 64), torch.ones(1, 300, 64)
    queries[..., 0], keys[0, 0, 0], values[0, 0] = 4, 2 * gap, 0
    found = attend(CpuKernels(torch.bfloat16, 1, variant), queries, keys, values)
    assert (found - attend(REFERENCE, queries, keys, values)).abs().max() < 0.004
