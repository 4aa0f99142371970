"""The CUDA path, as far as it can be checked without a card."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton

from tests.gpu.rig import compile_only, load_model, noting_variants, save_small, varied_steps
from tests.tiny import save_tiny_llama
from trunkline.errors import StartupError
from trunkline.kernels.cuda import attention, elementwise, matmul, sampling
from trunkline.kernels.cuda.backend import CudaKernels
from trunkline.kernels.cuda.planning import divide, roomy_extent
from trunkline.kernels.cuda.tuning import Card
from trunkline.kernels.interface import Read
from trunkline.plan import StateUse
from trunkline.runner.cuda import warming
from trunkline.runner.cuda.copier import LastUsers
from trunkline.runner.cuda.graphs import FixedBatches
from trunkline.runner.cuda.runner import CudaRunner
from trunkline.runner.loading import open_runner
from trunkline.runner.runner import Runner
from trunkline.settings import Settings
from trunkline.sources.folder import FolderSource
from trunkline.sources.shapes import Heads

H100 = Card("H100", 132, hopper=True)
H100_SHARED_BYTES = 227 * 1024


def interpret(modules):
    # In a process of its own, since Triton chooses the interpreter when it is imported.
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *(f"tests/gpu/test_{name}.py" for name in modules.split())],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


def test_kernels_and_tiny_models_under_the_interpreter():
    halves = ["kernels recurrent blocks int8_kv", "runner int8 experts families"]
    with ThreadPoolExecutor(len(halves)) as threads:
        for run in threads.map(interpret, halves):
            assert run.returncode == 0, run.stdout + run.stderr
            assert " passed" in run.stdout


def test_warming_up_compiles_every_kernel_for_sm_90_and_leaves_nothing_to_compile(tmp_path):
    kernels = CudaKernels(torch.bfloat16, torch.device("cpu"), H100)
    kernels.sample = lambda *inputs: CudaKernels.sample(kernels, *inputs).zero_()  # no kernel really ran
    shape = {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 1}
    runner = Runner(load_model(save_tiny_llama(tmp_path, hidden_size=64, **shape), kernels), kernels)
    runner.allocate(64)
    with compile_only(90) as warmed:
        for spans in (*warming.small_steps(), next(warming.long_prefills())):
            runner.launch(spans)
    modules = attention, elementwise, matmul, sampling
    for_other_models = {"widen", "grouped_matmul", "head_matmul", "store_keys"}
    assert {binary.name for binary in warmed.values()} | for_other_models == {
        name
        for module in modules
        for name, kernel in vars(module).items()
        if isinstance(kernel, triton.JITFunction) and (kernel.__doc__ or "").startswith("Grid")
    }
    assert max(binary.metadata.shared for binary in warmed.values()) <= H100_SHARED_BYTES
    with compile_only(90) as used:
        for spans in varied_steps(25):
            runner.launch(spans)
    assert set() < set(used) <= set(warmed)


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [*product(["gemma4_small", "gpt_oss", "deepseek_v3", "nemotron_h"], ["auto"]), ("gemma4_small", "int8")],
)
def test_warming_up_reaches_every_variant_of_a_family(family, kv_cache_dtype, tmp_path):
    kernels = CudaKernels(torch.bfloat16, torch.device("cpu"), H100)
    kernels.sample = lambda logits, filters: torch.zeros(len(logits), dtype=torch.int32)
    runner = Runner(load_model(save_small(family, tmp_path), kernels, kv_cache_dtype=kv_cache_dtype), kernels)
    runner.budget, runner.state_slots = CudaRunner.budget, 17
    runner.allocate(64)

    def launch(steps):
        for spans in steps:
            for slot, span in enumerate(spans if runner.model.state else ()):
                span.state = StateUse(slot)
            runner.launch(spans)

    with noting_variants() as warmed:
        launch([*warming.small_steps(), next(warming.long_prefills())])
        for batch in FixedBatches(runner.model, kernels, 64).batches[:10]:  # as capturing the graphs does
            runner.model.forward(batch)
    with noting_variants() as used:
        launch(varied_steps(12))
    assert set() < used <= warmed


@pytest.mark.parametrize(
    "heads", [Heads(16, 2, 512), Heads(16, 1, 576), Heads(20, 1, 576), Heads(128, 1, 576)], ids=str
)
@pytest.mark.parametrize("users", [1, 32, 512])
def test_decoding_with_the_widest_heads_fits_a_graph(heads, users):
    shapes = CudaKernels(torch.bfloat16, torch.device("cpu"), H100).tile_shapes(heads)
    slots = np.arange(100_000, dtype=np.int32)
    reads = [Read(0, users, slots, causal=False), *(Read(row, 1, slots[:90], True) for row in range(users))]
    assert roomy_extent(users, shapes).holds(divide(reads, users, shapes).extent)


@pytest.mark.parametrize("users", [1, 4, 5, 32, 256])
def test_decoding_on_one_document_fills_the_card_and_fits_a_graph(users):
    shapes = CudaKernels(torch.bfloat16, torch.device("cpu"), H100).tile_shapes(Heads(32, 8, 128))
    slots = np.arange(100_000, dtype=np.int32)
    reads = [Read(0, users, slots, causal=False), *(Read(row, 1, slots[:90], True) for row in range(users))]
    work = divide(reads, users, shapes)
    assert roomy_extent(users, shapes).holds(work.extent)
    assert sum(work.extent.items) * 8 >= H100.processors
    keys_read = sum(items[:, 0].sum() for items in work.items)
    assert keys_read == 100_000 * -(-users // shapes[-1].rows) + 90 * users


@pytest.mark.parametrize("rows", [40, 200, 270, 400, 512])
def test_a_question_on_a_long_document_keeps_most_processors_busy_and_fits_a_graph(rows):
    shapes = CudaKernels(torch.bfloat16, torch.device("cpu"), H100).tile_shapes(Heads(32, 8, 128))
    work = divide([Read(0, rows, np.arange(60_000, dtype=np.int32), causal=True)], rows, shapes)
    assert roomy_extent(rows, shapes).holds(work.extent)
    turns = work.extent.items[-1] * 8 / H100.processors
    assert turns / np.ceil(turns) > 0.75


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_asking_for_a_card_that_is_not_there_is_a_clear_error(tmp_path):
    with pytest.raises(StartupError, match="--device cuda: no CUDA device"):
        open_runner(Settings(model="tiny", device="cuda"), FolderSource(save_tiny_llama(tmp_path)))


def test_a_chunk_waits_only_for_those_that_share_its_slots():
    users = LastUsers(device_slots=8, host_slots=8)
    assert users.succeed(1, np.array([0, 1]), np.array([0, 1])) == set()
    assert users.succeed(2, np.array([2, 3]), np.array([2, 3])) == set()
    assert users.succeed(3, np.array([0, 4]), np.array([4, 5])) == {1}
    assert users.succeed(4, np.array([0, 5]), np.array([6, 3])) == {2, 3}
