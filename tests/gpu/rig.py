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
from tests.tiny import save_tiny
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

# The interpreter's time goes with layers, heads and experts. These still hold one layer of each kind.
_SMALL = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1}
_DELTA = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2}
_TWO_TYPES = ["sliding_attention", "full_attention"]
_OVERRIDES = {
    "gemma3": {"sliding_window_pattern": 2},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA | {"num_experts": 4},
    "gemma4_small": {"num_hidden_layers": 4, "layer_types": _TWO_TYPES * 2, "num_kv_shared_layers": 2},
    "gemma4_moe": {"layer_types": _TWO_TYPES, "num_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1, "n_routed_experts": 6, "n_group": 3},
    "glm4_moe_lite": _LATENT | {"n_routed_experts": 4},
    "granite4": {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "nemotron_h": {"num_hidden_layers": None, "hybrid_override_pattern": "M*E", "n_routed_experts": 4},
    "gpt2": {"num_attention_heads": 1, "num_key_value_heads": None},
}

needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a CUDA device")
needs_triton = pytest.mark.skipif(
    not (HAS_CARD or INTERPRETED), reason="needs a CUDA device, or is run by tests/kernels/test_cuda.py"
)


def card_only(*values):
    """A case that adds too little to the others to be worth the interpreter's time."""
    return pytest.param(*values, marks=needs_card)


def _mend_interpreter():
    """Triton 3.6's turns a loop bound into an integer in a way that NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _hasten_interpreter():
    """It patches the whole language again at every call within a kernel, which is much of its time."""
    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once_for_each_module(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()  # the last launch undid its patches
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once_for_each_module, launch_afresh


if INTERPRETED:
    _mend_interpreter()
    _hasten_interpreter()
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


def _made_up_driver(capability, device):
    """Triton keeps each `device`'s binaries apart."""
    return SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )


def _skip_cudnn(queries, keys, values, scale):
    return queries.contiguous(), torch.empty(queries.shape[1], len(queries))


@contextmanager
def noting_variants():
    """Launches neither compile nor run. Gives the set of the variants that they would have compiled."""
    variants = set()

    def note(*, key, fn, **details):
        variants.add((fn.module, fn.name, str(key)))
        return True  # in place of compiling

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", _made_up_driver(90, "nothing compiled"))
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
        patch.setattr(dense, "attend", _skip_cudnn)
        yield variants


@contextmanager
def compile_only(capability):
    """Launches compile for that kind of card and stop there. Gives a dict that ends with binaries by hash."""
    launched, binaries, driver = [], {}, _made_up_driver(capability, f"sm_{capability}")
    run, parse, parsing = triton.JITFunction.run, ast.parse, threading.RLock()

    def parse_in_turn(*args, **options):
        """Early releases of Python 3.11 share one depth counter among threads that build syntax trees."""
        with parsing:
            return parse(*args, **options)

    def compile_kernel(self, *args, grid, warmup, **options):
        launched.append(run(self, *args, grid=grid, warmup=True, **options))

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(ast, "parse", parse_in_turn)
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.JITFunction, "run", compile_kernel)
        patch.setattr(dense, "attend", _skip_cudnn)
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


def save_small(family, folder):
    return save_tiny(family, folder, **_SMALL | _OVERRIDES.get(family, {}))


def load_model(path, kernels, quantize="off", **options):
    source, settings = open_source(str(path)), Settings(model=str(path), quantize=quantize, **options)
    return loading.load_model(settings, source, loading.read_model_config(source), kernels)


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
