"""int8 keys and values, in every variant of the C++ kernels that can run here."""

import numpy as np
import pytest
import torch

from tests.kernels.reference import ReferenceKernels, decode_int8, encode_int8
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.interface import ChannelScales, HeadNorms, Read, slot_width
from trunkline.sources.shapes import Heads

REFERENCE = ReferenceKernels(torch.float32)
HEADS = [
    Heads(2, 2, 64),
    Heads(8, 2, 128),
    Heads(3, 1, 80),
    Heads(2, 1, 96),
    Heads(2, 1, 20),
    Heads(5, 1, 576),
]
ROUNDING_ERROR = 0.011  # of a head, relative to its length
ARITHMETIC_ERROR = 2e-3  # of attention to the same codes


@pytest.fixture(params=VARIANTS)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(torch.bfloat16, 2, request.param)


def worst_head(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def channel_scales(heads):
    return ChannelScales(*8192 ** (2 * torch.rand(2, heads.key_value, heads.dim) - 1))


def empty_pools(heads, slots):
    return torch.full((2, heads.key_value, slots, slot_width(heads.dim, torch.int8)), 77, dtype=torch.int8)


def attend(kernels, queries, pools, scales, **options):
    rows, query_heads, dim = queries.shape
    reads = [Read(0, rows, np.arange(pools[0].shape[1], dtype=np.int32), causal=True)]
    plan = kernels.plan_attention(reads, rows, Heads(query_heads, len(pools[0]), dim))
    return kernels.attend(queries, *pools, plan, channel_scales=scales, **options).view(queries.shape)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_all_but_replayed_rows_are_stored_as_the_reference_does(kernels, heads):
    qkv, rotation = torch.randn(20, (heads.query + 2 * heads.key_value) * heads.dim), torch.rand(20, 16)
    query_norm, key_norm, value_norm = torch.randn(3, heads.dim)
    norms, scales = HeadNorms(query_norm, key_norm, 0.1, value_norm), channel_scales(heads)
    slots, found, expected = torch.randperm(20).int() - 1, empty_pools(heads, 20), empty_pools(heads, 20)
    queries = REFERENCE.rotate_and_store(qkv, rotation, slots, *expected, norms, scales)
    torch.testing.assert_close(kernels.rotate_and_store(qkv, rotation, slots, *found, norms, scales), queries)
    assert (found[:, :, 19] == 77).all()
    assert (found[..., : heads.dim] == expected[..., : heads.dim]).float().mean() > 0.95  # but for near ties
    for ours, theirs in zip(found, expected, strict=True):
        decoded = (decode_int8(each[:, :19], torch.ones_like(scales.keys)) for each in (ours, theirs))
        assert worst_head(*decoded) < 1.5 * ROUNDING_ERROR


@pytest.mark.parametrize("dim", [64, 80, 576])
def test_a_head_keeps_its_precision_whatever_the_scales_of_its_channels_and_its_token(kernels, dim):
    heads, plain = Heads(1, 1, dim), torch.randn(1, 50, dim)
    (pool, _), scales, sizes = (
        empty_pools(heads, 50),
        channel_scales(heads),
        torch.logspace(-15, 15, 50)[:, None],
    )
    kernels.store_keys(plain[0] * scales.keys * sizes, torch.arange(50).int(), pool, scales)
    assert worst_head(decode_int8(pool, scales.keys) / scales.keys / sizes, plain) < ROUNDING_ERROR


def test_an_outlier_that_the_channel_scales_miss_costs_the_rest_a_fraction_of_what_plain_rounding_would(
    kernels,
):
    (pool, _), scales, keys = empty_pools(Heads(1, 1, 128), 50), torch.ones(2, 1, 128), torch.randn(50, 128)
    keys[:, 5] = 40
    kernels.store_keys(keys, torch.arange(50).int(), pool, ChannelScales(*scales))
    plain_error = 40 / 127 / 12**0.5
    assert (decode_int8(pool, scales[0]) - keys).std() < plain_error / 5


@pytest.mark.parametrize("broken", [0, torch.nan, torch.inf])
def test_a_head_of_zeros_stays_zero_and_one_that_is_not_finite_stays_so(kernels, broken):
    heads, keys = Heads(1, 1, 80), torch.zeros(1, 80)
    (pool, _), scales, keys[0, 70] = empty_pools(heads, 1), channel_scales(heads), broken
    kernels.store_keys(keys, torch.zeros(1).int(), pool, scales)
    decoded = decode_int8(pool, scales.keys)
    assert decoded.isnan().all() if broken else not decoded.any()


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention(kernels, heads, rows):
    scales, group = channel_scales(heads), heads.query // heads.key_value
    pools = [
        encode_int8(torch.randn(heads.key_value, 400, heads.dim) * each[:, None], each) for each in scales
    ]
    of_keys, of_values = (each.repeat_interleave(group, dim=0) for each in scales)
    inputs = 2 * torch.randn(rows, heads.query, heads.dim) / of_keys, pools, scales
    found, expected = (attend(each, *inputs, sinks=torch.ones(heads.query)) for each in (kernels, REFERENCE))
    assert worst_head(found / of_values, expected / of_values) < ARITHMETIC_ERROR


@pytest.mark.parametrize("size", [0, 1e-25, 1e5, 1e25])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_massive_or_faint_token_costs_no_row_its_precision(kernels, part, size):
    qkv, scales = torch.randn(3, 1, 300, 64), ChannelScales(*torch.ones(2, 1, 64))
    qkv[part, 0, 200] *= size
    inputs = qkv[0, 0, 130:, None], list(map(encode_int8, qkv[1:], scales)), scales
    found, expected = (attend(each, *inputs).double() for each in (kernels, REFERENCE))
    assert worst_head(found, expected) < ARITHMETIC_ERROR


@pytest.mark.parametrize("rows", [1, 30])
def test_the_largest_codes_overflow_no_sum(kernels, rows):
    scales, pool = ChannelScales(*torch.ones(2, 1, 512)), torch.full((1, 300, 516), 127, dtype=torch.int8)
    pool[..., 512:].view(torch.float32).fill_(0.01)
    pool[:, ::50, :512] = -127
    queries = torch.zeros(rows, 1, 512).index_fill(2, torch.tensor(0), 1)  # flat, once it is transformed
    inputs = queries, [pool, pool], scales
    assert worst_head(attend(kernels, *inputs), attend(REFERENCE, *inputs)) < ARITHMETIC_ERROR


@pytest.mark.parametrize(
    ("pool", "scales"),
    [
        (torch.zeros(1, 4, 36, dtype=torch.int8), None),
        (torch.zeros(1, 4, 36, dtype=torch.int8), torch.ones(2, 1, 16)),
        (torch.zeros(1, 4, 34, dtype=torch.int8), torch.ones(2, 1, 30)),
        (torch.zeros(1, 4, 32), torch.ones(2, 1, 32)),
    ],
)
def test_a_pool_and_channel_scales_that_do_not_fit_are_refused(pool, scales):
    kernels, scales = CpuKernels(torch.bfloat16, 1), None if scales is None else ChannelScales(*scales)
    with pytest.raises(ValueError, match="a kernel needs"):
        kernels.store_keys(torch.zeros(1, 32), torch.zeros(1).int(), pool, scales)
