"""What the interpreter cannot show: that the kernels compile at real models' sizes, and fit their cards."""

import ast
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.rig import compile_only
from trunkline.kernels.cuda.backend import CudaKernels
from trunkline.kernels.cuda.experts import StackedExperts
from trunkline.kernels.cuda.quantization import CudaMatrix, Scales
from trunkline.kernels.cuda.tuning import Card
from trunkline.kernels.interface import DeltaWeights, HeadNorms, Read, StateUpdate
from trunkline.sources.shapes import Heads

# Ampere's kernels must also fit sm_86 and sm_89, which have the least.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
pytestmark = pytest.mark.parametrize("capability", SHARED_BYTES, ids="sm_{}".format)


@contextmanager
def compiling(capability):
    """The kernels, and a list that ends with the names of the binaries that their launches compiled."""
    card, names = Card("made up", 132, hopper=capability == 90), []
    with compile_only(capability) as binaries:
        yield CudaKernels(torch.bfloat16, torch.device("cpu"), card), names
    names += sorted(binary.name for binary in binaries.values())
    assert max(binary.metadata.shared for binary in binaries.values()) <= SHARED_BYTES[capability]


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def int8_matrix(outputs, inputs):
    scales = Scales(torch.empty(outputs), blank(outputs, inputs // 64), blank(1, inputs))
    return CudaMatrix(torch.empty(outputs, inputs, dtype=torch.int8), scales)


def test_int8_matmuls(capability):
    with compiling(capability) as (kernels, names):
        for rows in (1, 2, 16, 64, 65, 200):
            kernels.linear(blank(rows, 1024), int8_matrix(4096, 1024))
        kernels.gated_linear(blank(9, 1024), int8_matrix(28672, 1024), gelu=True)
        kernels.embed(int8_matrix(99, 1024), torch.zeros(3, dtype=torch.int32))
    assert names == [*["few_row_matmul"] * 3, "one_row_matmul", "widen"]


def test_windows_on_wide_heads_with_norms_and_partial_rotation(capability):
    with compiling(capability) as (kernels, names):
        keys, slots = blank(2, 9, 256), np.zeros(5000, np.int32)
        norms, write_slots = HeadNorms(*torch.empty(2, 256), 1e-6), torch.zeros(41, dtype=torch.int32)
        queries = kernels.rotate_and_store(
            blank(41, 12 * 256), torch.empty(41, 64), write_slots, keys, keys, norms
        )
        reads = [Read(0, 1, slots, True, 1024), Read(1, 40, slots, True, 1024)]
        kernels.attend(queries, keys, keys, kernels.plan_attention(reads, 41, Heads(8, 2, 256)), 0.1)
    assert names == ["attend", "attend", "merge", "rotate_and_store"]


def test_carried_state_in_steps_of_any_size(capability):
    with compiling(capability) as (kernels, names):
        weights = DeltaWeights(*torch.empty(2, 32), torch.empty(128), 1e-6)
        for lengths in ([1], [1, 40], [16, 3, 1, 100]):
            updates = [StateUpdate(sum(lengths[:at]), rows, 5, at, at) for at, rows in enumerate(lengths)]
            plan, rows = kernels.plan_state_updates(updates), sum(lengths)
            kernels.convolve(blank(rows, 3 * 1024), torch.empty(3, 1024), torch.empty(4, 2, 1024), plan, True)
            qkv = kernels.convolve(
                blank(rows, 8192), torch.empty(4, 8192), torch.empty(4, 3, 8192), plan, False
            )
            kernels.delta_rule(
                qkv, blank(rows, 64), blank(rows, 4096), weights, torch.empty(4, 32, 128, 128), plan
            )
    assert names == ["convolve", "convolve", "finish", "prepare", "scan", "step"]


def test_experts_in_steps_of_any_size(capability):
    with compiling(capability) as (kernels, names):
        experts = StackedExperts(int8_matrix(128 * 2 * 768, 2048), CudaMatrix(blank(128 * 2048, 768)))
        for rows in (1, 4, 5, 16, 64, 65, 2048):
            kernels.mix_experts(blank(rows, 2048), blank(rows, 128), experts, 8, True)
    assert names == ["choose", "combine", "group", "group", *["grouped_matmul"] * 6]


def test_threads_can_parse_kernels_while_the_collector_lets_others_run(capability):
    def parse_at(depth):
        return parse_at(depth - 1) if depth else ast.parse("f(x + 1)\n" * 2000)

    def let_others_run(phase, details):  # as any finalizer may
        time.sleep(0)

    gc.callbacks.append(let_others_run)
    try:
        with compile_only(capability), ThreadPoolExecutor(2) as threads:
            assert [len(tree.body) for tree in threads.map(parse_at, range(4))] == [2000] * 4
    finally:
        gc.callbacks.remove(let_others_run)
