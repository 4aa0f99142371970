"""Where these tests run: on a card, or, for those that need no streams, under TRITON_INTERPRET=1."""

import ast
import os
import random
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from tests.kernels.rig import TensorWeights
from trunkline.kernels.cuda import dense, tuning
from trunkline.kernels.cuda.backend import CudaKernels
from trunkline.kernels.cuda.tuning import Card
from trunkline.plan import SampleRequest, Span
from trunkline.records import Sampling
from trunkline.runner import loading
from trunkline.settings import Settings
from trunkline.sources.opening import open_source

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_CARD = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda" if HAS_CARD else "cpu")
# The interpreter's tl.dot is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * HAS_CARD
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a CUDA device")
needs_triton = pytest.mark.skipif(
    not (HAS_CARD or INTERPRETED), reason="needs a CUDA device, or is run by tests/kernels/test_cuda.py"
)


def _mend_interpreter():
    """Triton 3.6's turns a loop bound into an integer in a way that NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index


if INTERPRETED:
    _mend_interpreter()
    # Outside its debug mode, it would work out these checks and then ignore them.
    _builder = interpreter.interpreter_builder
    _builder.options = replace(_builder.options, sanitize_overflow=False)


def cuda_kernels(dtype):
    if HAS_CARD:
        return CudaKernels(dtype, DEVICE, Card.of(DEVICE))
    kernels = CudaKernels(dtype, DEVICE, Card("interpreter", 6, hopper=True))
    kernels._chained = {"CHAINED": False}  # the interpreter runs no inline assembly
    return kernels


def widen_interpreted_tiles(monkeypatch):
    """For whole models. The interpreter's time goes with the number of programs, and a lone row has most."""
    tuned = tuning.matmul_tile

    def wider(*arguments):
        tile = tuned(*arguments)
        return tile and tile._replace(outputs=max(tile.outputs, 128))

    if INTERPRETED:
        monkeypatch.setattr(tuning, "matmul_tile", wider)


@contextmanager
def compile_only(capability):
    """Launches compile for that kind of card and stop there. Gives a dict that ends with binaries by hash."""
    launched, binaries = [], {}
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run, parse, parsing = triton.JITFunction.run, ast.parse, threading.RLock()

    def parse_in_turn(*args, **options):
        """Early releases of Python 3.11 share one depth counter among threads that build syntax trees."""
        with parsing:
            return parse(*args, **options)

    def compile_kernel(self, *args, grid, warmup, **options):
        launched.append(run(self, *args, grid=grid, warmup=True, **options))

    def attend_densely(queries, keys, values, scale):
        return queries.contiguous(), torch.empty(queries.shape[1], len(queries))

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(ast, "parse", parse_in_turn)
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.JITFunction, "run", compile_kernel)
        patch.setattr(dense, "attend", attend_densely)
        with triton.AsyncCompileMode(threads):
            yield binaries
    for kernel in launched:
        binary = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
        binaries[binary.hash] = binary


def noise(kernels, *shape):
    return torch.randn(shape, device=DEVICE).to(kernels.dtype)


def assert_near(found, expected, at_least=0):
    tolerance = max(at_least, TOLERANCE[found.dtype])
    torch.testing.assert_close(
        found.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def unpacked(matrix):
    """What an int8 matrix stands for, as [experts or 1, outputs, inputs]."""
    rows, groups, channels = (scales.float() for scales in matrix.scales)
    weights = matrix.values * rows[:, None] * groups.repeat_interleave(64, dim=1)[:, : channels.shape[1]]
    weights = weights.unflatten(0, (len(channels), -1)) * channels[:, None]
    return weights + torch.outer(*matrix.mean) if matrix.mean else weights


def round_llama(model):
    """Gives transformers' model the weights that int8 stands for. Joined projections are rounded together."""
    joined = [[model.embed_tokens]]
    for layer in model.layers:
        mixer, mlp = layer.self_attn, layer.mlp
        joined += [[mixer.q_proj, mixer.k_proj, mixer.v_proj], [mixer.o_proj]]
        joined += [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
    kernels = TensorWeights(cuda_kernels(torch.float32), int8=True)
    for modules in joined:
        weights = [module.weight.data for module in modules]
        rounded = unpacked(kernels.pack(torch.cat(weights)))[0]
        for weight, part in zip(weights, rounded.split([len(weight) for weight in weights]), strict=True):
            weight.copy_(part)


def load_model(path, kernels, quantize="off"):
    source = open_source(str(path))
    return loading.load_model(
        Settings(model=str(path), quantize=quantize), source, loading.read_model_config(source), kernels
    )


def span(tokens, slots, start=0, samples=()):
    """Runs tokens[start:]."""
    return Span(np.array(slots, np.int32), start, array("i", tokens[start:]), start, list(samples))


def varied_steps(count):
    """Steps of many sizes, with every kind of output. They use slots 0 to 63."""
    rng = random.Random(0)
    samplings = [
        Sampling(1, temperature=0),
        Sampling(1, top_k=5, top_p=0.9, logprobs=3),
        Sampling(1, repetition_penalty=1.2, frequency_penalty=0.1, logit_bias={3: 1.0}),
    ]
    for _ in range(count):
        spans = []
        for _ in range(rng.choice([1, 1, 2, 3, 17])):
            start, rows = rng.choice([0, 1, 16, 777, 4099]), rng.choice([1, 1, 1, 2, 16, 33, 1025])
            chosen = rng.choices(samplings, k=rng.choice([0, 1, 1, 2]))
            samples = [
                SampleRequest(how, 0.5, array("i", [1, 2]) if how.penalized else None, 1) for how in chosen
            ]
            spans.append(span([1] * (start + rows), np.arange(start + rows) % 64, start, samples))
            if rng.random() < 0.2:
                spans[-1].score_targets = spans[-1].tokens[:70]
        yield spans
