"""What the interpreter cannot show: that the kernels compile at real models' sizes, and fit their cards."""

import ast
import gc
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton

from tests.gpu.rig import compile_only
from trunkline.kernels.cuda.backend import CudaKernels
from trunkline.kernels.cuda.experts import StackedExperts
from trunkline.kernels.cuda.matrices import StackedHeads
from trunkline.kernels.cuda.quantization import CudaMatrix, Scales
from trunkline.kernels.cuda.tuning import Card
from trunkline.kernels.interface import (
    SQUARED_RELU,
    Activation,
    ChannelScales,
    DeltaWeights,
    HeadNorms,
    MambaWeights,
    Read,
    Routing,
    StateUpdate,
)
from trunkline.sources.shapes import Heads

# Ampere's kernels must also fit sm_86 and sm_89, which have the least.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
FEW_SPILLED_BYTES = 128  # a thread's registers hold 1,020
pytestmark = pytest.mark.parametrize("capability", SHARED_BYTES, ids="sm_{}".format)


@contextmanager
def compiling(capability, most_spilled_bytes=None):
    """The kernels, and a list that ends with the names of the binaries that their launches compiled."""
    card, names = Card("made up", 132, hopper=capability == 90), []
    with compile_only(capability) as binaries:
        yield CudaKernels(torch.bfloat16, torch.device("cpu"), card), names
    names += sorted(binary.name for binary in binaries.values())
    assert max(binary.metadata.shared for binary in binaries.values()) <= SHARED_BYTES[capability]
    if most_spilled_bytes is not None:
        assert max(map(spilled_bytes, binaries.values())) <= most_spilled_bytes


def spilled_bytes(binary):
    """What each thread keeps in memory for want of registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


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


@pytest.mark.parametrize(
    "heads",
    [Heads(16, 2, 512), Heads(32, 2, 512), Heads(16, 1, 576), Heads(20, 1, 576), Heads(128, 1, 576)],
    ids=str,
)
def test_the_widest_heads(capability, heads):
    """Gemma 4's full attention, and latent attention."""
    if capability == 80 and heads.query > 16:
        pytest.skip("on these cards, larger groups get the same tile")
    with compiling(capability, FEW_SPILLED_BYTES) as (kernels, names):
        keys, values = blank(2, heads.key_value, 9, heads.dim)
        reads = [Read(0, 1, np.zeros(5000, np.int32), True), Read(1, 4, np.zeros(9, np.int32), True)]
        plan, is_latent = kernels.plan_attention(reads, 5, heads), heads.dim == 576
        kernels.attend(blank(5, heads.query * heads.dim), keys, keys if is_latent else values, plan, 0.1)
    assert set(names) == {"attend", "merge"}


def test_int8_keys_and_values(capability):
    """On Hopper the usual heads, which cuDNN serves too. On Ampere a latent, in two tiles."""
    heads = Heads(32, 8, 128) if capability == 90 else Heads(16, 1, 576)
    with compiling(capability, FEW_SPILLED_BYTES) as (kernels, names):
        keys, values = torch.empty(2, heads.key_value, 9, heads.dim + 4, dtype=torch.int8)
        scales, slots = ChannelScales(*torch.empty(2, heads.key_value, heads.dim)), np.zeros(5000, np.int32)
        qkv = blank(1025, (heads.query + 2 * heads.key_value) * heads.dim)
        write_slots = torch.zeros(1025, dtype=torch.int32)
        queries = kernels.rotate_and_store(qkv, None, write_slots, keys, values, None, scales)
        plan = kernels.plan_attention([Read(0, 1, slots, True), Read(1, 1024, slots, True)], 1025, heads)
        kernels.attend(queries, keys, keys if heads.dim == 576 else values, plan, channel_scales=scales)
    assert {"attend", "change_basis", "encode"} <= set(names)
    assert ("gather_decoded" in names) == kernels.uses_cudnn(heads)


def test_sinks(capability):
    with compiling(capability) as (kernels, names):
        reads, (keys, values) = [Read(0, 1, np.zeros(5000, np.int32), True)], blank(2, 8, 9, 64)
        plan = kernels.plan_attention(reads, 1, Heads(64, 8, 64))
        kernels.attend(blank(1, 64, 64), keys, values, plan, None, torch.empty(64))
    assert names == ["attend", "merge"]


def test_what_surrounds_the_widest_heads(capability):
    with compiling(capability, FEW_SPILLED_BYTES) as (kernels, names):
        slots, norm, keys = torch.zeros(70, dtype=torch.int32), torch.empty(512), blank(2, 9, 512)
        norms = HeadNorms(norm, norm, 1e-6, norm)
        kernels.rotate_and_store(blank(70, 20 * 512), torch.empty(70, 512), slots, keys, keys, norms)
        kernels.rotate(blank(70, 20 * 256), torch.empty(70, 64), 256)
        kernels.store_keys(blank(70, 576), slots, blank(1, 9, 576))
        kernels.linear_by_head(blank(70, 20 * 256), StackedHeads(CudaMatrix(blank(20 * 512, 192)), 20), True)
        kernels.linear_by_head(blank(1, 20 * 576), StackedHeads(int8_matrix(20 * 256, 512), 20), False)
    assert names == ["head_matmul", "head_matmul", "rotate_and_store", "rotate_and_store", "store_keys"]


def test_mamba_in_steps_of_any_size(capability):
    with compiling(capability, FEW_SPILLED_BYTES) as (kernels, names):
        weights = MambaWeights(*torch.empty(3, 64), torch.empty(4096), 1e-5)
        for lengths in ([1], [1, 40], [16, 3, 1, 100]):
            updates = [StateUpdate(sum(lengths[:at]), rows, 5, at, at) for at, rows in enumerate(lengths)]
            plan, rows = kernels.plan_state_updates(updates), sum(lengths)
            taps, tails, states = torch.empty(4, 6144), torch.empty(4, 3, 6144), torch.empty(4, 64, 128, 64)
            xbc = kernels.convolve(blank(rows, 6144), taps, tails, plan, False, taps[0])
            kernels.mamba_scan(xbc, blank(rows, 64), blank(rows, 4096), weights, states, plan)
    assert names == ["convolve", "finish", "scan", "step"]


def test_experts_with_biases_or_without_gates_and_grouped_routing(capability):
    with compiling(capability) as (kernels, names):
        clamped, biases = (
            Activation("clamped_silu", 1.702, 7.0),
            (torch.empty(2 * 5760), torch.empty(2 * 2880)),
        )
        experts = StackedExperts(
            CudaMatrix(blank(2 * 5760, 2880)), int8_matrix(2 * 2880, 2880), clamped, *biases
        )
        kernels.mix_experts(blank(1, 2880), blank(1, 2), experts, Routing(2, True))
        experts = StackedExperts(int8_matrix(256 * 64, 2688), CudaMatrix(blank(256 * 2688, 64)), SQUARED_RELU)
        kernels.mix_experts(
            blank(1, 2688), blank(1, 256), experts, Routing(8, True, *torch.empty(2, 256), 8, 4)
        )
        kernels.activate(blank(1, 3712), SQUARED_RELU)
    assert names == ["activate", *["choose"] * 2, *["combine"] * 2, *["grouped_matmul"] * 4]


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
            kernels.mix_experts(blank(rows, 2048), blank(rows, 128), experts, Routing(8, True))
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
