"""Routed experts, against the torch reference."""

import pytest
import torch

from tests.gpu.rig import DEVICE, DTYPES, assert_near, cuda_kernels, needs_triton, noise, unpacked
from tests.kernels.reference import ReferenceKernels, _route
from tests.kernels.rig import TensorWeights
from trunkline.kernels.cuda import experts
from trunkline.kernels.interface import GELU, SILU, SQUARED_RELU, Activation, ExpertBiases, Routing

pytestmark = [needs_triton, pytest.mark.parametrize("dtype", DTYPES, ids=str)]
REFERENCE = TensorWeights(ReferenceKernels(torch.float32, DEVICE))
COUNT, HIDDEN, INNER = 6, 72, 40


def layer(kernels, rows):
    torch.manual_seed(0)
    gate, up = noise(kernels, 2, COUNT, INNER, HIDDEN) * HIDDEN**-0.5
    weights = gate, up, noise(kernels, COUNT, HIDDEN, INNER) * INNER**-0.5
    return noise(kernels, rows, HIDDEN), noise(kernels, rows, COUNT).round(), weights  # rounded, to make ties


@pytest.mark.parametrize(
    ("rows", "routing", "int8", "activation", "has_biases"),
    [
        (1, Routing(2, True), False, SILU, False),
        (2, Routing(2, True), False, Activation("clamped_silu", 1.702, 0.8), True),
        (3, Routing(3, False), True, SQUARED_RELU, False),
        (16, Routing(1, False), False, GELU, False),
        (21, Routing(3, True), True, Activation("clamped_silu", 1.702, 0.8), True),
        (70, Routing(2, True), False, SQUARED_RELU, False),
    ],
)
def test_each_row_gets_its_experts(dtype, rows, routing, int8, activation, has_biases, monkeypatch):
    monkeypatch.setattr(experts, "_BLOCK", 64)
    kernels = TensorWeights(cuda_kernels(dtype), int8)
    x, logits, (gates, ups, downs) = layer(kernels, rows)
    logits[:, 1], logits[:, 4] = -9, logits[:, 4] + 3  # one gets no rows, and one more than a tile
    biases = ExpertBiases(*(torch.randn(COUNT, width, device=DEVICE) / 2 for width in (INNER, INNER, HIDDEN)))
    arguments = gates if activation.has_gate else None, ups, downs, activation, biases if has_biases else None
    ours, theirs = kernels.pack_experts(*arguments), REFERENCE.pack_experts(*arguments)
    if int8:
        theirs = theirs._replace(weights=list(zip(unpacked(ours.gate_up), unpacked(ours.down), strict=True)))
    assert_near(
        kernels.mix_experts(x, logits, ours, routing), REFERENCE.mix_experts(x, logits, theirs, routing)
    )


@pytest.mark.parametrize(
    ("count", "sigmoid", "routing"),
    [
        (6, False, Routing(2, False)),
        (20, True, Routing(3, False)),
        (12, True, Routing(4, True, groups=3, top_groups=1)),
        (30, True, Routing(5, True, groups=6, top_groups=2)),
        (256, True, Routing(8, True, groups=8, top_groups=4)),
    ],
)
def test_routing_by_sigmoids_in_groups_with_scales(dtype, count, sigmoid, routing):
    kernels = cuda_kernels(dtype)
    torch.manual_seed(0)
    logits, bias = noise(kernels, 5, count), torch.randn(count, device=DEVICE).round() / 4 - 2
    logits[0], logits[1] = 0, -200  # experts and groups tie, and then the shares are all zero too
    routing = routing._replace(
        scales=torch.rand(count, device=DEVICE), sigmoid_bias=bias if sigmoid else None
    )
    (chosen, shares), expected = (
        experts._choose(logits, routing, kernels._chained),
        _route(logits.float(), routing),
    )
    assert chosen.tolist() == expected[0].flatten().tolist()
    assert_near(shares, expected[1].flatten())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
@pytest.mark.parametrize("grouped", [False, True])
def test_broken_rows_do_not_touch_the_others(dtype, grouped):
    routing = Routing(3, True, None, torch.zeros(COUNT, device=DEVICE), 3, 2) if grouped else Routing(3, True)
    kernels = TensorWeights(cuda_kernels(dtype))
    x, logits, weights = layer(kernels, 6)
    expected = REFERENCE.mix_experts(x, logits, REFERENCE.pack_experts(*weights), routing)
    x[0], logits[0], logits[1], logits[2, 5] = torch.nan, torch.nan, -torch.inf, torch.nan
    assert_near(kernels.mix_experts(x, logits, kernels.pack_experts(*weights), routing)[3:], expected[3:])


def test_each_8_bit_expert_may_have_its_own_outlier_channels(dtype):
    kernels = TensorWeights(cuda_kernels(dtype), int8=True)
    x, logits, (gate, up, down) = layer(kernels, 6)
    expected = REFERENCE.mix_experts(x, logits, REFERENCE.pack_experts(gate, up, down), Routing(2, True))
    for expert in range(COUNT):
        up[expert, expert] /= 512
        down[expert, :, expert] *= 512
    found = kernels.mix_experts(x, logits, kernels.pack_experts(gate, up, down), Routing(2, True))
    assert (found - expected).norm() < 0.02 * expected.norm()
