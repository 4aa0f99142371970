"""Every variant of the C++ kernels that this processor can run, against the torch reference."""

from collections import Counter

import numpy as np
import pytest
import torch

from tests.kernels.reference import ReferenceKernels
from tests.kernels.rig import TensorWeights
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.interface import (
    GELU,
    SQUARED_RELU,
    Activation,
    ExpertBiases,
    Filters,
    HeadNorms,
    Read,
    Routing,
)
from trunkline.sources.shapes import Heads

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@pytest.fixture(params=[(v, d) for v in VARIANTS for d in DTYPES], ids="-".join)
def kernels(request):
    variant, dtype = request.param
    torch.manual_seed(0)
    return TensorWeights(CpuKernels(DTYPES[dtype], 3, variant))


@pytest.fixture
def reference(kernels):
    return TensorWeights(ReferenceKernels(kernels.dtype))


def assert_rows_close(kernels, actual, expected):
    """Only in bfloat16 may the arithmetic round its operands, and by no more than bfloat16 itself would."""
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    assert actual.shape == expected.shape
    assert error.max() < (1.2e-2 if kernels.dtype == torch.bfloat16 else 3e-5)


@pytest.mark.parametrize(("outputs", "inputs"), [(64, 64), (37, 21), (200, 1536), (9, 130)])
def test_matmul_at_every_row_count(kernels, reference, outputs, inputs):
    gate, up = (torch.randn(2, outputs, inputs) / inputs**0.5).to(kernels.dtype)
    plain, gated = kernels.pack(gate), kernels.pack_gated(gate, up)
    for rows in [*range(1, 15), 25, 97, 400]:
        x = torch.randn(rows, inputs)
        assert_rows_close(kernels, kernels.linear(x, plain), reference.linear(x, gate))
        expected = reference.gated_linear(x, reference.pack_gated(gate, up))
        assert_rows_close(kernels, kernels.gated_linear(x, gated).flatten(), expected.flatten())


def test_gelu_gate(kernels, reference):
    gate, up = (torch.randn(2, 70, 40) / 3).to(kernels.dtype)
    x = torch.randn(9, 40) * torch.logspace(-2, 2, 9)[:, None]
    expected = reference.gated_linear(x, reference.pack_gated(gate, up), gelu=True)
    assert_rows_close(kernels, kernels.gated_linear(x, kernels.pack_gated(gate, up), gelu=True), expected)


def expert_weights(experts, inner, hidden):
    gate, up = torch.randn(2, experts, inner, hidden) / hidden**0.5
    return gate.bfloat16().half(), up.bfloat16().half(), torch.randn(experts, hidden, inner).bfloat16().half()


@pytest.mark.parametrize(("top_k", "rescale"), [(1, False), (3, True), (3, False), (7, True)])
def test_experts_mix_by_their_routing(kernels, reference, top_k, rescale):
    weights = expert_weights(7, 45, 72)
    ours, theirs = kernels.pack_experts(*weights), reference.pack_experts(*weights)
    for rows in (1, 5, 300):
        x, logits = torch.randn(rows, 72), (2 * torch.randn(rows, 7)).round()  # with ties
        logits[:, 2] = -50  # an expert that is idle unless all are chosen
        expected = reference.mix_experts(x, logits, theirs, Routing(top_k, rescale))
        assert_rows_close(kernels, kernels.mix_experts(x, logits, ours, Routing(top_k, rescale)), expected)


CLAMPED = Activation("clamped_silu", 1.702, 1.5)
GROUPED = Routing(4, True, torch.linspace(1, 3, 40), torch.linspace(-0.3, 0.3, 40), groups=8, top_groups=3)


@pytest.mark.parametrize("activation", [GELU, CLAMPED, SQUARED_RELU], ids=lambda each: each.kind)
def test_experts_with_other_activations_and_sigmoid_routing(kernels, reference, activation):
    gates, *rest = expert_weights(40, 21, 24)
    biases = (
        ExpertBiases(*(torch.randn(40, size) for size in (21, 21, 24))) if activation == CLAMPED else None
    )
    weights = gates if activation.has_gate else None, *rest, activation, biases
    ours, theirs = kernels.pack_experts(*weights), reference.pack_experts(*weights)
    x, logits = torch.randn(70, 24), torch.randn(70, 40)
    for routing in (GROUPED, GROUPED._replace(rescale=False, groups=1, top_groups=1)):
        expected = reference.mix_experts(x, logits, theirs, routing)
        assert_rows_close(kernels, kernels.mix_experts(x, logits, ours, routing), expected)
    x[0] = torch.nan
    assert kernels.mix_experts(x, logits, ours, GROUPED)[0].isnan().all()


@pytest.mark.parametrize("keeps_rest", [False, True])
def test_a_matmul_for_each_head(kernels, reference, keeps_rest):
    weights = torch.randn(5, 19, 40).to(kernels.dtype)
    for rows in (1, 50):
        x = torch.randn(rows, 5 * 46)
        expected = reference.linear_by_head(x, reference.pack_by_head(weights), keeps_rest)
        assert_rows_close(
            kernels, kernels.linear_by_head(x, kernels.pack_by_head(weights), keeps_rest), expected
        )


def test_operations_in_place(kernels, reference):
    x, gates, angles = 40 * torch.randn(20, 36), torch.randn(20, 36), torch.randn(20, 8)
    x[3, 5] = torch.nan
    operations = [
        ("scale", 0.3),
        ("soft_cap", 30),
        ("gate", gates),
        ("gate", gates[:, :1].contiguous()),
        ("rotate", angles, 12),
        ("rotate", angles, 18, torch.randn(18), 0.5),
    ]
    for name, *arguments in operations:
        ours, theirs = x.clone(), x.clone()
        getattr(kernels, name)(ours, *arguments)
        getattr(reference, name)(theirs, *arguments)
        torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-5, atol=2e-5, msg=name)


@pytest.mark.parametrize("routing", [Routing(4, False), GROUPED], ids=["softmax", "sigmoid"])
def test_a_row_with_broken_routing_leaves_the_others_alone(kernels, routing):
    experts = kernels.pack_experts(*expert_weights(40, 16, 16))
    x, logits = torch.randn(4, 16), torch.randn(4, 40)
    clean = kernels.mix_experts(x, logits, experts, routing)
    logits[0], logits[1, ::2] = torch.nan, torch.nan
    assert torch.equal(kernels.mix_experts(x, logits, experts, routing)[2:], clean[2:])


def test_matmul_survives_the_inputs_that_strain_a_fixed_range(kernels, reference):
    size = 4096
    spike = torch.zeros(size).index_fill(0, torch.tensor([5]), 3000.0)
    rows = torch.stack(
        [torch.ones(size), -torch.ones(size), spike, spike + torch.randn(size), torch.randn(size)]
    )
    weight = rows.to(kernels.dtype)
    x = torch.cat([rows, rows * 1e-6, torch.zeros(1, size)])
    assert_rows_close(kernels, kernels.linear(x, kernels.pack(weight)), reference.linear(x, weight))


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_matmul_keeps_a_broken_row_broken_and_to_itself(kernels, poison):
    x = torch.randn(5, 64)
    x[2, 7] = poison
    finite = kernels.linear(x, kernels.pack(torch.randn(32, 64))).isfinite()
    assert finite.any(dim=1).tolist() == finite.all(dim=1).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize("source", DTYPES.values())
def test_embedding_reads_packed_rows(kernels, reference, source):
    table = torch.randn(77, 50).bfloat16().to(source)
    tokens = torch.tensor([76, 0, 33, 33], dtype=torch.int32)
    assert_rows_close(kernels, kernels.embed(kernels.pack(table), tokens), reference.embed(table, tokens))


@pytest.mark.parametrize("with_update", [False, True])
def test_norm_adds_in_place(kernels, reference, with_update):
    residual, weight = torch.randn(40, 75), torch.randn(75)
    update = torch.randn(40, 75) if with_update else None
    ours, theirs = residual.clone(), residual.clone()
    actual, expected = (
        kernels.rms_norm(ours, update, weight, 0.1),
        reference.rms_norm(theirs, update, weight, 0.1),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dim", [6, 64])
def test_rotation_writes_only_the_slots_that_it_is_given(kernels, reference, dim):
    qkv, angles = torch.randn(20, 8 * dim), torch.randn(20, dim // 2)
    qkv[0, -4:] = torch.tensor([1e-6, 7e4, float("nan"), -3e-5])  # the edges of float16
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    slots = torch.randperm(30)[:20].int().index_fill(0, torch.tensor([3, 19]), -1)
    ours = torch.randn(2, 2, 30, dim).to(kernels.dtype)
    theirs = ours.clone()
    expected = reference.rotate_and_store(qkv, rotation, slots, *theirs)
    torch.testing.assert_close(kernels.rotate_and_store(qkv, rotation, slots, *ours), expected)
    torch.testing.assert_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dim", "turned"), [(256, 64), (10, 4), (32, 32), (32, 0)])
@pytest.mark.parametrize("normed", [False, True])
def test_head_norms_and_partial_rotation(kernels, reference, dim, turned, normed):
    qkv, slots = 3 * torch.randn(20, 7 * dim), torch.randperm(20).int()
    rotation = torch.randn(20, turned) if turned else None
    norms = HeadNorms(torch.randn(dim), torch.randn(dim), 0.5, torch.randn(dim)) if normed else None
    ours, theirs = torch.empty(2, 2, 2, 20, dim, dtype=kernels.dtype)
    expected = reference.rotate_and_store(qkv.clone(), rotation, slots, *theirs, norms)
    torch.testing.assert_close(kernels.rotate_and_store(qkv, rotation, slots, *ours, norms), expected)
    torch.testing.assert_close(ours, theirs)


# Each read is (first row, rows, keys, causal).
ATTENTION_STEPS = {
    "first token": [(0, 1, 1, True)],
    "decode": [(0, 1, 1500, True), (1, 1, 33, True), (2, 1, 2, True)],
    "cold prompt": [(0, 500, 500, True)],
    "later chunk": [(0, 37, 900, True)],
    "few rows": [(0, 3, 290, True), (3, 2, 2, True)],
    "shared prefix": [(0, 9, 640, False), (4, 5, 128, False), *[(row, 1, row + 1, True) for row in range(9)]],
    "mixed": [(0, 2, 128, False), (0, 1, 5, True), (1, 1, 200, True), (2, 150, 431, True)],
}


def attention_inputs(kernels, heads, shapes):
    unused = iter(np.random.default_rng(0).permutation(3000).astype(np.int32))
    reads, ends = [], Counter()
    for row, rows, keys, causal in shapes:
        reads.append(Read(row, rows, np.fromiter(unused, np.int32, keys), causal, position=ends[row]))
        ends.update(dict.fromkeys(range(row, row + rows), keys))
    pool = torch.full((2, heads.key_value, 3000, heads.dim), float("nan"), dtype=kernels.dtype)
    for read in reads:
        pool[:, :, read.slots] = torch.randn(2, heads.key_value, len(read.slots), heads.dim).to(kernels.dtype)
    rows = max(read.first_row + read.rows for read in reads)
    queries = 2 * torch.randn(rows, heads.query + 2, heads.dim)
    return reads, queries[:, : heads.query].contiguous(), pool


def attend(kernels, heads, reads, queries, pool, **options):
    return kernels.attend(queries, *pool, kernels.plan_attention(reads, len(queries), heads), **options)


@pytest.mark.parametrize(
    "heads", [Heads(6, 2, 64), Heads(2, 2, 128), Heads(7, 1, 32), Heads(4, 2, 10)], ids=str
)
def test_attention_through_scattered_slots(kernels, reference, heads):
    for shapes in ATTENTION_STEPS.values():
        inputs = attention_inputs(kernels, heads, shapes)
        assert_rows_close(kernels, attend(kernels, heads, *inputs), attend(reference, heads, *inputs))


def test_a_sink_counts_once_however_many_reads_are_merged(kernels, reference):
    heads, sinks = Heads(6, 2, 32), torch.tensor([-200, 0, 7, 9, 12, 200.0])
    inputs = attention_inputs(kernels, heads, ATTENTION_STEPS["shared prefix"])
    found, expected = (attend(each, heads, *inputs, sinks=sinks) for each in (kernels, reference))
    assert_rows_close(kernels, found.view(-1, 32), expected.view(-1, 32))


def test_attention_to_latents_that_are_both_keys_and_values(kernels, reference):
    heads = Heads(20, 1, 576)
    reads, queries, (latents, _) = attention_inputs(kernels, heads, [(0, 1, 300, True), (1, 15, 270, True)])
    inputs = heads, reads, queries.flatten(1), (latents, latents)
    assert_rows_close(kernels, attend(kernels, *inputs), attend(reference, *inputs))


@pytest.mark.parametrize(
    ("heads", "window"),
    [(Heads(1, 1, 32), 1), (Heads(2, 1, 64), 33), (Heads(4, 1, 256), 150), (Heads(3, 1, 10), 400)],
    ids=str,
)
def test_attention_in_a_window_with_a_scale_and_sinks(kernels, reference, heads, window):
    shapes = [(0, 1, 600, True), (1, 2, 500, True), (3, 4, 35, True), (7, 9, 450, True), (16, 200, 480, True)]
    reads, queries, pool = attention_inputs(kernels, heads, [*shapes, (216, 40, 40, True)])
    reads = [read._replace(window=window) for read in reads]
    for read in reads:  # which shows that they are skipped, and not only masked
        pool[:, :, read.slots[: max(0, len(read.slots) - read.rows + 1 - window)]] = torch.nan
    options = {"scale": 0.05, "sinks": 2 + 2 * torch.randn(heads.query)}
    expected = attend(reference, heads, reads, queries, pool, **options)
    assert_rows_close(kernels, attend(kernels, heads, reads, queries, pool, **options), expected)


@pytest.mark.parametrize("rows", [2, 5, 100])
def test_a_window_that_is_split_between_threads(kernels, reference, rows):
    heads = Heads(2, 1, 32)
    (read,), queries, pool = attention_inputs(kernels, heads, [(0, rows, 1300, True)])
    inputs = [read._replace(window=960)], queries, pool
    assert_rows_close(kernels, attend(kernels, heads, *inputs), attend(reference, heads, *inputs))


@pytest.mark.parametrize("step", ["decode", "later chunk"])
def test_attention_with_equal_weights_on_equal_values_does_not_overflow(kernels, step):
    heads = Heads(6, 2, 64)
    reads, queries, pool = attention_inputs(kernels, heads, ATTENTION_STEPS[step])
    result = attend(kernels, heads, reads, queries * 0, pool.fill_(-3))
    torch.testing.assert_close(result, torch.full_like(result, -3), rtol=1e-3, atol=0)


@pytest.mark.parametrize("step", ["decode", "later chunk"])
@pytest.mark.parametrize("plane", [0, 1], ids=["key", "value"])
def test_attention_passes_on_a_broken_row(kernels, step, plane):
    heads = Heads(6, 2, 64)
    reads, queries, pool = attention_inputs(kernels, heads, ATTENTION_STEPS[step])
    pool[plane, 0, reads[0].slots[400], 3] = float("nan")
    assert attend(kernels, heads, reads, queries, pool)[0].isnan().any()


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("plane", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize(
    ("rows", "keys", "window", "broken"),
    [
        (3, 5, None, 4),
        (2, 385, None, 384),
        (40, 40, None, 29),
        (70, 420, None, 390),
        (2, 9, 8, 0),
        (60, 60, 9, 20),
    ],
)
def test_a_broken_slot_spoils_only_the_rows_that_see_it(
    kernels, reference, poison, plane, rows, keys, window, broken
):
    heads = Heads(2, 1, 64)
    (read,), queries, pool = attention_inputs(kernels, heads, [(0, rows, keys, True)])
    inputs = [read._replace(window=window)], queries.abs(), pool
    pool[plane, 0, read.slots[broken], 3] = poison
    actual, expected = attend(kernels, heads, *inputs), attend(reference, heads, *inputs)
    whole = expected.isfinite().all(dim=1)
    assert 0 < whole.sum() < rows
    assert torch.equal(actual.isfinite().all(dim=1), whole)
    assert_rows_close(kernels, actual[whole], expected[whole])


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("users", [2, 30])
def test_a_broken_query_changes_no_bit_of_those_that_share_its_prefix(kernels, poison, users):
    heads = Heads(2, 1, 64)
    shapes = [(0, users, 384, False), *[(row, 1, 3, True) for row in range(users)]]
    reads, queries, pool = attention_inputs(kernels, heads, shapes)
    clean = attend(kernels, heads, reads, queries, pool)
    queries[0], pool[:, :, reads[1].slots] = poison, poison
    found = attend(kernels, heads, reads, queries, pool)
    assert torch.equal(found[1:], clean[1:])
    assert not found[0].isfinite().any()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("vocabulary", [3, 1001])
def test_sampling_chooses_the_references_tokens(variant, vocabulary):
    kernels, reference = CpuKernels(torch.float32, 3, variant), ReferenceKernels(torch.float32)
    torch.manual_seed(0)
    logits = (3 * torch.randn(300, vocabulary)).round(decimals=1)  # with ties
    logits[:, 1] = -torch.inf
    logits[0, 2], logits[1, 0], logits[2] = torch.nan, torch.inf, -torch.inf

    def any_of(*values):
        return torch.tensor(values, dtype=torch.float32)[torch.randint(len(values), (300,))]

    filters = Filters(
        any_of(0, 1e-20, 0.7, 1, 2),
        any_of(0, 0, 1, 20, 5000),
        any_of(1, 0.9, 0.3, 1e-9),
        any_of(0, 0.11, 1),
        torch.rand(300),
    )
    for chosen in (None, filters):
        tokens = kernels.sample(logits, chosen)
        assert tokens.tolist() == reference.sample(logits, chosen).tolist()
        assert tokens[:3].tolist() == [-1, -1, -1]


def test_rows_move_between_layouts(kernels, reference):
    pool, slots = torch.randn(6, 50, 10).to(kernels.dtype), torch.randperm(50)[:37].int()
    ours, theirs = torch.empty(2, 37, 6, 10, dtype=kernels.dtype)
    kernels.gather_slots(pool, slots, ours)
    reference.gather_slots(pool, slots, theirs)
    assert torch.equal(ours, theirs)
    filled, expected = torch.zeros(2, *pool.shape, dtype=kernels.dtype)
    kernels.scatter_slots(filled, slots, ours)
    reference.scatter_slots(expected, slots, ours)
    assert torch.equal(filled, expected)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 64), (59, 90), (96, 2048)])
def test_a_row_gets_the_same_bits_among_many_as_alone(variant, int8, outputs, inputs):
    """Many rows may take Strassen's way, which adds rows of different requests together."""
    torch.manual_seed(0)
    kernels = TensorWeights(CpuKernels(torch.bfloat16, 3, variant), int8=int8)
    gate, up = torch.randn(2, outputs, inputs)
    x = torch.randn(301, inputs)
    for rows in (x[:16], gate[:32], up[:32]):  # the largest elements allowed, where they will be added
        rows[:, [3, 11, inputs // 2 + 3, inputs // 2 + 11]] = 1000 * torch.randn(len(rows), 4).sign()
    x[20] = torch.tensor(0x7FC07F7F, dtype=torch.int32).view(torch.float32)  # NaN, with bits that overflow
    x[33, 5] = torch.inf
    whole = [row for row in range(len(x)) if row not in (20, 33)]
    for weight in (kernels.pack(gate), kernels.pack_gated(gate, up)):
        together, alone = kernels.linear(x, weight), [kernels.linear(row[None], weight) for row in x]
        assert torch.equal(together[whole], torch.cat(alone)[whole])
        assert not together[[20, 33]].isfinite().any()
