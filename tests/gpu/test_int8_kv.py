"""The Triton kernels on int8 keys and values, against the torch reference."""

import numpy as np
import pytest
import torch

from tests.gpu.rig import (
    DEVICE,
    DTYPES,
    HAS_CARD,
    assert_near,
    card_only,
    cuda_kernels,
    needs_triton,
    noise,
    save_small,
    widen_interpreted_tiles,
)
from tests.gpu.scoring import score_past_the_window
from tests.kernels.reference import ReferenceKernels, decode_int8, encode_int8
from trunkline.kernels.cuda import dense
from trunkline.kernels.interface import ChannelScales, HeadNorms, Read
from trunkline.sources.shapes import Heads

pytestmark = needs_triton
REFERENCE = ReferenceKernels(torch.float32, DEVICE)


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def kernels(request):
    torch.manual_seed(0)
    return cuda_kernels(request.param)


def channel_scales(heads):
    return ChannelScales(*0.5 + torch.rand(2, heads.key_value, heads.dim, device=DEVICE))


def random_pools(heads, slots, scales):
    return [
        encode_int8(torch.randn(heads.key_value, slots, heads.dim, device=DEVICE), each) for each in scales
    ]


def assert_same_heads(found, expected, scales):
    """A code may round the other way."""
    assert_near(decode_int8(found, scales), decode_int8(expected, scales), at_least=0.04)


def check_attention(kernels, heads, reads, pools, scales, **options):
    rows = max(read.first_row + read.rows for read in reads)
    queries = noise(kernels, rows, heads.query + 2, heads.dim)[:, : heads.query]
    found, expected = (
        each.attend(
            queries, *pools, each.plan_attention(reads, rows, heads), channel_scales=scales, **options
        )
        for each in (kernels, REFERENCE)
    )
    assert_near(found, expected)
    return found


@pytest.mark.parametrize("heads", [Heads(4, 2, 64), Heads(3, 3, 20), Heads(3, 3, 512)], ids=str)
def test_all_but_replayed_rows_are_stored(kernels, heads):
    qkv = noise(kernels, 3, (heads.query + 2 * heads.key_value) * heads.dim)
    rotation, slots = torch.rand(3, 16, device=DEVICE), torch.tensor([4, -1, 0], device=DEVICE).int()
    query, key, value = torch.rand(3, heads.dim, device=DEVICE)
    options = HeadNorms(query, key, 0.1, value), (scales := channel_scales(heads))
    found = random_pools(heads, 5, scales)
    expected = [pool.clone() for pool in found]
    queries = REFERENCE.rotate_and_store(qkv, rotation, slots, *expected, *options)
    assert_near(kernels.rotate_and_store(qkv, rotation, slots, *found, *options), queries)
    for pools in zip(found, expected, scales, strict=True):
        assert_same_heads(*pools)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
def test_latents_are_stored_even_if_zero_or_not_finite(kernels):
    heads, x = Heads(1, 1, 576), noise(kernels, 4, 576)
    x[1], x[2, 500], x[3, 7] = 0, torch.nan, torch.inf
    scales, slots = channel_scales(heads), torch.arange(4, device=DEVICE).int()
    found, expected = random_pools(heads, 4, scales)
    kernels.store_keys(x, slots, found, scales)
    REFERENCE.store_keys(x, slots, expected, scales)
    assert_same_heads(found, expected, scales.keys)
    assert decode_int8(found, scales.keys)[0, 2:].isnan().all()


@pytest.mark.parametrize(
    "heads", [Heads(4, 2, 32), Heads(2, 1, 80), Heads(2, 1, 20), Heads(4, 1, 576)], ids=str
)
def test_attention_to_a_shared_prefix_and_in_a_prompt(kernels, heads):
    scales, slots = channel_scales(heads), np.random.default_rng(0).permutation(200).astype(np.int32)
    pools = random_pools(heads, 200, scales)
    if heads.dim == 576:  # a latent is its own value
        pools, scales = [pools[0]] * 2, ChannelScales(scales.keys, scales.keys)
    reads = [Read(0, 1, slots[:40], False), Read(0, 1, slots[40:45], True), Read(1, 10, slots[45:], True)]
    check_attention(kernels, heads, reads, pools, scales, sinks=torch.ones(heads.query, device=DEVICE))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("plane", [0, 1], ids=["key", "value"])
def test_a_broken_slot_spoils_only_the_rows_whose_window_holds_it(kernels, plane):
    heads = Heads(2, 1, 16)
    pools = random_pools(heads, 30, scales := channel_scales(heads))
    pools[plane][0, 10, 16:].view(torch.float32).fill_(torch.nan)
    found = check_attention(
        kernels, heads, [Read(0, 30, np.arange(30, dtype=np.int32), True, 9)], pools, scales
    )
    assert found.isnan().any(dim=1).nonzero().flatten().tolist() == list(range(10, 19))


def test_cudnn_is_given_decoded_keys_and_values(monkeypatch):
    def plain_attention(queries, keys, values, scale):
        scores = torch.einsum("rhd,kd->hrk", queries.float(), keys[:, 0].float()) * scale
        return (scores.softmax(dim=2) @ values[:, 0].float()).transpose(0, 1).contiguous(), scores.logsumexp(
            2
        )

    kernels, heads = cuda_kernels(torch.float16), Heads(2, 1, 64)
    monkeypatch.setattr(dense, "ROW_COUNTS", (4,))
    monkeypatch.setattr(dense, "KEY_COUNTS", (24,))
    monkeypatch.setattr(dense, "attend", plain_attention)
    monkeypatch.setattr(kernels, "uses_cudnn", lambda heads: True)
    scales, reads = channel_scales(heads), [Read(0, 5, np.arange(40, dtype=np.int32)[::-1].copy(), True)]
    assert kernels.plan_attention(reads, 5, heads).rectangles
    check_attention(kernels, heads, reads, random_pools(heads, 40, scales), scales, scale=0.1)


@pytest.mark.parametrize("dtype", DTYPES if HAS_CARD else [torch.float16], ids=str)
@pytest.mark.parametrize("family", ["gemma3", "gpt2", card_only("gemma4_small"), card_only("deepseek_v3")])
def test_a_prompt_past_the_window_then_a_token(family, dtype, tmp_path, monkeypatch):
    widen_interpreted_tiles(monkeypatch)
    folder, kernels = save_small(family, tmp_path), cuda_kernels(dtype)
    runner, errors = score_past_the_window(folder, kernels, kv_cache_dtype="int8")
    assert runner.pools[0].dtype == torch.int8
    assert np.median(errors) < (0.08 if dtype == torch.bfloat16 else 0.03)
