"""What `--quantize` and widening make of each weight, and that the model then computes with those values."""

import pytest
import torch

from tests.engine.rig import Rig
from tests.gguf_files import WIDE, TinyGguf
from tests.kernels.reference import ReferenceKernels
from tests.kernels.stored_blocks import dequantized, random_blocks
from tests.models.rig import ModelRig, Piece, assert_close, random_tokens
from tests.server.support import Server
from tests.speculation.heads import PlainHead
from tests.tiny import Oracle, save_tiny, save_tiny_llama, tiny_config
from trunkline.errors import StartupError
from trunkline.kernels.formats import StoredPart
from trunkline.kernels.quantizing import quantized
from trunkline.models.loader import LayerLoader
from trunkline.models.weights import DummyWeights
from trunkline.runner.loading import layer_loader
from trunkline.settings import Settings
from trunkline.sources.config import read_config

QUERIES = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def loader(tmp_path):
    def make(quantize, *, dtype=torch.bfloat16, on_gpu=False, tied=False):
        tiny_config("llama", tie_word_embeddings=tied).save_pretrained(tmp_path)
        kernels, config = ReferenceKernels(dtype), read_config(tmp_path, ["llama"])
        kernels.keeps_blocks = not on_gpu
        settings = Settings(model="tiny", quantize=quantize)
        return layer_loader(settings, config, DummyWeights(kernels.device), kernels)

    return make


@pytest.mark.parametrize(
    ("name", "tied", "formats"),
    [
        (QUERIES, False, ["Q4_K", "Q5_0", "bfloat16"]),
        ("model.layers.0.self_attn.v_proj", False, ["Q6_K", "Q8_0", "bfloat16"]),
        ("model.layers.0.mlp.experts.3.down_proj", False, ["Q5_K", "Q5_0", "bfloat16"]),
        ("lm_head", False, ["Q6_K", "Q8_0", "bfloat16"]),
        ("model.embed_tokens", True, ["Q6_K", "Q8_0", "bfloat16"]),
        ("model.embed_tokens", False, ["Q4_K", "Q5_0", "bfloat16"]),
    ],
)
def test_int4_chooses_a_type_by_role_and_width(loader, name, tied, formats):
    load = loader("int4", tied=tied)
    parts = [load.part(name, 4, inputs) for inputs in (512, 96, 48)]
    assert [(part.format, part.quantize) for part in parts] == [(format, None) for format in formats]
    assert load.part(name, 4, 512, exact=True).format == "bfloat16"


@pytest.mark.parametrize("quantize", ["off", "int8", "int4"])
def test_quantized_weights_are_left_as_they_are(loader, quantize):
    part, load = random_blocks("Q8_0", 4, 256), loader(quantize)
    assert load.prepare(QUERIES, part) is part
    assert not load.widened_bytes


def test_widening_is_counted_and_is_exact_in_float32(loader):
    part, load = random_blocks("IQ3_S", 4, 256), loader("int8")
    assert [load.prepare(QUERIES, part)[1:3] for _ in range(2)] == [("Q4_K", None)] * 2
    assert load.widened_bytes == {("IQ3_S", "Q4_K"): 2 * 4 * (144 - 110)}
    in_float32 = loader("off", dtype=torch.float32).prepare(QUERIES, part)
    for exact in (load.prepare(QUERIES, part, exact=True), in_float32):
        assert torch.equal(exact.decode(), dequantized(part))


def test_the_server_says_once_what_it_widened(tmp_path):
    file = TinyGguf("llama", ["TQ2_0", "Q4_K", "IQ2_S"], **WIDE)
    growth = {"TQ2_0": 84 / 66 - 1, "IQ2_S": 210 / 82 - 1}
    added = sum(array.nbytes * growth.get(kind.name, 0) for array, kind in file.tensors.values()) / 2**20
    with Server(file.save(tmp_path / "model.gguf"), "--dtype", "bfloat16", "--cache-tokens", 512) as server:
        assert server.log().count(f"(IQ2_S to Q6_K, TQ2_0 to Q2_K) added {added:.1f} MiB") == 1


def test_a_gpu_widens_nothing_applies_int8_to_every_type_and_refuses_int4(loader):
    part = random_blocks("IQ3_S", 4, 256)
    assert loader("off", on_gpu=True).prepare(QUERIES, part) is part
    assert loader("int8", on_gpu=True).prepare(QUERIES, part)[1:3] == ("IQ3_S", "int8")
    with pytest.raises(StartupError, match=r"int4 would save no memory on a GPU; use --quantize int8"):
        loader("int4", on_gpu=True)


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "qwen3_moe", "gemma3", "lfm2", "qwen3_5", "qwen3_5_moe", "gpt2"]
)
def test_int4_computes_what_transformers_does_with_the_rounded_weights(family, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 4, "initializer_range": 0.05}
    folder = save_tiny(family, tmp_path, **sizes | ({"moe_intermediate_size": 64} if "moe" in family else {}))
    prepare, formats = LayerLoader.prepare, {}

    def watch(self, name, part, **options):
        prepared = prepare(self, name, part, **options)
        if prepared.is_quantized:
            formats[name] = prepared.format
        return prepared

    monkeypatch.setattr(LayerLoader, "prepare", watch)
    tokens, oracle = random_tokens(12), Oracle(folder)
    found = ModelRig(folder, quantize="int4").logprobs(Piece(tokens))
    assert {"Q4_K", "Q6_K"} <= set(formats.values())
    assert not any(name.endswith((".gate", "in_proj_a", "in_proj_b")) for name in formats)

    if family == "gpt2":  # the generic family rounds a tied head, and leaves the embedding to transformers
        oracle.model.lm_head.weight = torch.nn.Parameter(oracle.model.lm_head.weight.clone())
    for name, format in formats.items():
        weight = weight_of(oracle.model, name)
        weight.copy_(dequantized(quantized(StoredPart.of(weight), format)))
    assert_close(found, oracle.logprobs(tokens))


@pytest.mark.parametrize(
    "family", ["gemma4_small", "gemma4_moe", "gpt_oss", "glm4_moe_lite", "granite4", "nemotron_h"]
)
def test_int8_errs_about_as_much_as_transformers_bfloat16_and_int4_more(tiny, family):
    (folder, oracle), tokens = tiny(family), random_tokens(100)
    answers = [ModelRig(folder, quantize=each).logprobs(Piece(tokens)) for each in ("int8", "int4")]
    answers.append(Oracle(folder, torch.bfloat16).logprobs(tokens))
    int8, int4, theirs = ((answer - oracle.logprobs(tokens)).abs().median() for answer in answers)
    assert theirs / 10 < int8 < 2.5 * theirs
    assert int8 < int4 < 25 * theirs


def test_drafters_are_rounded_too(tmp_path):
    folder, prompt = save_tiny_llama(tmp_path / "model", num_hidden_layers=6), random_tokens(20)
    head = PlainHead(Oracle(folder).model).save(tmp_path / "head")
    expected = Rig(folder, quantize="int4").ask(prompt, 13).output
    assert expected != Rig(folder).ask(prompt, 13).output

    def ask(method, drafter):
        options = {"speculate": method, "draft_model": str(drafter), "draft_steps": 3}
        return Rig(folder, quantize="int4", **options).ask(prompt, 13)

    by_model, by_head = ask("draft", folder), ask("eagle3", head)
    assert by_model.speculation.acceptance_length == 4  # rounded alike, so every draft is right
    assert by_model.output == by_head.output == expected


def weight_of(model, name):
    """A view, as [outputs, inputs]."""
    if ".experts." in name:
        experts, index, part = name.rsplit(".", 2)
        experts = model.get_submodule(experts)
        gate, up = experts.gate_up_proj.data[int(index)].chunk(2)
        return {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data[int(index)]}[part]
    module = model.get_submodule(name)
    return module.weight.data.T if type(module).__name__ == "Conv1D" else module.weight.data
