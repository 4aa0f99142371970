"""The recurrent kernels, against the torch reference."""

import pytest
import torch

from tests.gpu.rig import DEVICE, DTYPES, HAS_CARD, assert_near, cuda_kernels, needs_triton, noise
from tests.kernels.reference import ReferenceKernels
from trunkline.kernels.interface import NOWHERE, DeltaWeights, StateUpdate

pytestmark = needs_triton
REFERENCE = ReferenceKernels(torch.float32, DEVICE)
# Each update as rows, position, source and target. Slots 0 to 2 hold states, and the others NaN.
STEPS = {
    "decode": [(1, 9, 0, 0), (1, 0, 7, 3), (1, 4, 1, 4), (5, 4, 1, NOWHERE), (2, 0, 5, 5)],
    "checkpoints a row apart": [(1, 9, 0, 0), (1, 10, 0, 3), (1, 11, 3, 0), (1, 9, 1, 4), (1, 10, 4, 1)],
    "prefill beside decode": [
        (1, 9, 1, 1),
        (33, 0, 7, 3),
        (1, 33, 3, 4),
        (70, 34, 4, 3),
        (17, 5, 0, NOWHERE),
        (1, 5, 2, 2),
        (32, 6, 2, 5),
    ],
}


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def kernels(request):
    torch.manual_seed(0)
    return cuda_kernels(request.param)


def carries_of(step):
    """Row 0 lies in no update. Returns the number of rows too."""
    updates, row = [], 1
    for fields in step:
        updates.append(StateUpdate(row, *fields))
        row += fields[0]
    return updates, row


def two_pools(*shape):
    """Alike, each with a second layer's states between its slots."""
    pool = torch.randn(8, 2, *shape, device=DEVICE)
    pool[3:] = torch.nan
    return pool, pool.clone()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("taps", "channels", "gated"), [(4, 140, False), (3, 24, True), (2, 8, False)])
def test_convolution(kernels, step, taps, channels, gated):
    updates, rows = carries_of(STEPS[step])
    x, weight = noise(kernels, rows, channels * (1 + 2 * gated)), torch.randn(taps, channels, device=DEVICE)
    pool, expected_pool = two_pools(taps - 1, channels)
    expected = REFERENCE.convolve(x, weight, expected_pool[:, 1], updates, gated)
    assert_near(
        kernels.convolve(x, weight, pool[:, 1], kernels.plan_state_updates(updates), gated)[1:], expected[1:]
    )
    assert_near(pool, expected_pool)


def check_delta_rule(kernels, step, key_heads, shape, adjust=lambda qkv, gates: None, tiled_heads=False):
    (updates, rows), (heads, key_dim, value_dim) = carries_of(step), shape
    qkv = noise(kernels, rows, 2 * key_heads * key_dim + heads * value_dim)
    gates, z = noise(kernels, rows, 2 * heads), noise(kernels, rows, heads * value_dim)
    adjust(qkv, gates)
    rate, bias = torch.logspace(-2, 0.5, heads, device=DEVICE), torch.randn(heads, device=DEVICE)
    weights = DeltaWeights(rate, bias, torch.rand(value_dim, device=DEVICE), 1e-3, tiled_heads)
    pool, expected_pool = two_pools(*shape)
    expected = REFERENCE.delta_rule(qkv, gates, z, weights, expected_pool[:, 1], updates)
    found = kernels.delta_rule(qkv, gates, z, weights, pool[:, 1], kernels.plan_state_updates(updates))
    # On a card, 16-bit models multiply in TF32. The interpreter always does so in float32.
    tolerance = 2e-2 if HAS_CARD and kernels.dtype.itemsize == 2 else 1e-4
    torch.testing.assert_close(pool, expected_pool, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert_near(found[1:], expected[1:], at_least=tolerance)


@pytest.mark.parametrize("step", STEPS)
def test_delta_rule(kernels, step):
    check_delta_rule(kernels, STEPS[step], 2, (4, 12, 40))


def test_delta_rule_with_tiled_heads(kernels):
    check_delta_rule(kernels, [(1, 5, 0, 0), (34, 5, 1, 1)], 2, (4, 12, 16), tiled_heads=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
@pytest.mark.parametrize("part", ["query", "key", "value", "strength", "decay"])
def test_a_broken_row_of_the_delta_rule_spoils_no_earlier_one(kernels, part):
    def adjust(qkv, gates):
        places = {"query": qkv[:, 3], "key": qkv[:, 20], "value": qkv[:, 40]}
        (places | {"strength": gates[:, 0], "decay": gates[:, 1]})[part][12] = torch.nan

    check_delta_rule(kernels, [(40, 5, 0, 0), (2, 5, 1, 1)], 1, (1, 16, 16), adjust)


def test_delta_rule_at_full_width(kernels):
    check_delta_rule(kernels, [(1, 5, 0, 0), (40, 5, 1, 1)], 1, (2, 128, 128))


def test_delta_rule_on_a_repeated_token_with_slow_and_sudden_decays(kernels):
    def adjust(qkv, gates):
        qkv[:, :32] = qkv[0, :32].clone()
        gates[:, :2], gates[:, 2:] = 6, -7
        gates[[3, 40, 41], 2:] = 2000

    check_delta_rule(kernels, [(5, 5, 0, 0), (70, 5, 1, 1)], 1, (2, 16, 16), adjust)
