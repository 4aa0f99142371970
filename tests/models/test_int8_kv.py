"""Whole models with int8 keys and values, against transformers."""

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.tiny import FAMILIES, Oracle, save_tiny
from trunkline.errors import StartupError
from trunkline.tiers.finite import FiniteCheck

PROMPT = random_tokens(150, 0)
TYPICAL_ERROR = 0.03  # in a log-probability. These random models are far more sensitive than trained ones.


def int8_rig(folder, **options):
    return Rig(folder, **{"kv_cache_dtype": "int8", "threads": 1} | options)


def typical_error(folder, oracle, **options):
    """The median, since rounding may send a row to another expert."""
    reply = int8_rig(folder, **options).ask(PROMPT, 8, prompt_logprobs=0)
    found = [score.logprob for score in reply.prompt_scores] + reply.logprobs()
    expected = oracle.scores(PROMPT[:1], PROMPT[1:] + reply.output)
    return (torch.tensor(found) - torch.tensor(expected)).abs().median()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_rounds_its_kv_and_stays_close(family, tmp_path):
    every_expert = (
        {"top_k_experts": 8} if family == "gemma4_moe" else {}
    )  # or any rounding reroutes most rows
    folder = save_tiny(family, tmp_path, **every_expert)
    assert 1e-4 < typical_error(folder, Oracle(folder)) < TYPICAL_ERROR


def by_head(parameter, dim=32):
    return parameter.data.unflatten(0, (-1, dim))


def scale_keys(attention, factor, turned_together=(3, 19)):
    for projection, by in ((attention.k_proj, factor), (attention.q_proj, 1 / factor)):
        for parameter in projection.parameters():
            by_head(parameter)[:, turned_together] *= by


def scale_key_norms(attention, factor):
    attention.k_norm.weight.data[[3, 19]] *= factor
    attention.q_norm.weight.data[[3, 19]] /= factor


def scale_values(attention, factor):
    by_head(attention.v_proj.weight)[:, 5] *= factor
    by_head(attention.o_proj.weight.T)[:, 5] /= factor


def scale_latents(attention, factor):
    attention.kv_a_layernorm.weight.data[5] *= factor
    attention.kv_b_proj.weight.data[:, 5] /= factor
    attention.kv_a_proj_with_mqa.weight.data[-2:] *= factor
    by_head(attention.q_b_proj.weight, 48)[:, -2:] /= factor


@pytest.mark.parametrize("factor", [8192, 1 / 8192])
@pytest.mark.parametrize(
    ("family", "rescale"),
    [
        ("qwen2", scale_keys),
        ("qwen3", scale_key_norms),
        ("mistral_window", scale_values),
        ("glm4_moe_lite", scale_latents),
        ("granite", scale_keys),  # which takes the generic path
    ],
)
def test_outlier_channels_that_leave_the_function_alone_cost_nothing(family, rescale, factor, tmp_path):
    options = {"num_hidden_layers": 2} | ({"attention_multiplier": 0.2} if family == "granite" else {})
    plain, rescaled = save_tiny(family, tmp_path / "plain", **options), tmp_path / "rescaled"
    model, oracle = Oracle(plain).model, Oracle(plain)
    for layer in model.model.layers:
        rescale(layer.self_attn, factor)
    model.save_pretrained(rescaled)
    assert typical_error(rescaled, oracle) < 1.4 * typical_error(plain, oracle)


def test_a_huge_bias_on_the_keys_costs_less_than_in_bfloat16(tmp_path):
    """As Qwen2 has them, in a pair that RoPE hardly turns."""
    options = {"num_hidden_layers": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    oracle = Oracle(save_tiny("qwen2", tmp_path / "plain", **options))
    for layer in oracle.model.model.layers:
        by_head(layer.self_attn.k_proj.bias)[:, 15] = 200
    oracle.model.save_pretrained(tmp_path / "biased")
    in_bfloat16 = typical_error(tmp_path / "biased", oracle, dtype="bfloat16", kv_cache_dtype="auto")
    assert typical_error(tmp_path / "biased", oracle) < in_bfloat16


def test_channels_of_zeros_are_harmless(tmp_path):
    oracle = Oracle(save_tiny("llama", tmp_path / "plain", num_hidden_layers=2))
    attention = oracle.model.model.layers[0].self_attn
    by_head(attention.q_proj.weight)[:, [1, 17]] = by_head(attention.k_proj.weight)[:, [2, 18]] = 0
    by_head(attention.v_proj.weight)[0] = by_head(attention.o_proj.weight.T)[:, 7] = 0
    oracle.model.save_pretrained(tmp_path / "pruned")
    assert typical_error(tmp_path / "pruned", oracle) < TYPICAL_ERROR


def test_a_cache_of_one_size_holds_nearly_twice_the_tokens(tmp_path):
    folder = save_tiny("llama", tmp_path, num_hidden_layers=1, head_dim=128)
    options = {"dtype": "bfloat16", "cache_tokens": None, "cache_size": 2**20}
    assert Rig(folder, **options).info.cache_tokens == 1024
    assert int8_rig(folder, **options).info.cache_tokens == 1024 * 256 // 132


def test_a_shared_store_is_kept_from_scales_that_are_not_finite(tmp_path):
    runner = int8_rig(save_tiny("gemma3", tmp_path)).runner
    check, tokens = FiniteCheck(runner), runner.state_needs.checkpoint_tokens
    state = [pool.new_zeros(tokens, pool.shape[0], pool.shape[2]) for pool in runner.pools]
    state[0][..., :-4] = -1  # codes that would be NaN as floats
    assert check.kv(state)
    assert check.checkpoint(state)
    state[0][0, 1, -4:].view(torch.float32).fill_(torch.nan)
    assert not check.kv(state)
    assert not check.checkpoint(state)


@pytest.mark.parametrize(
    ("family", "shape", "reason"),
    [
        ("llama", {"head_dim": 10}, "a head size that divides by 4, and not 10"),
        ("nemotron_h", {"hybrid_override_pattern": "ME"}, "this model has no attention"),
    ],
)
def test_what_int8_cannot_serve_is_refused_at_start_up(family, shape, reason, tmp_path):
    with pytest.raises(StartupError, match=f"--kv-cache-dtype int8 .*{reason}"):
        int8_rig(save_tiny(family, tmp_path, **shape))
