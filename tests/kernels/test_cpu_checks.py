"""Operands that would make the C++ kernels leave their memory are refused."""

import numpy as np
import pytest
import torch

from tests.kernels.rig import TensorWeights
from trunkline.kernels.cpu.backend import CpuKernels
from trunkline.kernels.interface import Read, StateUpdate
from trunkline.sources.shapes import Heads


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def pool(dtype=torch.float32):
    return torch.zeros(2, 1, 5, 8, dtype=dtype)


def attend(kernels, slots, rows=1, heads=(2, 1, 8)):
    plan = kernels.plan_attention([Read(0, 1, np.array(slots, np.int32), causal=True)], 1, Heads(*heads))
    return kernels.attend(torch.zeros(rows, 2, 8), *pool(), plan)


def plan_two_reads(kernels, shared, position):
    slots = np.zeros(shared, np.int32)
    reads = [Read(0, 1, slots, causal=False), Read(0, 1, slots, causal=True, position=position)]
    return kernels.plan_attention(reads, 1, Heads(2, 1, 8))


def convolve(kernels, update):
    plan = kernels.plan_state_updates([update])
    return kernels.convolve(torch.zeros(2, 8), torch.zeros(3, 8), torch.zeros(4, 2, 8), plan, False)


def linear(kernels, x):
    return kernels.linear(x, kernels.pack(torch.ones(4, 8)))


def store(kernels, slot, keys, values):
    return kernels.rotate_and_store(torch.zeros(1, 32), None, ints(slot), keys, values)


MISTAKES = {
    "narrow rows": lambda k: linear(k, torch.zeros(2, 7)),
    "16-bit rows": lambda k: linear(k, torch.zeros(2, 8).half()),
    "strided rows": lambda k: linear(k, torch.zeros(8, 2).T),
    "unequal gate and up": lambda k: k.pack_gated(torch.ones(4, 8), torch.ones(5, 8)),
    "a token past the vocabulary": lambda k: k.embed(k.pack(torch.ones(4, 8)), ints(4)),
    "a negative token": lambda k: k.embed(k.pack(torch.ones(4, 8)), ints(-1)),
    "64-bit tokens": lambda k: k.embed(k.pack(torch.ones(4, 8)), ints(1).long()),
    "a short update": lambda k: k.rms_norm(torch.zeros(3, 8), torch.zeros(2, 8), torch.ones(8), 0.1),
    "a missing row": lambda k: k.select_rows(torch.zeros(3, 8), ints(3)),
    "a write past the pool": lambda k: store(k, 5, *pool()),
    "values of another dtype": lambda k: store(k, 4, pool()[0], pool(torch.float16)[1]),
    "a read past the pool": lambda k: attend(k, [0, 5]),
    "a read before the pool": lambda k: attend(k, [-1, 0]),
    "a plan for fewer rows": lambda k: attend(k, [0], rows=2),
    "a plan for other heads": lambda k: attend(k, [0], heads=(2, 2, 8)),
    "reads that meet inside a block": lambda k: plan_two_reads(k, 200, 200),
    "reads that overlap": lambda k: plan_two_reads(k, 128, 0),
    "a missing state": lambda k: convolve(k, StateUpdate(0, 2, 3, 0, 4)),
    "an update past the rows": lambda k: convolve(k, StateUpdate(1, 2, 3, 0, 0)),
    "a copy past the pool": lambda k: k.gather_slots(pool()[0], ints(5), torch.zeros(1, 1, 8)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_an_error(mistake):
    with pytest.raises(
        ValueError, match=r"kernel|outside|out of range|not in the step|other rows|stacked|meet"
    ):
        MISTAKES[mistake](TensorWeights(CpuKernels(torch.float32, 1)))


def test_the_last_slots_are_in_range():
    kernels = CpuKernels(torch.float32, 1)
    assert store(kernels, 4, *pool()).shape == (1, 2, 8)
    assert attend(kernels, [0, 4]).shape == (1, 16)
    assert convolve(kernels, StateUpdate(0, 2, 3, 3, 3)).shape == (2, 8)
