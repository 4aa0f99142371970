"""Folders as they are published, against what transformers makes of the same folder."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.gguf_files import TinyGguf
from tests.models.rig import ModelRig, Piece, assert_close, edit_config, random_tokens
from tests.tiny import Oracle, save_tiny, save_tiny_llama, tiny_config
from trunkline.errors import StartupError
from trunkline.sources.folder import FolderSource
from trunkline.sources.hub import locate_model

TOKENS = random_tokens(60)


def assert_as_in_transformers(folder):
    assert_close(ModelRig(folder).logprobs(Piece(TOKENS)), Oracle(folder).logprobs(TOKENS))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    tensors = edit(load_file(path))
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


@pytest.mark.parametrize("left_over", ["*.index.json", "model*"])
def test_a_whole_file_wins_over_an_index_and_its_shards(tmp_path, left_over):
    folder = save_tiny_llama(tmp_path / "new")
    for path in save_tiny_llama(tmp_path / "old", seed=1, max_shard_size="200KB").glob(left_over):
        shutil.copy(path, folder)
    assert_as_in_transformers(folder)


def test_other_safetensors_are_not_read_unless_the_config_names_them(tmp_path):
    folder = save_tiny_llama(tmp_path / "new")
    shutil.copy(save_tiny_llama(tmp_path / "old", seed=1) / "model.safetensors", folder / "old.safetensors")
    assert_as_in_transformers(folder)
    edit_config(folder, transformers_weights="old.safetensors")
    assert_as_in_transformers(folder)
    edit_config(folder, transformers_weights="../old/model.safetensors")
    with pytest.raises(StartupError, match="transformers_weights"):
        ModelRig(folder)


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {"lm_head.weight": 1}}], ids=str)
def test_an_index_that_names_no_shards_is_refused(tmp_path, index):
    tiny_config("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match="has no weight_map"):
        ModelRig(tmp_path)


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.removeprefix("model."), lambda name: name.replace("model.embed_tokens", "lm_head")],
    ids=["the decoder alone", "the head in place of the embedding"],
)
def test_tied_weights_under_other_names(tmp_path, rename):
    save_tiny_llama(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("inner", [40, 48, 96], ids=["oblong", "gate_up is square", "down is square"])
def test_fused_experts_either_way_round(tmp_path, inner):
    oracle = Oracle(save_tiny("qwen3_moe", tmp_path, num_hidden_layers=2, moe_intermediate_size=inner))
    fused = oracle.model.state_dict()
    assert fused["model.layers.0.mlp.experts.gate_up_proj"].shape == (8, 2 * inner, 96)
    turned = {name: tensor.mT if ".experts." in name else tensor for name, tensor in fused.items()}
    for tensors in fused, turned:
        edit_weights(tmp_path, lambda _, tensors=tensors: tensors)
        assert_close(ModelRig(tmp_path).logprobs(Piece(TOKENS)), oracle.logprobs(TOKENS))
    edit_config(tmp_path, moe_intermediate_size=24)
    with pytest.raises(StartupError, match=r"experts\.gate_up_proj and .* have shapes"):
        ModelRig(tmp_path)


ALTERNATING = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 4.0}
CONFIGS = {
    "ministral": ("ministral", {"sliding_window": 8, "layer_types": ALTERNATING}),
    "ministral, every layer sliding": ("ministral", {"sliding_window": 8, "layer_types": None}),
    "ministral under its first name": ("mistral", {"sliding_window": 8, "layer_types": ALTERNATING}),
    "a bias that mistral never has": ("mistral", {"attention_bias": True, "mlp_bias": True}),
    "a bias that qwen2 has anyway": ("qwen2", {"attention_bias": True}),
    "experts that qwen3 never has": ("qwen3", {"num_experts": 8}),
    "layer types that qwen3_moe never reads": (
        "qwen3_moe",
        {"use_sliding_window": True, "sliding_window": 8, "layer_types": ALTERNATING},
    ),
    "an activation that gemma3 never reads": ("gemma3", {"hidden_act": "gelu_pytorch_tanh"}),
    "a window that llama never has": ("llama", {"sliding_window": 8}),
    "a share of each head that llama never reads": ("llama", {"partial_rotary_factor": 0.5}),
    "scaling added beside rope_parameters": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "yarn without its original context": ("llama", {"rope_parameters": YARN}),
    "yarn with its original context outside": (
        "llama",
        {
            "rope_parameters": YARN | {"original_max_position_embeddings": 2048},
            "original_max_position_embeddings": 32,
        },
    ),
    "yarn without a factor": (
        "qwen3",
        {"rope_parameters": YARN | {"factor": None, "original_max_position_embeddings": 32}},
    ),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_configs_mean_what_they_mean_to_transformers(tmp_path, case):
    family, changes = CONFIGS[case]
    edit_config(save_tiny(family, tmp_path, num_hidden_layers=2), **changes)
    assert_as_in_transformers(tmp_path)


MINISTRAL_3_ROPE = YARN | {
    "rope_theta": 1e4,
    "factor": 512.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,  # which lengthens the queries of late positions
}


@pytest.mark.parametrize(
    ("family", "options"),
    [("ministral3", {"rope_parameters": MINISTRAL_3_ROPE}), ("mistral", {})],
    ids=["ministral3", "mistral"],
)
def test_a_text_part_that_is_tied_by_the_outer_configs_default(tmp_path, family, options):
    text = tiny_config(family, num_hidden_layers=2, **options).to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=None)
    with torch.inference_mode():
        logits = AutoModelForImageTextToText.from_pretrained(tmp_path)(torch.tensor([TOKENS])).logits
    rig = ModelRig(tmp_path)
    steps = [rig.logprobs(Piece(TOKENS, 0, 25)), rig.logprobs(Piece(TOKENS, 25))]
    assert_close(torch.cat(steps), logits[0].log_softmax(dim=1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": {"bits": 4}}, r"quantized weights \(quantization\)"),
        ({"compression_config": {"format": "int"}}, "compression_config"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_what_we_do_not_read_is_refused_by_name(tmp_path, family, changes, message):
    tiny_config(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=message):
        ModelRig(tmp_path, dummy=True)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_eight_bit_floats_are_not_run_without_their_scales(tmp_path, family):
    def rounded(tensors):
        return {name: t.to(torch.float8_e4m3fn) if ".mlp." in name else t for name, t in tensors.items()}

    edit_weights(save_tiny(family, tmp_path, num_hidden_layers=1), rounded)
    with pytest.raises(StartupError, match="float8_e4m3fn"):
        ModelRig(tmp_path)


def test_a_folder_that_also_holds_an_adapter_is_refused(tmp_path):
    (save_tiny_llama(tmp_path) / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(StartupError, match=r"adapter_config\.json.*merge_and_unload"):
        locate_model(str(tmp_path))


# Each is how some published model differs from its family's tiny one.
VARIATIONS = {
    "Moonlight": (
        "deepseek_v3",
        {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_parameters": None},
    ),
    "RoPE in halves": ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False}),
    "Granite without experts": ("granite4", {"num_local_experts": 0, "mamba_conv_bias": False}),
    "Granite without Mamba": (
        "granite4",
        {"layer_types": ["attention"] * 5, "position_embedding_type": "rope"},
    ),
    "Nemotron with MLPs": ("nemotron_h", {"hybrid_override_pattern": "M-*-M"}),
    "Nemotron with narrowed experts": ("nemotron_h", {"moe_latent_size": 32}),
    "a tied Gemma 4": ("gemma4_moe", {"tie_word_embeddings": True, "use_bidirectional_attention": "vision"}),
}


@pytest.mark.parametrize("case", VARIATIONS)
def test_variations_within_a_family_from_a_folder_and_from_gguf(tmp_path, case):
    family, options = VARIATIONS[case]
    assert_as_in_transformers(save_tiny(family, tmp_path / "folder", **options))
    if case != "RoPE in halves":  # which a file cannot state
        file = TinyGguf(family, **options)
        found = ModelRig(file.save(tmp_path / "model.gguf")).logprobs(Piece(TOKENS))
        assert_close(found, file.oracle.logprobs(TOKENS))


def test_gemma_4_without_embeddings_for_each_layer_has_a_type_of_its_own(tmp_path):
    options = {"sliding_window": 16, "global_head_dim": 64, "attention_k_eq_v": True, "num_hidden_layers": 3}
    assert_as_in_transformers(save_tiny("gemma4_unified_text", tmp_path, **options))


def test_gemma_4_as_first_published_names_its_full_layers_heads_once(tmp_path):
    expected = Oracle(save_tiny("gemma4_moe", tmp_path)).logprobs(TOKENS)
    edit_config(tmp_path, per_layer_config=None, global_head_dim=64, num_global_key_value_heads=1)
    assert_close(ModelRig(tmp_path).logprobs(Piece(TOKENS)), expected)


@pytest.mark.parametrize(
    "limit", [[0.0, {"__float__": "Infinity"}], [0.0, float("inf")], [0.9, 1.2]], ids=str
)
def test_mambas_limits_on_its_step_however_infinity_is_written(tmp_path, limit):
    edit_config(save_tiny("granite4", tmp_path), time_step_limit=limit)
    assert_as_in_transformers(tmp_path)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    oracle = Oracle(save_tiny("gpt_oss", tmp_path, num_hidden_layers=2))
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def quantize(tensors):
        for name, weight in oracle.model.named_parameters():
            if name.endswith(("gate_up_proj", "down_proj")):
                count, inputs, outputs = weight.shape
                codes = torch.randint(16, (count, outputs, inputs // 32, 32), dtype=torch.uint8)
                scales = torch.randint(120, 124, codes.shape[:3], dtype=torch.uint8)
                values = torch.cat([levels, -levels])[codes.long()] * 2.0 ** (scales[..., None] - 127.0)
                weight.data = values.flatten(2).mT
                tensors |= {
                    f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4,
                    f"{name}_scales": scales,
                }
                del tensors[name]
        return tensors

    edit_weights(tmp_path, quantize)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_close(ModelRig(tmp_path).logprobs(Piece(TOKENS)), oracle.logprobs(TOKENS))
    assert FolderSource(tmp_path).block_formats() == {"MXFP4"}
    edit_weights(tmp_path, lambda tensors: {name: each.float() for name, each in tensors.items()})
    with pytest.raises(StartupError, match=r"gate_up_proj_blocks is torch\.float32 .* implies bytes"):
        ModelRig(tmp_path)
