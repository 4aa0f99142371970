from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.models.rig import BACK_ENDS, ModelRig, Piece, assert_close, edit_config, random_tokens
from tests.tiny import FAMILIES, STATEFUL_FAMILIES, Oracle, save_tiny, tiny_config
from trunkline.errors import StartupError
from trunkline.models.families import table as families
from trunkline.sources.config import read_config

TOKENS = random_tokens(100)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("family", FAMILIES)
class TestMatchesTransformers:
    def test_whole(self, tiny, family, back_end):
        folder, oracle = tiny(family)
        assert_close(ModelRig(folder, back_end).logprobs(Piece(TOKENS)), oracle.logprobs(TOKENS))

    def test_in_chunks_and_token_by_token_across_the_windows_edge(self, tiny, family, back_end):
        folder, oracle = tiny(family)
        rig = ModelRig(folder, back_end)
        cuts = [0, 1, 3, 14, 15, 16, 17, 18, 33, 49, 66, 67, 100]
        steps = [rig.logprobs(Piece(TOKENS, start, end)) for start, end in pairwise(cuts)]
        assert_close(torch.cat(steps), oracle.logprobs(TOKENS))

    def test_batched_with_only_some_rows_wanted(self, tiny, family, back_end):
        folder, oracle = tiny(family)
        rig = ModelRig(folder, back_end)
        a, b, c = (random_tokens(length, seed=length) for length in (41, 30, 7))
        first = rig.forward(Piece(a, 0, 40), Piece(b, 0, 9, target=1, lane=1), output_rows=[])
        assert len(first.hidden) == 0
        pieces = Piece(b, 9, source=1, target=1, lane=1), Piece(a, 40), Piece(c, target=2, lane=2)
        expected = torch.stack([oracle.logprobs(tokens)[-1] for tokens in (c, a, b)])
        assert_close(rig.logprobs(*pieces, output_rows=[28, 21, 20]), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_taps_are_the_hidden_states_and_embeddings_are_unscaled(tiny, family):
    folder, oracle = tiny(family)
    rig = ModelRig(folder)
    with torch.inference_mode():
        hidden = oracle.model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    features = rig.forward(Piece(TOKENS), output_rows=[99], aux_layers=(2, 0, 4)).features
    torch.testing.assert_close(
        features, torch.cat([hidden[i][0] for i in (2, 0, 4)], 1), rtol=1e-3, atol=1e-3
    )
    embedded = rig.model.embed(torch.tensor(TOKENS, dtype=torch.int32))
    assert torch.equal(embedded, oracle.model.get_input_embeddings().weight[TOKENS])


@pytest.mark.parametrize("family", FAMILIES)
def test_only_wired_models_are_capturable(tiny, family):
    model = ModelRig(tiny(family)[0]).model
    assert (model.state is not None) == (family in STATEFUL_FAMILIES)
    assert model.capturable == (family != "gpt2")


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_are_repeatable_and_keep_activations_in_range(tmp_path, family):
    tiny_config(family).save_pretrained(tmp_path)
    rigs = [ModelRig(tmp_path, dummy=True, dtype=torch.bfloat16) for _ in range(2)]
    first, second = (rig.forward(Piece(TOKENS)).hidden for rig in rigs)
    assert torch.equal(first, second)
    assert 0.5 < first.std() < 4


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
VARIANTS = {
    "qwen2, windows in later layers": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3},
    ),
    "qwen3, biases": ("qwen3", {"attention_bias": True}),
    "yarn, tuned": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 0.9}},
    ),
    "yarn, mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "experts in every other layer, shares not rescaled": (
        "qwen3_moe",
        {"decoder_sparse_step": 2, "norm_topk_prob": False},
    ),
    "gemma3, tied": ("gemma3", {"tie_word_embeddings": True}),
    "gemma3, a window as wide as the context": ("gemma3", {"sliding_window": 8192}),
    "lfm2, width as given, four taps": ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4}),
    "qwen3_5, biases, no grouping": ("qwen3_5", {"attention_bias": True, "linear_num_key_heads": 4}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_options_match_transformers(tmp_path, variant):
    family, options = VARIANTS[variant]
    save_tiny(family, tmp_path, **options)
    assert_close(ModelRig(tmp_path).logprobs(Piece(TOKENS)), Oracle(tmp_path).logprobs(TOKENS))


OLD_SPELLINGS = {
    "qwen3": {
        "rope_theta": 1e4,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
        "max_position_embeddings": 2560,
    },
    "qwen3_moe": {"rope_theta": 1e4, "num_local_experts": None, "num_experts": 8},
    "gemma3": {
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 3,
    },
    "lfm2": {"rope_theta": 1e6, "intermediate_size": None, "block_ff_dim": 160, "tie_word_embeddings": None},
}


@pytest.mark.parametrize("family", OLD_SPELLINGS)
def test_reads_configs_as_published_checkpoints_spell_them(tmp_path, tiny, family):
    save_tiny(family, tmp_path)
    edit_config(tmp_path, rope_parameters=None, layer_types=None, **OLD_SPELLINGS[family])
    rig = ModelRig(tmp_path)
    assert_close(rig.logprobs(Piece(TOKENS)), tiny(family)[1].logprobs(TOKENS))
    assert rig.model.config.max_positions == 8192


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WITH_VISION = {
    "gemma3": ("gemma3", TOWER | {"image_size": 28, "patch_size": 14}),
    "qwen3_5": ("qwen3_5", {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
    "qwen3_5_moe": ("qwen3_5_moe", {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
    "gemma4": ("gemma4_small", TOWER | {"head_dim": 8, "num_key_value_heads": 2}),
    "mistral3": ("mistral", TOWER | {"head_dim": 8}),
    "lfm2_vl": ("lfm2", TOWER),
}


@pytest.mark.parametrize("model_type", WITH_VISION)
def test_loads_the_text_part_beside_a_vision_tower(tmp_path, model_type):
    family, tower = WITH_VISION[model_type]
    config = AutoConfig.for_model(model_type, text_config=tiny_config(family).to_dict(), vision_config=tower)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    with torch.inference_mode():
        expected = model(input_ids=torch.tensor([TOKENS])).logits[0].log_softmax(dim=1)
    assert_close(ModelRig(tmp_path).logprobs(Piece(TOKENS)), expected)


def test_the_outer_configs_stop_tokens_count_too(tmp_path):
    text = tiny_config("gemma3").to_dict()
    AutoConfig.for_model("gemma3", text_config=text, eos_token_id=[1, 106]).save_pretrained(tmp_path)
    assert read_config(tmp_path, list(families.FAMILIES)).eos_tokens == {1, 2, 106}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"conv_L_cache": 7}, "7 taps"),
        ("qwen2", {"layer_types": ["linear_attention"] * 5}, "linear_attention layers"),
        ("qwen2", {"layer_types": ["full_attention"] * 4}, "unusable value.*layer_types"),
        ("qwen3", {"hidden_size": "wide"}, "unusable value.*hidden_size"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "9 of 8 experts"),
        ("deepseek_v3", {"n_group": 5}, "2 of 5 groups of its 12 experts"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "quantized weights"),
        ("gpt_oss", {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized weights"),
        ("gemma4_small", {"num_kv_shared_layers": 4}, "4 layers that share KV"),
        ("gemma4_small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("granite4", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granite4", {"logits_scaling": 0}, "logits_scaling 0, which is not positive"),
        ("granite4", {"time_step_limit": [5.0, 1.0]}, "which is not a range"),
        ("nemotron_h", {"n_groups": 3}, "4 Mamba heads in 3 groups"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act 'silu'"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "4 linear value heads for 3"),
    ],
    ids=str,
)
def test_an_option_that_would_be_ignored_is_refused_by_name(tmp_path, family, changes, message):
    tiny_config(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=message):
        ModelRig(tmp_path, dummy=True)


def test_a_missing_expert_is_named(tmp_path):
    path, name = (
        save_tiny("qwen3_moe", tmp_path) / "model.safetensors",
        "model.layers.2.mlp.experts.7.up_proj.weight",
    )
    save_file({key: tensor for key, tensor in load_file(path).items() if key != name}, path)
    with pytest.raises(StartupError, match=f"lack {name}"):
        ModelRig(tmp_path)
