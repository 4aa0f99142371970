"""8-bit weights, against the reference on the weights as they are stored, and as they were given."""

import numpy as np
import pytest
import torch

from tests.gpu.rig import DEVICE, DTYPES, assert_near, card_only, cuda_kernels, needs_triton, noise, unpacked
from tests.kernels.reference import ReferenceKernels
from tests.kernels.rig import TensorWeights
from trunkline.kernels.cuda import quantization

pytestmark = needs_triton
REFERENCE = TensorWeights(ReferenceKernels(torch.float32, DEVICE))


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def kernels(request, monkeypatch):
    monkeypatch.setattr(quantization, "_WIDENED_AT_ONCE", 64 * 96)
    torch.manual_seed(0)
    return TensorWeights(cuda_kernels(request.param), int8=True)


def uneven_rows(outputs, inputs):
    return (torch.randn(outputs, inputs) * torch.rand(outputs, 1) * inputs**-0.5).bfloat16()


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 9, 2312), (3, 70, 96), (19, 9, 1160), (131, 70, 96), (257, 70, 96)]
)
def test_matmuls(kernels, rows, outputs, inputs):
    x, gate, up = noise(kernels, rows, inputs), uneven_rows(outputs, inputs), uneven_rows(outputs, inputs)
    plain, gated = kernels.pack(gate), kernels.pack_gated(gate, up)
    assert_near(kernels.linear(x, plain), REFERENCE.linear(x, unpacked(plain)[0]))
    assert_near(kernels.gated_linear(x, gated), REFERENCE.gated_linear(x, unpacked(gated)[0]))


def test_each_head_has_its_own_outlier_channels(kernels):
    x, weights = noise(kernels, 3, 2 * 96), uneven_rows(2 * 20, 80).float().view(2, 20, 80).to(DEVICE)
    x[:, 16 + 3] /= 300
    weights[0, :, 3] *= 300
    packed = kernels.pack_by_head(weights)
    found, expected = kernels.linear_by_head(x, packed, False), REFERENCE.linear_by_head(x, weights, False)
    assert packed.matrix.values.dtype == torch.int8
    assert_near(found, REFERENCE.linear_by_head(x, unpacked(packed.matrix), False))
    assert (found - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("rows", [card_only(1), 3, card_only(257)])
@pytest.mark.parametrize("scale", [3000, 1 / 3000])
def test_outlier_channels_cost_no_precision(kernels, rows, scale):
    x, weight = noise(kernels, rows, 96), uneven_rows(70, 96).float().to(DEVICE)
    x[:, [3, 80]] /= scale
    weight[:, [3, 80]] *= scale
    expected = REFERENCE.linear(x, weight)
    assert (kernels.linear(x, kernels.pack(weight)) - expected).norm() < 0.01 * expected.norm()


def test_a_lone_weight_costs_neither_its_channel_nor_its_row_their_bits(kernels):
    weight = torch.randn(512, 1024, device=DEVICE)
    weight[0, 5] = 3000
    weight[:, 9] *= 1e-6
    weight[1, 9] = 2
    error = unpacked(kernels.pack(weight))[0] - weight
    assert error[1:, 5].norm() < 0.03 * weight[1:, 5].norm()
    assert error[1, :64].norm() < 0.03 * weight[1, :64].norm()


def test_rows_that_share_a_long_mean_keep_their_differences(kernels):
    weight, x = torch.randn(1024, 64, device=DEVICE) / 8, noise(kernels, 2, 64)
    weight[:, :8] += 2
    x[:, :8] = x.new_tensor([3, -3] * 4)
    table, expected = kernels.pack(weight), REFERENCE.linear(x, weight)
    assert (kernels.linear(x, table) - expected).norm() < 0.02 * expected.norm()
    assert_near(kernels.embed(table, kernels.upload(np.array([7], np.int32))), weight[7:8], at_least=5e-3)


def test_a_tied_matrix_takes_a_byte_a_weight_and_gives_its_rows_back(kernels):
    weight, tokens = uneven_rows(70, 2100) * 40, np.array([69, 0, 5, 69], np.int32)
    weight[5] = 0
    table = kernels.pack(weight)
    assert sum(part.nbytes for part in (table.values, *table.scales)) < 1.13 * weight.numel()
    assert_near(kernels.embed(table, kernels.upload(tokens)), unpacked(table)[0, tokens])


def test_an_exact_matrix_is_not_rounded(kernels):
    weight = torch.tensor([[1000.0, 1] * 8, [1, 1000.0] * 8])
    x = torch.tensor([[0.0, 1] * 8], dtype=kernels.dtype, device=DEVICE)
    assert kernels.linear(x, kernels.pack(weight, exact=True))[0, 0] == 8
    assert kernels.linear(x, kernels.pack(weight))[0, 0] == 0
