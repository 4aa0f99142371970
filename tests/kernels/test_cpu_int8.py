"""8-bit weights, in every variant of the C++ kernels that this processor can run."""

import pytest
import torch

from tests.kernels.reference import ReferenceExperts, ReferenceKernels
from tests.kernels.rig import TensorWeights
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.interface import Routing

REFERENCE = TensorWeights(ReferenceKernels(torch.float32))


@pytest.fixture(params=[(v, d) for v in VARIANTS for d in ("bfloat16", "float32")], ids="-".join)
def kernels(request):
    variant, dtype = request.param
    torch.manual_seed(0)
    return TensorWeights(CpuKernels(getattr(torch, dtype), 3, variant), int8=True)


def stored(kernels, weight):
    return kernels.embed(kernels.pack(weight), torch.arange(len(weight), dtype=torch.int32))


def assert_close(kernels, actual, expected):
    """The weights are the stored ones on both sides, so only bfloat16's 16-bit activations may differ."""
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    assert actual.shape == expected.shape
    assert error.max() < (4e-3 if kernels.dtype == torch.bfloat16 else 1e-4)


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
def test_each_group_of_64_is_rounded_at_its_own_scale(kernels, source):
    sizes = torch.stack([torch.tensor([1, 20, 1, 0, 3]).roll(row) for row in range(500)])
    weight = (torch.randn(500, 5, 64) * sizes[:, :, None]).flatten(1).to(source)
    error = (stored(kernels, weight) - weight).view(500, 5, 64).abs().amax(dim=2)
    half_step = weight.view(500, 5, 64).float().abs().amax(dim=2) / 254
    assert (error <= 2 * half_step).all()  # a group's scale is a whole multiple of its row's


def test_a_weight_takes_little_more_than_a_byte_unless_it_is_exact(kernels):
    weight, x = torch.randn(1024, 1024), torch.randn(3, 1024)
    assert len(kernels.pack(weight).memory) < 1.04 * weight.numel()
    plain = TensorWeights(CpuKernels(kernels.dtype, 3, kernels._variant.name))
    assert torch.equal(
        kernels.linear(x, kernels.pack(weight, exact=True)), plain.linear(x, plain.pack(weight))
    )


@pytest.mark.parametrize(("outputs", "inputs"), [(64, 64), (37, 21), (200, 1536), (19, 130)])
def test_matmul_multiplies_by_the_stored_weights(kernels, outputs, inputs):
    gate, up = torch.randn(2, outputs, inputs) / inputs**0.5
    plain, gated = kernels.pack(gate), kernels.pack_gated(gate, up)
    gate, both = stored(kernels, gate), stored(kernels, torch.cat([gate, up]))
    for rows in [*range(1, 15), 25, 97, 400]:
        x = torch.randn(rows, inputs)
        assert_close(kernels, kernels.linear(x, plain), x @ gate.T)
        assert_close(kernels, kernels.gated_linear(x, gated), REFERENCE.gated_linear(x, both))


def test_a_row_gives_the_same_answer_alone_and_in_a_batch(kernels):
    weight, x = kernels.pack(torch.randn(50, 200)), torch.randn(60, 200)
    assert torch.equal(kernels.linear(x, weight)[:1], kernels.linear(x[:1], weight))


def test_matmul_survives_the_inputs_that_strain_a_fixed_range(kernels):
    ones = torch.ones(4096)
    spike = torch.zeros(4096).index_fill(0, torch.tensor([5]), 3000.0)
    rounded_up = torch.tensor([1.0] + [0.0042] * 63).repeat(64)
    weight = torch.stack([ones, -ones, spike, spike + torch.randn(4096), rounded_up, ones * 0])
    exact = stored(kernels, weight)
    for x in (exact, exact.repeat(5, 1) * 1e-6):
        assert_close(kernels, kernels.linear(x, kernels.pack(weight)), x @ exact.T)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_broken_weight_or_input_stays_broken_and_to_itself(kernels, poison):
    x, weight = torch.randn(5, 64), torch.randn(32, 64)
    x[2, 7] = weight[9, 1] = poison
    assert torch.equal(kernels.linear(x, kernels.pack(weight)).isfinite(), (x @ weight.T).isfinite())


def test_experts_are_quantized_too(kernels):
    weights = [torch.randn(5, *shape) / 8 for shape in [(40, 72), (40, 72), (72, 40)]]
    rounded = [
        (stored(kernels, torch.cat([gate, up])), stored(kernels, down))
        for gate, up, down in zip(*weights, strict=True)
    ]
    for rows in (1, 150):
        inputs = torch.randn(rows, 72), torch.randn(rows, 5)
        expected = REFERENCE.mix_experts(*inputs, ReferenceExperts(rounded), Routing(2, True))
        assert_close(
            kernels, kernels.mix_experts(*inputs, kernels.pack_experts(*weights), Routing(2, True)), expected
        )
