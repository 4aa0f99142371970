"""The C++ kernels of recurrent layers, whose state is always float32, against the torch reference."""

import pytest
import torch

from tests.kernels.reference import ReferenceKernels
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.interface import NOWHERE, DeltaWeights, MambaWeights, StateUpdate

REFERENCE = ReferenceKernels(torch.float32)
SLOTS, UNREAD_SLOTS, ROWS = 10, [0, 4, 5, 6, 9], 90
UPDATES = [
    StateUpdate(0, 1, 7, 1, 1),  # decoding, in place
    StateUpdate(1, 1, 0, 9, 0),  # a first token ignores its source
    StateUpdate(2, 3, 5, 2, NOWHERE),  # drafts
    StateUpdate(5, 2, 5, 2, 4),  # a fork of the same source
    StateUpdate(7, 40, 9, 3, 5),  # a chain that leaves checkpoints and ends where it began
    StateUpdate(47, 1, 49, 5, 6),
    StateUpdate(48, 22, 50, 6, 3),
    StateUpdate(75, 15, 0, NOWHERE, 7),  # after some rows that lie in no update
]
UPDATED_ROWS = [*range(70), *range(75, ROWS)]


@pytest.fixture(params=VARIANTS)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(torch.bfloat16, 3, request.param)


def assert_matches_reference(kernels, shape, run):
    """One layer's states lie between two others', which must not change."""
    ours = torch.randn(SLOTS, 3, *shape)
    ours[UNREAD_SLOTS] = torch.nan
    theirs = ours.clone()
    actual, expected = run(kernels, ours[:, 1], UPDATES), run(REFERENCE, theirs[:, 1], UPDATES)
    torch.testing.assert_close(actual[UPDATED_ROWS], expected[UPDATED_ROWS], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def convolution(taps, channels, gated):
    x, weight = torch.randn(ROWS, channels * (3 if gated else 1)), torch.randn(taps, channels)
    bias = None if gated else torch.randn(channels)
    return (taps - 1, channels), lambda kernels, tails, updates: kernels.convolve(
        x, weight, tails, kernels.plan_state_updates(updates), gated, bias
    )


def delta_layer(key_heads, key_dim, value_heads, value_dim, tiled_heads=False):
    z = torch.randn(ROWS, value_heads * value_dim)
    qkv = torch.randn(ROWS, 2 * key_heads * key_dim + z.shape[1])
    gates = 2 * torch.randn(ROWS, 2 * value_heads)
    gates[20], gates[30] = 200, -200
    rates = torch.logspace(-2, 1, value_heads)
    weights = DeltaWeights(rates, torch.randn(value_heads), torch.randn(value_dim), 1e-5, tiled_heads)
    return (value_heads, key_dim, value_dim), lambda kernels, states, updates: kernels.delta_rule(
        qkv, gates, z, weights, states, kernels.plan_state_updates(updates)
    )


def mamba_layer(heads, head_dim, groups, state_dim):
    z, steps = torch.randn(ROWS, heads * head_dim), 2 * torch.randn(ROWS, heads)
    xbc = torch.randn(ROWS, z.shape[1] + 2 * groups * state_dim)
    steps[20], steps[30] = 200, -200
    rates, norm = torch.logspace(-2, 1, heads), torch.randn(z.shape[1])
    weights = MambaWeights(rates, *torch.randn(2, heads), norm, 1e-5, least_step=0.01, most_step=1.5)
    return (heads, state_dim, head_dim), lambda kernels, states, updates: kernels.mamba_scan(
        xbc, steps, z, weights, states, kernels.plan_state_updates(updates)
    )


@pytest.mark.parametrize("sizes", [(2, 64, 1, 128), (6, 80, 3, 16), (4, 7, 2, 9)], ids=str)
def test_mamba_keeps_its_state(kernels, sizes):
    assert_matches_reference(kernels, *mamba_layer(*sizes))


@pytest.mark.parametrize(("taps", "channels"), [(2, 5), (3, 64), (4, 1101)])
@pytest.mark.parametrize("gated", [False, True])
def test_convolution_keeps_its_tail(kernels, taps, channels, gated):
    assert_matches_reference(kernels, *convolution(taps, channels, gated))


@pytest.mark.parametrize("sizes", [(2, 128, 2, 128), (2, 16, 6, 32), (1, 7, 2, 43), (2, 9, 2, 3)], ids=str)
def test_delta_rule_keeps_its_state(kernels, sizes):
    assert_matches_reference(kernels, *delta_layer(*sizes))


def test_delta_rule_with_tiled_heads(kernels):
    assert_matches_reference(kernels, *delta_layer(2, 16, 6, 32, tiled_heads=True))


def test_tiled_heads_are_grouped_heads_in_another_order():
    """The reference's own check: two key heads, each read by three value heads."""
    torch.manual_seed(0)
    keys, (values, z), gates = torch.randn(5, 32), torch.randn(2, 5, 6, 4), torch.randn(5, 2, 6)
    rates, biases = torch.rand(2, 6)

    def run(order, tiled_heads):
        weights = DeltaWeights(rates[order], biases[order], torch.ones(4), 1e-5, tiled_heads)
        qkv = torch.cat([keys, values[:, order].flatten(1)], dim=1)
        inputs = qkv, gates[..., order].flatten(1), z[:, order].flatten(1)
        updates = [StateUpdate(0, 5, 0, NOWHERE, 0)]
        return REFERENCE.delta_rule(*inputs, weights, torch.zeros(1, 6, 8, 4), updates).view(5, 6, 4)

    tiled = [0, 3, 1, 4, 2, 5]
    torch.testing.assert_close(run(tiled, True), run(list(range(6)), False)[:, tiled])


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [(convolution, (4, 50, False)), (delta_layer, (1, 32, 2, 32)), (mamba_layer, (2, 40, 1, 16))],
)
def test_a_step_for_each_row_gives_exactly_what_one_chunk_does(kernels, layer, sizes):
    shape, run = layer(*sizes)
    states = torch.empty(2, *shape)
    whole = run(kernels, states, [StateUpdate(0, ROWS, 0, NOWHERE, 0)])
    stepped = [run(kernels, states, [StateUpdate(row, 1, row, 1, 1)])[row] for row in range(ROWS)]
    assert torch.equal(torch.stack(stepped), whole)
    assert torch.equal(states[0], states[1])
