"""GGUF's quantized types, in every variant of the C++ kernels. The `gguf` package decodes the oracle."""

import pytest
import torch
from torch.nn import functional

from tests.kernels.reference import ReferenceKernels
from trunkline.kernels.cpu import packing
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.formats import FORMATS, ExpertParts, StoredPart
from trunkline.kernels.interface import Routing

# Where each type's block has its float16 fields.
HALVES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
each_type = pytest.mark.parametrize("name", HALVES)


@pytest.fixture(params=[(v, d) for v in VARIANTS for d in ("bfloat16", "float32")], ids="-".join)
def kernels(request):
    variant, dtype = request.param
    torch.manual_seed(0)
    return CpuKernels(getattr(torch, dtype), 3, variant)


def random_part(name, outputs, inputs, fill=None):
    """Blocks of random bytes, or of `fill`, with scales small enough that some are subnormal."""
    block_weights, block_bytes, _ = FORMATS[name]
    blocks = torch.randint(256, (outputs, inputs // block_weights, block_bytes), dtype=torch.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in HALVES[name]:
        blocks[..., at : at + 2] = (torch.randn(*blocks.shape[:2], 1) * 3e-4).half().view(torch.uint8)
    if name == "MXFP4":
        blocks[..., 0] = torch.randint(118, 122, blocks.shape[:2])
    return StoredPart(blocks.flatten(1), name)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def assert_close(kernels, actual, expected, matmuls=1):
    assert relative_error(actual, expected) < matmuls * (0.03 if kernels.dtype == torch.bfloat16 else 1e-5)


def rounded_in_blocks(x, size):
    """The usual 8-bit activations, with one scale for each block of the weights' type."""
    blocks = x.view(len(x), -1, size)
    scales = blocks.abs().amax(dim=2, keepdim=True) / 127
    return ((blocks / scales).round() * scales).flatten(1)


@each_type
def test_weights_keep_their_values_and_their_size(kernels, name):
    part = random_part(name, 128, 1024)
    matrix = kernels.pack([part])
    tokens = torch.randperm(128).int()
    torch.testing.assert_close(kernels.embed(matrix, tokens), part.decode()[tokens], rtol=1e-6, atol=1e-7)
    assert len(matrix.memory) < part.data.numel() + 1024


@each_type
def test_matmul_multiplies_by_the_stored_weights(kernels, name):
    block = FORMATS[name].block_weights
    for outputs, inputs in [(37, block), (70, 768), (64, 1024 + block)]:
        gate, up = random_part(name, outputs, inputs), random_part(name, outputs, inputs)
        stacked, gated = kernels.pack([gate, up]), kernels.pack([gate, up], gated=True)
        weight = torch.cat([gate.decode(), up.decode()])
        for rows in [*range(1, 8), 13, 300]:
            x = torch.randn(rows, inputs)
            both = kernels.linear(x, stacked)
            assert_close(kernels, both, x @ weight.T)
            expected = functional.silu(both[:, :outputs]) * both[:, outputs:]
            assert relative_error(kernels.gated_linear(x, gated), expected) < 1e-5


@each_type
def test_a_row_gives_the_same_bits_in_any_batch(kernels, name):
    matrix = kernels.pack([random_part(name, 40, 1280)])
    x = torch.randn(300, 1280) * torch.rand(1280) ** -0.5
    together = kernels.linear(x, matrix)
    for first, rows in [(0, 1), (299, 1), (5, 2), (9, 3), (20, 8), (100, 45)]:
        assert torch.equal(kernels.linear(x[first : first + rows], matrix), together[first : first + rows])


@each_type
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_times_equal_activations_do_not_overflow(kernels, name, fill):
    part = random_part(name, 16, 512, fill)
    signs = torch.tensor([[1.0] * 8, [-1.0] * 8, [1, -1] * 4, [1, 1, -1, -1] * 2, [1, 1, 0, 0] * 2]).repeat(
        1, 64
    )
    error = kernels.linear(signs, kernels.pack([part])) - signs @ part.decode().T
    assert (error.abs() <= 0.03 * part.decode().abs().sum(dim=1) + 1e-6).all()


@each_type
def test_rounding_costs_less_than_with_the_usual_scales(kernels, name):
    """Models' activations have heavy tails."""
    part, x = random_part(name, 64, 2048), torch.randn(16, 2048) * torch.randn(2048).mul(0.7).exp()
    weight = part.decode()
    ours = kernels.linear(x, kernels.pack([part]))
    usual = rounded_in_blocks(x, FORMATS[name].block_weights) @ weight.T
    assert (ours - x @ weight.T).norm() < 0.95 * (usual - x @ weight.T).norm()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_huge_activation_costs_only_its_neighbours_their_bits(kernels, name):
    part, x = random_part(name, 64, 2048), torch.randn(4, 2048)
    block_weights, block_bytes, _ = FORMATS[name]
    part.data[:, :block_bytes] = 0  # weights of zero, so that the others' error shows
    x[:, block_weights - 1] = 8192
    assert_close(kernels, kernels.linear(x, kernels.pack([part])), x @ part.decode().T)


@pytest.mark.parametrize("name", ["Q4_0", "Q6_K", "Q8_0"])
@pytest.mark.parametrize("size", [0, 1e-20, 1e20])
def test_rows_of_any_size_are_multiplied_alike(kernels, name, size):
    matrix, x = kernels.pack([random_part(name, 32, 256)]), torch.randn(3, 256)
    result = kernels.linear(x * size, matrix)
    if size:
        assert_close(kernels, result / size, kernels.linear(x, matrix), matmuls=2)
    else:
        assert not result.any()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_what_is_not_finite_spoils_its_own_row_alone(kernels, name, value):
    matrix, x = kernels.pack([random_part(name, 32, 512)]), torch.randn(40, 512)
    clean = kernels.linear(x, matrix)
    x[torch.arange(32), torch.arange(32) + 96] = value
    result = kernels.linear(x, matrix)
    assert not result[:32].isfinite().any()
    assert torch.equal(result[32:], clean[32:])


@pytest.mark.parametrize("names", [("Q4_K", "Q4_K", "Q6_K"), ("MXFP4",) * 3, ("IQ4_XS", "Q5_K", "Q8_0")])
@pytest.mark.parametrize("inner", [256, 768])
def test_experts_mix_types_freely(kernels, names, inner):
    shapes = [(inner, 512), (inner, 512), (512, inner)]
    experts = [
        ExpertParts(*(random_part(n, *s) for n, s in zip(names, shapes, strict=True))) for _ in range(4)
    ]
    reference = ReferenceKernels(torch.float32)
    ours, theirs = kernels.pack_experts(experts), reference.pack_experts(experts)
    x, logits = torch.randn(30, 512), torch.randn(30, 4)
    together = kernels.mix_experts(x, logits, ours, Routing(2, True))
    assert_close(kernels, together, reference.mix_experts(x, logits, theirs, Routing(2, True)), matmuls=3)
    assert torch.equal(kernels.mix_experts(x[:1], logits[:1], ours, Routing(2, True)), together[:1])


def test_a_large_weight_is_packed_in_pieces_whose_pages_are_dropped(kernels, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_BYTES", 25 * 288)
    dropped = []
    part = random_part("Q4_K", 90, 512)._replace(drop_pages=lambda: dropped.append(True))
    rows = kernels.embed(kernels.pack([part]), torch.arange(90).int())
    torch.testing.assert_close(rows, part.decode())
    assert len(dropped) == 4


def test_a_share_of_a_weights_inputs_is_packed_where_it_lies(kernels):
    part = random_part("Q8_0", 20, 128)
    rows = kernels.embed(kernels.pack([part.select_inputs(slice(32, 96))]), torch.arange(20).int())
    torch.testing.assert_close(rows, part.decode()[:, 32:96])


def test_parts_of_two_types_are_not_stacked(kernels):
    with pytest.raises(ValueError, match="a kernel needs"):
        kernels.pack([random_part("Q8_0", 16, 32), random_part("Q4_0", 16, 32)])
