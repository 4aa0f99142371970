"""Weights in GGUF's types, which a GPU decodes as it loads them, against the `gguf` package's reading."""

from array import array

import numpy as np
import pytest
import torch

from tests.gguf_files import TinyGguf
from tests.gpu.rig import (
    DEVICE,
    DTYPES,
    assert_near,
    card_only,
    cuda_kernels,
    load_model,
    needs_triton,
    noise,
    span,
    unpacked,
    widen_interpreted_tiles,
)
from tests.kernels.reference import ReferenceKernels
from tests.kernels.rig import TensorWeights
from tests.kernels.stored_blocks import dequantized, random_blocks, relative_error
from tests.models.rig import random_tokens
from trunkline.errors import StartupError
from trunkline.kernels import formats
from trunkline.kernels.formats import ExpertParts
from trunkline.kernels.interface import SILU, Routing
from trunkline.models.layers.projection import Projection
from trunkline.plan import StateUse
from trunkline.runner.runner import Runner
from trunkline.sources.gguf.types import BLOCK_SIZES

pytestmark = needs_triton
REFERENCE = TensorWeights(ReferenceKernels(torch.float32, DEVICE))


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def kernels(request, monkeypatch):
    monkeypatch.setattr(formats, "_SLICE_WEIGHTS", 1024)
    torch.manual_seed(0)
    return cuda_kernels(request.param)


def values(part):
    return dequantized(part).to(DEVICE)


@pytest.mark.parametrize("format", BLOCK_SIZES)
def test_every_type_gives_its_rows_back(kernels, format):
    part, tokens = random_blocks(format, 9, 256), np.array([8, 0, 5, 8], np.int32)
    found = kernels.embed(kernels.pack([part]), kernels.upload(tokens))
    assert torch.equal(found, values(part)[tokens].to(kernels.dtype))


@pytest.mark.parametrize("up_format", ["Q4_K", "IQ3_S"])
def test_a_gate_and_an_up_projection_of_one_type_or_two(kernels, up_format):
    gate, up = random_blocks("Q4_K", 24, 256), random_blocks(up_format, 24, 256, seed=1)
    x = noise(kernels, 3, 256) / 2
    expected = REFERENCE.gated_linear(x, REFERENCE.pack_gated(values(gate), values(up)))
    assert_near(Projection(kernels, [gate, up], activation=SILU)(x), expected)


def test_int8_takes_a_byte_a_weight(kernels):
    part, x = random_blocks("Q6_K", 24, 256)._replace(quantize="int8"), noise(kernels, 3, 256)
    matrix = kernels.pack([part])
    assert matrix.values.dtype == torch.int8
    assert relative_error(unpacked(matrix)[0], values(part)) < 0.01
    assert relative_error(kernels.linear(x, matrix), REFERENCE.linear(x, values(part))) < 0.02


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_experts_three_parts_may_each_have_another_type(kernels, quantize):
    shapes = {"IQ2_S": (32, 256), "MXFP4": (32, 256), "Q5_1": (256, 32)}
    experts = [
        ExpertParts(
            *(random_blocks(name, *shapes[name], seed)._replace(quantize=quantize) for name in shapes)
        )
        for seed in range(3)
    ]
    theirs = REFERENCE.pack_experts(
        *([values(part) for part in parts] for parts in zip(*experts, strict=True))
    )
    x, logits = noise(kernels, 2, 256), noise(kernels, 2, 3)
    found = kernels.mix_experts(x, logits, kernels.pack_experts(experts), Routing(2, True))
    expected = REFERENCE.mix_experts(x, logits, theirs, Routing(2, True))
    assert relative_error(found, expected) < (0.03 if quantize or kernels.dtype == torch.bfloat16 else 0.003)


@pytest.mark.parametrize(
    ("family", "quantize", "tolerance"),
    [("qwen3_5", "off", 1e-3), card_only("qwen3_moe", "off", 1e-3), ("llama", "int8", 0.1)],
)
def test_a_whole_file_of_mixed_types(family, quantize, tolerance, tmp_path, monkeypatch):
    widen_interpreted_tiles(monkeypatch)
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    if family == "qwen3_5":
        sizes |= {"num_hidden_layers": 2, "full_attention_interval": 2}
    file = TinyGguf(family, ["Q4_0", "Q8_0", "IQ4_NL", "Q5_1", "F16"], **sizes)
    kernels, tokens = cuda_kernels(torch.float32), random_tokens(6)
    runner = Runner(load_model(file.save(tmp_path / "model.gguf"), kernels, quantize), kernels)
    runner.upload = kernels.upload
    runner.allocate(64)
    prompt = span(tokens[:-1], range(5))
    prompt.state, prompt.score_targets = StateUse(0), array("i", tokens[1:])
    found = [score.logprob for score in runner.launch([prompt]).result().span_scores[0]]
    assert found == pytest.approx(file.oracle.scores(tokens[:1], tokens[1:]), abs=tolerance)
    assert (runner.model._embedding.values.dtype == torch.int8) == (quantize == "int8")


def test_int4_is_refused(tmp_path):
    with pytest.raises(StartupError, match="use --quantize int8"):
        load_model(TinyGguf().save(tmp_path / "model.gguf"), cuda_kernels(torch.float16), "int4")
