"""What the kernels promise, seen through whole models in every variant that this processor can run."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.accuracy import OUTLIERS, with_outliers
from tests.models import rig
from tests.models.rig import ModelRig, Piece, random_tokens
from tests.tiny import Oracle, save_tiny
from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels


@pytest.fixture
def load(monkeypatch):
    def loaded(folder, variant, dtype=torch.bfloat16, int8=False):
        monkeypatch.setitem(rig.BACK_ENDS, "cpu", lambda dtype: CpuKernels(dtype, 1, variant))
        return ModelRig(folder, dtype=dtype, quantize="int8" if int8 else None)

    return loaded


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "qwen3_moe",
        "gemma3",
        "lfm2",
        "qwen3_5",
        "gemma4_small",
        "gpt_oss",
        "glm4_moe_lite",
        "nemotron_h",
        "gpt2",
    ],
)
def test_a_nan_spoils_neither_the_prefix_before_it_nor_another_sequence(tmp_path, load, family):
    def break_token_0(weights):
        (table,) = (name for name in weights if re.search(r"(embed_tokens|embeddings|wte)\.weight", name))
        weights[table][0] = torch.nan

    prefix, other = random_tokens(70), random_tokens(20, seed=1)
    oracle = Oracle(save_tiny(family, tmp_path, tie_word_embeddings=False))
    expected = torch.cat([oracle.logprobs(prefix), oracle.logprobs(other)])
    edit_weights(tmp_path, break_token_0)
    pieces = Piece([*prefix, 0, 5, 6]), Piece(other, source=1, target=1, lane=1)
    for variant in VARIANTS:
        for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 0.15)]:
            before, broken, beside = load(tmp_path, variant, dtype).logprobs(*pieces).split([70, 3, 20])
            assert broken.isnan().all()
            assert (torch.cat([before, beside]) - expected).abs().mean() < tolerance


@pytest.mark.parametrize("scale", [8192, 1 / 8192, 3000])
@pytest.mark.parametrize("kind", OUTLIERS)
def test_outlier_channels_leave_the_error_within_twice_that_of_transformers(tmp_path, load, kind, scale):
    tokens = random_tokens(120)
    with_outliers(Oracle(save_tiny("llama", tmp_path)).model, kind, scale).save_pretrained(tmp_path)
    exact = Oracle(tmp_path).logprobs(tokens)
    theirs = (Oracle(tmp_path, torch.bfloat16).logprobs(tokens) - exact).abs()
    for variant in VARIANTS:
        for int8 in (False, True):
            model = load(tmp_path, variant, int8=int8)
            prefilled = model.logprobs(Piece(tokens, end=100))
            decoded = torch.cat([model.logprobs(Piece(tokens, at, at + 1)) for at in range(100, 120)])
            assert (prefilled - exact[:100]).abs().mean() < 2 * theirs[:100].mean(), (variant, int8)
            assert (decoded - exact[100:]).abs().mean() < 2 * theirs[100:].mean(), (variant, int8)


# For each family: two channels that one weight makes 3,000 times larger, and the weights that read them
# as much smaller. Each is the end of a name. A reader comes with the axis of its inputs.
_AFTER_NORM = {"q_proj.weight": 1, "k_proj.weight": 1, "v_proj.weight": 1}
OUTLIER_PATHS = {
    "qwen3_5_moe": ("shared_expert.up_proj.weight", {"shared_expert.down_proj.weight": 1}),
    "gemma4_small": ("input_layernorm.weight", _AFTER_NORM),
    "gpt_oss": ("post_attention_layernorm.weight", {"router.weight": 1, "experts.gate_up_proj": 1}),
    "deepseek_v3": ("kv_a_layernorm.weight", {"kv_b_proj.weight": 1}),
    "granite4": ("mamba.norm.weight", {"mamba.out_proj.weight": 1}),
    "nemotron_h": ("mixer.norm.weight", {"mixer.out_proj.weight": 1}),
}


@pytest.mark.parametrize("family", OUTLIER_PATHS)
def test_outlier_channels_in_the_other_kinds_of_layer(tmp_path, load, family):
    def add_outliers(weights):
        source, readers = OUTLIER_PATHS[family]
        for name, weight in weights.items():
            if name.endswith(source):
                weight[[3, 11]] *= 3000
            for reader, axis in readers.items():
                if name.endswith(reader):
                    weight.movedim(axis, 0)[[3, 11]] /= 3000

    tokens = random_tokens(200)  # past a whole block of keys, which attention takes in integers
    exact = Oracle(save_tiny(family, tmp_path)).logprobs(tokens)
    edit_weights(tmp_path, add_outliers)
    assert (Oracle(tmp_path).logprobs(tokens) - exact).abs().max() < 1e-3
    theirs = (Oracle(tmp_path, torch.bfloat16).logprobs(tokens) - exact).abs()
    for variant in VARIANTS:
        assert (load(tmp_path, variant).logprobs(Piece(tokens)) - exact).abs().mean() < theirs.mean(), variant
