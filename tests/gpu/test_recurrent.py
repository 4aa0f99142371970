"""The recurrent kernels, against the torch reference."""

import pytest
import torch

from tests.gpu.rig import DEVICE, DTYPES, HAS_CARD, assert_near, cuda_kernels, needs_triton, noise
from tests.kernels.reference import ReferenceKernels
from trunkline.kernels.interface import NOWHERE, DeltaWeights, MambaWeights, StateUpdate

pytestmark = needs_triton
# The interpreter's NumPy warns of it, and Mamba-2's norm also meets it in rows that lie in no update.
ignores_nan = pytest.mark.filterwarnings("ignore::RuntimeWarning")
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
@pytest.mark.parametrize(
    ("taps", "channels", "gated", "has_bias"),
    [(4, 140, False, True), (3, 24, True, False), (2, 8, False, False)],
)
def test_convolution(kernels, step, taps, channels, gated, has_bias):
    updates, rows = carries_of(STEPS[step])
    x, weight = noise(kernels, rows, channels * (1 + 2 * gated)), torch.randn(taps, channels, device=DEVICE)
    pool, expected_pool = two_pools(taps - 1, channels)
    bias = torch.randn(channels, device=DEVICE) if has_bias else None
    expected = REFERENCE.convolve(x, weight, expected_pool[:, 1], updates, gated, bias)
    assert_near(
        kernels.convolve(x, weight, pool[:, 1], kernels.plan_state_updates(updates), gated, bias)[1:],
        expected[1:],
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
    assert_scans_agree(kernels, found, expected, pool, expected_pool)


def assert_scans_agree(kernels, found, expected, pool, expected_pool):
    # On a card, 16-bit models multiply in TF32. The interpreter always does so in float32.
    tolerance = 2e-2 if HAS_CARD and kernels.dtype.itemsize == 2 else 1e-4
    torch.testing.assert_close(pool, expected_pool, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert_near(found[1:], expected[1:], at_least=tolerance)


@pytest.mark.parametrize("step", STEPS)
def test_delta_rule(kernels, step):
    check_delta_rule(kernels, STEPS[step], 2, (4, 12, 40))


def test_delta_rule_with_tiled_heads(kernels):
    check_delta_rule(kernels, [(1, 5, 0, 0), (34, 5, 1, 1)], 2, (4, 12, 16), tiled_heads=True)


@ignores_nan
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


def check_mamba(kernels, step, groups, shape, adjust=lambda xbc, steps: None, limits=()):
    (updates, rows), (heads, state_dim, head_dim) = carries_of(step), shape
    xbc = noise(kernels, rows, heads * head_dim + 2 * groups * state_dim)
    steps, z = noise(kernels, rows, heads), noise(kernels, rows, heads * head_dim)
    adjust(xbc, steps)
    rate, (bias, skip) = torch.logspace(-2, 0.5, heads, device=DEVICE), torch.randn(2, heads, device=DEVICE)
    weights = MambaWeights(rate, bias, skip, torch.rand(heads * head_dim, device=DEVICE), 1e-3, *limits)
    pool, expected_pool = two_pools(*shape)
    expected = REFERENCE.mamba_scan(xbc, steps, z, weights, expected_pool[:, 1], updates)
    found = kernels.mamba_scan(xbc, steps, z, weights, pool[:, 1], kernels.plan_state_updates(updates))
    assert_scans_agree(kernels, found, expected, pool, expected_pool)


@pytest.mark.parametrize("step", STEPS)
@ignores_nan
def test_mamba(kernels, step):
    check_mamba(kernels, STEPS[step], 1, (2, 12, 24))


@ignores_nan
def test_mamba_in_groups_at_full_width_with_limited_steps(kernels):
    check_mamba(kernels, [(1, 5, 0, 0), (34, 5, 1, 1)], 2, (4, 128, 80), limits=(0.3, 0.9))


@pytest.mark.parametrize("part", ["x", "B", "C", "step"])
@ignores_nan
def test_a_broken_row_of_mamba_spoils_no_earlier_one(kernels, part):
    def adjust(xbc, steps):
        {"x": xbc[:, 3], "B": xbc[:, 20], "C": xbc[:, 40], "step": steps[:, 0]}[part][12] = torch.nan

    check_mamba(kernels, [(34, 5, 0, 0), (2, 5, 1, 1)], 1, (1, 16, 16), adjust)


@ignores_nan
def test_mamba_with_slow_and_sudden_decays(kernels):
    def adjust(xbc, steps):
        steps[:] = -7
        steps[[3, 20, 21]] = 2000
        xbc[[3, 20, 21], :32] /= 2000

    check_mamba(kernels, [(5, 5, 0, 0), (40, 5, 1, 1)], 1, (2, 16, 16), adjust)
