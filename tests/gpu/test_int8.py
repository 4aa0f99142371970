"""8-bit weights, against the reference on the same weights rounded by NumPy."""

import numpy as np
import pytest
import torch

from tests.gpu.rig import DEVICE, DTYPES, assert_near, cuda_kernels, needs_triton, noise, rounded
from trunkline.kernels.cuda import matrices
from trunkline.kernels.reference import ReferenceKernels

pytestmark = needs_triton
REFERENCE = ReferenceKernels(torch.float32, DEVICE)


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def kernels(request, monkeypatch):
    monkeypatch.setattr(matrices, "_WIDENED_AT_ONCE", 64 * 96)
    torch.manual_seed(0)
    return cuda_kernels(request.param, int8=True)


def uneven_rows(outputs, inputs):
    return (torch.randn(outputs, inputs) * torch.rand(outputs, 1) * inputs**-0.5).bfloat16()


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 9, 2312), (3, 70, 96), (19, 9, 1160), (131, 70, 96), (257, 70, 96)]
)
def test_matmuls(kernels, rows, outputs, inputs):
    x, gate, up = noise(kernels, rows, inputs), uneven_rows(outputs, inputs), uneven_rows(outputs, inputs)
    assert_near(kernels.linear(x, kernels.pack(gate)), REFERENCE.linear(x, rounded(gate)))
    expected = REFERENCE.gated_linear(x, REFERENCE.pack_gated(rounded(gate), rounded(up)))
    assert_near(kernels.gated_linear(x, kernels.pack_gated(gate, up)), expected)


def test_a_tied_matrix_takes_a_byte_a_weight_and_gives_its_rows_back(kernels):
    weight, tokens = uneven_rows(70, 2100) * 40, np.array([69, 0, 5, 69], np.int32)
    weight[5] = 0
    table = kernels.pack(weight)
    assert sum(part.nbytes for part in table) == 70 * (2100 + 4)
    assert_near(kernels.embed(table, kernels.upload(tokens)), rounded(weight)[tokens])


def test_an_exact_matrix_is_not_rounded(kernels):
    weight = torch.tensor([[1000.0, 1] * 8])
    x = torch.tensor([[0.0, 1] * 8], dtype=kernels.dtype, device=DEVICE)
    assert kernels.linear(x, kernels.pack(weight, exact=True)).item() == 8
    assert kernels.linear(x, kernels.pack(weight)).item() == 0
