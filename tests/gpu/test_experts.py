"""Routed experts, against the torch reference."""

import pytest
import torch

from tests.gpu.rig import DEVICE, DTYPES, assert_near, cuda_kernels, needs_triton, noise, unpacked
from tests.kernels.reference import ReferenceKernels
from tests.kernels.rig import TensorWeights
from trunkline.kernels.cuda import experts

pytestmark = [needs_triton, pytest.mark.parametrize("dtype", DTYPES, ids=str)]
REFERENCE = TensorWeights(ReferenceKernels(torch.float32, DEVICE))
COUNT, HIDDEN, INNER = 6, 72, 40


def layer(kernels, rows):
    torch.manual_seed(0)
    gate, up = noise(kernels, 2, COUNT, INNER, HIDDEN) * HIDDEN**-0.5
    weights = gate, up, noise(kernels, COUNT, HIDDEN, INNER) * INNER**-0.5
    return noise(kernels, rows, HIDDEN), noise(kernels, rows, COUNT).round(), weights  # rounded, to make ties


@pytest.mark.parametrize(
    ("rows", "top_k", "rescale", "int8"),
    [
        (1, 2, True, False),
        (3, 3, False, True),
        (16, 1, False, False),
        (21, 3, True, True),
        (70, 2, True, False),
    ],
)
def test_each_row_gets_its_experts(dtype, rows, top_k, rescale, int8, monkeypatch):
    monkeypatch.setattr(experts, "_BLOCK", 64)
    kernels = TensorWeights(cuda_kernels(dtype), int8)
    x, logits, weights = layer(kernels, rows)
    logits[:, 1], logits[:, 4] = -9, logits[:, 4] + 3  # one gets no rows, and one more than a tile
    ours = kernels.pack_experts(*weights)
    theirs = list(zip(*map(unpacked, ours), strict=True)) if int8 else REFERENCE.pack_experts(*weights)
    expected = REFERENCE.mix_experts(x, logits, theirs, top_k, rescale)
    assert_near(kernels.mix_experts(x, logits, ours, top_k, rescale), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
def test_broken_rows_do_not_touch_the_others(dtype):
    kernels = TensorWeights(cuda_kernels(dtype))
    x, logits, weights = layer(kernels, 6)
    expected = REFERENCE.mix_experts(x, logits, REFERENCE.pack_experts(*weights), 3, True)
    x[0], logits[0], logits[1], logits[2, 5] = torch.nan, torch.nan, -torch.inf, torch.nan
    assert_near(kernels.mix_experts(x, logits, kernels.pack_experts(*weights), 3, True)[3:], expected[3:])


def test_each_8_bit_expert_may_have_its_own_outlier_channels(dtype):
    kernels = TensorWeights(cuda_kernels(dtype), int8=True)
    x, logits, (gate, up, down) = layer(kernels, 6)
    expected = REFERENCE.mix_experts(x, logits, REFERENCE.pack_experts(gate, up, down), 2, True)
    for expert in range(COUNT):
        up[expert, expert] /= 512
        down[expert, :, expert] *= 512
    found = kernels.mix_experts(x, logits, kernels.pack_experts(gate, up, down), 2, True)
    assert (found - expected).norm() < 0.02 * expected.norm()
