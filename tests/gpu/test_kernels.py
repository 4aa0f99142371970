"""Each Triton kernel against the torch reference."""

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
    needs_card,
    needs_triton,
    noise,
)
from tests.kernels.reference import ReferenceKernels
from tests.kernels.rig import TensorWeights
from trunkline.kernels.cuda import dense
from trunkline.kernels.interface import GELU, SILU, SQUARED_RELU, Activation, Filters, HeadNorms, Read
from trunkline.sources.shapes import Heads

pytestmark = needs_triton


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def kernels(request):
    torch.manual_seed(0)
    return TensorWeights(cuda_kernels(request.param))


@pytest.fixture
def reference(kernels):
    return TensorWeights(ReferenceKernels(kernels.dtype, DEVICE))


@pytest.mark.parametrize("rows", [1, 3, 19, card_only(64), 65])
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 96), card_only(5, 2048), (9, 1160)])
def test_matmuls(kernels, reference, rows, outputs, inputs):
    x = noise(kernels, rows, inputs)
    gate, up = noise(kernels, 2, outputs, inputs) * inputs**-0.5
    assert_near(kernels.linear(x, kernels.pack(gate)), reference.linear(x, gate))
    expected = reference.gated_linear(x, reference.pack_gated(gate, up))
    assert_near(kernels.gated_linear(x, kernels.pack_gated(gate, up)), expected)


@pytest.mark.parametrize("rows", [1, 3, 65])
def test_a_gelu_gate(kernels, reference, rows):
    x, (gate, up) = noise(kernels, rows, 64), noise(kernels, 2, 20, 64) / 8
    expected = reference.gated_linear(x, reference.pack_gated(gate, up), gelu=True)
    assert_near(kernels.gated_linear(x, kernels.pack_gated(gate, up), gelu=True), expected)


@pytest.mark.parametrize(
    "activation", [SILU, GELU, SQUARED_RELU, Activation("clamped_silu", 1.702, 1.5)], ids=str
)
def test_activations(kernels, reference, activation):
    x = noise(kernels, 2, 2 * 2100)
    x[0, 5] = x[1, -5] = torch.nan
    assert_near(kernels.activate(x, activation), reference.activate(x, activation))


@pytest.mark.parametrize(
    ("rows", "dim", "outputs", "inputs", "keeps_rest"),
    [(1, 44, 70, 32, True), (19, 200, 9, 136, False), (65, 16, 20, 16, True)],
)
def test_a_matmul_for_each_head(kernels, reference, rows, dim, outputs, inputs, keeps_rest):
    x, weights = noise(kernels, rows, 3 * dim), noise(kernels, 3, outputs, inputs) * inputs**-0.5
    found = kernels.linear_by_head(x, kernels.pack_by_head(weights), keeps_rest)
    assert_near(found, reference.linear_by_head(x, weights, keeps_rest))


@pytest.mark.parametrize("updated", [False, True])
def test_norm_adds_in_place(kernels, reference, updated):
    residual, update = noise(kernels, 2, 5, 200)
    update = update if updated else None
    weight, expected_residual = torch.randn(200, device=DEVICE), residual.to(torch.float32, copy=True)
    expected = reference.rms_norm(expected_residual, update, weight, 1e-2)
    assert_near(kernels.rms_norm(residual, update, weight, 1e-2), expected)
    assert_near(residual, expected_residual)


@pytest.mark.parametrize(
    ("heads", "turned", "normed"),
    [
        (Heads(32, 8, 128), 128, ""),
        (Heads(9, 3, 10), 10, ""),
        (Heads(9, 3, 10), 10, "qk"),
        (Heads(8, 2, 256), 64, "qk"),
        (Heads(8, 1, 512), 512, "qkv"),
        (Heads(3, 1, 10), 6, "qkv"),
        (Heads(3, 3, 10), 0, ""),
    ],
    ids=str,
)
def test_rotation_stores_all_but_replayed_rows(kernels, reference, heads, turned, normed):
    qkv = noise(kernels, 4, (heads.query + 2 * heads.key_value) * heads.dim)
    angles = torch.rand(4, turned // 2, device=DEVICE) * 7
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if turned else None
    query, key, value = torch.randn(3, heads.dim, device=DEVICE)
    norms = HeadNorms(query, key, 0.1, value if "v" in normed else None) if normed else None
    slots = torch.tensor([5, -1, 0, 8], dtype=torch.int32, device=DEVICE)
    pool = noise(kernels, 2, heads.key_value, 9, heads.dim)
    expected_pool = pool.clone()
    expected = reference.rotate_and_store(qkv, rotation, slots, *expected_pool, norms)
    assert_near(kernels.rotate_and_store(qkv, rotation, slots, *pool, norms), expected)
    assert_near(pool, expected_pool)


@pytest.mark.parametrize(
    ("heads", "dim", "turned", "normed"), [(20, 48, 16, False), (1, 10, 10, True), (2, 11, 4, False)]
)
def test_rotation_in_place(kernels, reference, heads, dim, turned, normed):
    x, rotation = noise(kernels, 3, heads * dim), torch.rand(3, turned, device=DEVICE)
    norm, expected = torch.randn(dim, device=DEVICE) if normed else None, x.clone()
    reference.rotate(expected, rotation, dim, norm, 0.1)
    kernels.rotate(x, rotation, dim, norm, 0.1)
    assert_near(x, expected)


def test_keys_are_stored_for_all_but_replayed_rows(kernels, reference):
    x, pool = noise(kernels, 3, 576), noise(kernels, 2, 5, 576)
    slots, expected = torch.tensor([4, -1, 0], dtype=torch.int32, device=DEVICE), pool.clone()
    reference.store_keys(x, slots, expected[1:])
    kernels.store_keys(x, slots, pool[1:])
    assert torch.equal(pool, expected)


def check_attention(kernels, reference, heads, shapes, scale=None, has_sinks=False, latent=False):
    """`shapes` are reads with a count in place of their slots. Slots are scattered, and the rest hold NaN."""
    used = sum(shape[2] for shape in shapes)
    order = np.random.default_rng(0).permutation(np.arange(1, used + 50, dtype=np.int32))
    parts = np.split(order, np.cumsum([shape[2] for shape in shapes]))
    reads = [Read(*shape)._replace(slots=slots) for shape, slots in zip(shapes, parts, strict=False)]
    keys, values = pool = noise(kernels, 2, heads.key_value, used + 50, heads.dim)
    pool[:, :, [0, *parts[-1].tolist()]] = torch.nan
    rows = max(read.first_row + read.rows for read in reads)
    queries = (2 * noise(kernels, rows, heads.query + 2, heads.dim))[:, : heads.query]
    plan = kernels.plan_attention(reads, rows, heads)
    if latent:
        queries, values = queries.flatten(1).contiguous(), keys
    sinks = torch.linspace(9, -2, heads.query, device=DEVICE) if has_sinks else None
    expected = reference.attend(
        queries, keys, values, reference.plan_attention(reads, rows, heads), scale, sinks
    )
    assert expected.isfinite().all()
    assert_near(kernels.attend(queries, keys, values, plan, scale, sinks), expected)
    return plan


STEPS = {
    "cold prompt": [(0, 75, 75, True)],
    "prompt split by keys": [(0, 21, 530, True)],
    "first token": [(0, 1, 1, True)],
    "decode split by keys": [(0, 1, 333, True), (1, 1, 2, True), (2, 3, 129, True)],
    "nested prefixes": [
        (0, 9, 520, False),
        (0, 4, 70, False),
        (1, 2, 64, False),
        *[(row, 1, 1 + row, True) for row in range(7)],
        (7, 2, 5, True),
        (9, 30, 41, True),
    ],
    "windows": [(0, 50, 50, True, 7), (50, 1, 400, True, 290), (51, 3, 9, True, 1), (54, 2, 5, True)],
    "window split by keys": [(0, 21, 700, True, 515)],
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads", [Heads(6, 2, 32), card_only(Heads(1, 1, 10))], ids=str)
def test_attention(kernels, reference, heads, step):
    check_attention(kernels, reference, heads, STEPS[step])


@pytest.mark.parametrize("step", ["decode split by keys", "nested prefixes", "windows"])
def test_a_sink_counts_once_however_a_row_is_split(kernels, reference, step):
    assert check_attention(kernels, reference, Heads(1, 1, 10), STEPS[step], has_sinks=True).extent.merges


@pytest.mark.parametrize(
    ("heads", "latent"),
    [
        (Heads(16, 1, 576), True),
        card_only(Heads(20, 1, 576), True),
        (Heads(35, 1, 576), True),  # in blocks of heads, the last of them short
        (Heads(16, 2, 512), False),
        (Heads(66, 2, 512), False),
        (Heads(4, 2, 96), False),
    ],
    ids=str,
)
def test_heads_in_two_tiles_and_groups_in_several(kernels, reference, heads, latent):
    reads = [(0, 1, 40, False), (0, 1, 1, True), (1, 2, 9, True)]
    check_attention(kernels, reference, heads, reads, 0.04, has_sinks=not latent, latent=latent)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
@pytest.mark.parametrize(("plane", "poison"), [(0, torch.nan), (1, torch.nan), (1, torch.inf)])
@pytest.mark.parametrize(
    ("rows", "keys", "window", "broken"), [(3, 5, None, 4), (3, 130, None, 128), (40, 40, 9, 20)]
)
def test_a_broken_slot_spoils_only_the_rows_that_see_it(
    kernels, reference, plane, poison, rows, keys, window, broken
):
    heads, reads = Heads(2, 1, 16), [Read(0, rows, np.arange(keys, dtype=np.int32), True, window)]
    queries, pool = noise(kernels, rows, 2, 16), noise(kernels, 2, 1, keys, 16)
    pool[plane, 0, broken, 3] = poison
    found, expected = (
        each.attend(queries, *pool, each.plan_attention(reads, rows, heads)) for each in (kernels, reference)
    )
    whole = expected.isfinite().all(dim=1)
    assert 0 < whole.sum() < rows
    assert torch.equal(found.isfinite().all(dim=1), whole)
    assert_near(found[whole], expected[whole])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about NaN
@pytest.mark.parametrize("element", [3, 40])
@pytest.mark.parametrize("latent", [False, True])
def test_a_broken_value_in_either_tile_spoils_no_earlier_row(kernels, reference, latent, element):
    heads, reads = Heads(2, 1, 48), [Read(0, 3, np.arange(5, dtype=np.int32), True)]
    queries, (keys, values) = noise(kernels, 3, 2, 48), noise(kernels, 2, 1, 5, 48)
    values[0, 4, element] = torch.nan
    found, expected = (
        each.attend(queries, values if latent else keys, values, each.plan_attention(reads, 3, heads))
        for each in (kernels, reference)
    )
    assert found.isfinite().all(dim=1).tolist() == [True, True, False]
    assert_near(found[:2], expected[:2])


def test_wide_heads_with_their_own_scale(kernels, reference):
    check_attention(kernels, reference, Heads(4, 1, 256), [(0, 20, 50, True), (20, 1, 140, True)], 0.04)


@needs_card
@pytest.mark.parametrize(
    "heads",
    [Heads(32, 8, 128), Heads(40, 1, 80), Heads(4, 2, 256), Heads(32, 2, 512), Heads(128, 1, 576)],
    ids=str,
)
def test_attention_at_full_width(kernels, reference, heads):
    check_attention(kernels, reference, heads, STEPS["nested prefixes"], latent=heads.dim == 576)
    plan = check_attention(kernels, reference, heads, [(0, 1, 9000, True)], latent=heads.dim == 576)
    assert plan.extent.partials > 32  # more than the merge takes at once


def test_long_prefill_is_shared_with_cudnn(kernels, reference, monkeypatch):
    if kernels.dtype == torch.float32:
        pytest.skip("cuDNN's attention takes 16 bits")
    heads, rows, keys = Heads(8, 2, 128), 3100, 22000
    if not HAS_CARD:
        heads, rows, keys = Heads(3, 1, 16), 15, 130
        monkeypatch.setattr(dense, "ROW_COUNTS", (8, 4))
        monkeypatch.setattr(dense, "KEY_COUNTS", (64, 32))
        monkeypatch.setattr(dense, "attend", attend_densely)
    monkeypatch.setattr(kernels.kernels, "uses_cudnn", lambda heads: True)
    for scale, has_sinks in [(None, False), (0.05, True)]:
        plan = check_attention(
            kernels, reference, heads, [(0, 2, 9, True), (2, rows, keys, True)], scale, has_sinks
        )
        assert [len(blocks) for blocks, _ in plan.rectangles] == [2, 2]
    assert not check_attention(kernels, reference, heads, [(0, rows, keys, True, keys // 2)]).rectangles


def attend_densely(queries, keys, values, scale):
    scores = queries.transpose(0, 1).float() @ keys[:, 0].float().T * (scale or queries.shape[2] ** -0.5)
    out = scores.softmax(dim=2) @ values[:, 0].float()
    return out.transpose(0, 1).to(queries.dtype).contiguous(), scores.logsumexp(dim=2)


def test_rows_move_between_layouts(kernels):
    pool, slots = noise(kernels, 40, 11, 10), torch.tensor([7, 0, 10], dtype=torch.int32, device=DEVICE)
    rows, target = torch.zeros_like(noise(kernels, 3, 40, 10)), torch.zeros_like(pool)
    kernels.gather_slots(pool, slots, rows)
    assert torch.equal(rows, pool[:, slots].transpose(0, 1))
    kernels.scatter_slots(target, slots, rows)
    assert torch.equal(target[:, slots], pool[:, slots])
    assert target.count_nonzero() == rows.count_nonzero()


@needs_card
def test_offsets_pass_two_to_the_31():
    kernels, reference = cuda_kernels(torch.bfloat16), ReferenceKernels(torch.bfloat16, DEVICE)
    heads, count = Heads(4, 2, 128), 2**24 + 100
    pool = torch.empty(2, count, 128, dtype=kernels.dtype, device=DEVICE)
    slots = np.arange(count - 40, count, dtype=np.int32)
    qkv, rotation = noise(kernels, 40, 8 * 128), torch.rand(40, 128, device=DEVICE)
    rows = noise(kernels, 40, 2, 128)
    queries = kernels.rotate_and_store(qkv, rotation, kernels.upload(slots), pool, pool)
    assert pool[:, -40:].count_nonzero() > 10000
    kernels.scatter_slots(pool, kernels.upload(slots), rows)
    assert torch.equal(pool[:, -40:], rows.transpose(0, 1))
    reads = [Read(0, 40, slots, causal=True)]
    expected = reference.attend(queries, pool, pool, reference.plan_attention(reads, 40, heads))
    assert_near(kernels.attend(queries, pool, pool, kernels.plan_attention(reads, 40, heads)), expected)


@pytest.mark.parametrize("vocabulary", [300, 9000])
def test_sampling_chooses_the_reference_token(vocabulary):
    settings = [  # temperature, top-k, top-p, min-p
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (0.7, 40, 1, 0),
        (1.3, 0, 0.8, 0),
        (1, 0, 1, 0.05),
        (2, 50, 0.7, 0.3),
        (1e9, 1, 1, 0),
        (1e-30, 0, 0.5, 0),
        (1, 2**30, 1e-9, 0),
        (1, 0, 1, 1),
    ]
    rows = [(*setting, uniform) for setting in settings for uniform in (0, 0.37, 0.93)]
    filters = Filters(*torch.tensor(rows, device=DEVICE).T.contiguous())
    torch.manual_seed(1)
    logits = (3 * torch.randn(len(rows), vocabulary)).bfloat16().float().to(DEVICE)  # rounded, to make ties
    logits[:, :3] = torch.tensor([-torch.inf, torch.finfo().min, -torch.inf])
    expected = ReferenceKernels(torch.float32, DEVICE).sample(logits, filters)
    assert cuda_kernels(torch.float32).sample(logits, filters).tolist() == expected.tolist()


@pytest.mark.parametrize("filtered", [False, True])
def test_sampling_takes_the_first_maximum_and_reports_broken_rows(filtered):
    logits = torch.zeros(5, 9000, device=DEVICE)
    logits[0, [8200, 8, 4000]] = 1
    logits[1, 8999], logits[2, 5], logits[3], logits[4, 8999] = torch.nan, torch.inf, -torch.inf, 99
    rows = [(0, 0, 1, 0, 0.9)] + [(1, 5, 0.9, 0, 1 - 2**-24)] * 4
    filters = Filters(*torch.tensor(rows, device=DEVICE).T.contiguous()) if filtered else None
    assert cuda_kernels(torch.float32).sample(logits, filters).tolist() == [8, -1, -1, -1, 8999]
