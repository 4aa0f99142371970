"""What the kernels promise, seen through whole models in every variant that this processor can run."""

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


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3", "lfm2", "qwen3_5", "gpt2"])
def test_a_nan_spoils_neither_the_prefix_before_it_nor_another_sequence(tmp_path, load, family):
    def break_token_0(weights):
        next(weight for name, weight in weights.items() if "embed_tokens" in name or "wte" in name)[0] = (
            torch.nan
        )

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
