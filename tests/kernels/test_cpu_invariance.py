"""Attention gives a row the same bits however its step is put together, in every variant that runs here."""

from itertools import pairwise
from random import Random

import numpy as np
import pytest
import torch

from tests.kernels.reference import ReferenceKernels, encode_int8
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.interface import ChannelScales, Read
from trunkline.sources.shapes import Heads

TOKENS = 1200
BLOCK = CpuKernels.attention_block_keys
CASES = [
    (torch.bfloat16, Heads(6, 2, 64)),
    (torch.bfloat16, Heads(1, 1, 128)),
    (torch.bfloat16, Heads(7, 1, 20)),
    (torch.float16, Heads(4, 1, 32)),
    (torch.float32, Heads(2, 1, 48)),
    (torch.int8, Heads(2, 2, 64)),
    (torch.int8, Heads(3, 1, 20)),
]


class Sequence:
    """Its slots are scattered. Some keys, values and queries are outliers, which integers cannot hold."""

    def __init__(self, variant, dtype, heads):
        torch.manual_seed(0)
        self.variant, self.dtype, self.heads = variant, dtype, heads
        self.slots = torch.randperm(TOKENS).int().numpy()
        self.queries = 2 * torch.randn(TOKENS, heads.query, heads.dim)
        self.queries[::37, 0] *= 300
        self.sinks = torch.linspace(0, 6, heads.query)
        self.pool = torch.randn(2, heads.key_value, TOKENS, heads.dim)
        self.pool[0, :, self.slots[300], 1] = self.pool[1, :, self.slots[700], 2] = 5000
        self.scales = None
        if dtype == torch.int8:
            self.dtype, self.scales = torch.bfloat16, ChannelScales(*0.5 + torch.rand(2, *heads[1:]))
            self.pool = torch.stack(list(map(encode_int8, self.pool, self.scales)))
        self.pool = self.pool.to(dtype)

    def attend(self, positions, reads, threads=1, kernels=None):
        kernels = kernels or CpuKernels(self.dtype, threads, self.variant)
        plan = kernels.plan_attention(reads, len(positions), self.heads)
        return kernels.attend(self.queries[list(positions)], *self.pool, plan, None, self.sinks, self.scales)

    def chunk(self, start, end, window=None, **options):
        first = max(0, start + 1 - (window or TOKENS))
        reads = [Read(0, end - start, self.slots[first:end], True, window, first)]
        return self.attend(range(start, end), reads, **options)


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture(params=VARIANTS)
def sequence(request, case):
    return Sequence(request.param, *case)


@pytest.mark.parametrize("window", [None, 50, BLOCK, 450])
def test_chunks_of_any_size_on_any_threads(sequence, window):
    whole, dice = sequence.chunk(0, TOKENS, window), Random(window or 0)
    exact = sequence.chunk(TOKENS - 100, TOKENS, window, kernels=ReferenceKernels(sequence.dtype))
    assert ((whole[-100:] - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.01
    ends = [0]
    while ends[-1] < TOKENS:
        ends.append(min(TOKENS, ends[-1] + dice.choice([1, 1, 1, 2, 3, 5, 9, 30, 140])))
    on_the_edges = [(edge + shift, edge + shift + 1) for edge in (BLOCK, 4 * BLOCK) for shift in (-2, -1, 0)]
    for start, end in [*pairwise(ends), *on_the_edges]:
        found = sequence.chunk(start, end, window, threads=dice.choice([1, 2, 3, 7]))
        assert torch.equal(found, whole[start:end]), (start, end)


def test_nested_shared_prefixes(sequence):
    whole, dice = sequence.chunk(0, TOKENS), Random(0)
    for users in (2, 3, 5, 9, 40):
        outer, inner = (BLOCK * count for count in sorted(dice.sample(range(1, TOKENS // BLOCK), 2)))
        deep = dice.randint(1, users)
        starts = [inner] * deep + [outer] * (users - deep)
        positions = [dice.randrange(start, TOKENS) for start in starts]
        reads = [
            Read(0, users, sequence.slots[:outer], False),
            Read(0, deep, sequence.slots[outer:inner], False, position=outer),
            *(
                Read(row, 1, sequence.slots[start : position + 1], True, position=start)
                for row, (start, position) in enumerate(zip(starts, positions, strict=True))
            ),
        ]
        assert torch.equal(sequence.attend(positions, reads, dice.randint(1, 5)), whole[positions])


@pytest.mark.parametrize("plane", [0, 1], ids=["key", "value"])
def test_a_broken_token_changes_no_bit_of_the_rows_that_do_not_see_it(sequence, plane):
    window, broken = 200, 530
    clean = sequence.chunk(400, 800, window)
    floats = sequence.pool.view(torch.float32) if sequence.scales else sequence.pool  # int8 ends in its scale
    floats[plane, :, sequence.slots[broken], -1] = torch.nan
    positions = np.arange(400, 800)
    sees_it = torch.from_numpy((broken <= positions) & (positions < broken + window))
    for threads in (1, 5):
        found = sequence.chunk(400, 800, window, threads=threads)
        assert torch.equal(found[~sees_it], clean[~sees_it])
        assert found[sees_it].isnan().any(dim=1).all()
