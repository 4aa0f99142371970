"""A GGUF file computes what transformers does with the file's dequantized weights."""

import psutil
import pytest
import torch

from tests.gguf_files import WIDE, TinyGguf
from tests.models.rig import BACK_ENDS, ModelRig, Piece, assert_close, random_tokens
from tests.tiny import FAMILIES, WINDOW
from trunkline.errors import StartupError
from trunkline.models.gguf_weights import GgufWeights
from trunkline.sources.gguf.source import GgufSource
from trunkline.sources.gguf.types import BLOCK_SIZES

TOKENS = random_tokens(60)
# Seven, so that each weight has another type from layer to layer, and gate and up always differ.
MIXED = ("Q4_0", "Q8_0", "IQ4_NL", "Q5_1", "MXFP4", "F16", "Q5_0")
ORIGINAL = {"rope_theta": 10000.0, "original_max_position_embeddings": 64}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 128.0}
MINISTRAL3 = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def assert_matches(file, path, back_end="cpu"):
    rig = ModelRig(path, back_end)
    steps = [rig.logprobs(Piece(TOKENS, start, end)) for start, end in [(0, 58), (58, 59), (59, 60)]]
    assert_close(torch.cat(steps), file.oracle.logprobs(TOKENS))
    return rig


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_each_family_with_mixed_types(tmp_path, family):
    file = TinyGguf(family, MIXED)
    for back_end in BACK_ENDS:
        assert_matches(file, file.save(tmp_path / "model.gguf"), back_end)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *BLOCK_SIZES])
def test_each_type_in_projections_experts_and_embeddings(tmp_path, kind):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    file = TinyGguf("qwen3_moe", [kind], **WIDE | experts, tie_word_embeddings=True)
    assert_matches(file, file.save(tmp_path / "model.gguf"))


def test_types_of_both_block_sizes_mix_within_a_layer(tmp_path):
    file = TinyGguf("llama", ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ2_S", "Q2_K"], **WIDE)
    assert_matches(file, file.save(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0, "attention_factor": 1.1}}),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("ministral", {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"] * 2}),
    ],
    ids=["llama3 scaling", "yarn", "biases and a tied head", "a pattern of windows"],
)
def test_options_that_change_the_answer(tmp_path, family, options):
    file = TinyGguf(family, num_hidden_layers=4, **options)
    assert_matches(file, file.save(tmp_path / "model.gguf"))


def test_ministral_3_runs_only_as_far_as_its_queries_are_unscaled(tmp_path):
    file = TinyGguf("ministral3", rope_parameters=MINISTRAL3, pad_token_id=0)
    assert assert_matches(file, file.save(tmp_path / "model.gguf")).model.config.max_positions == 64


def test_gemma_3_27b_is_known_by_its_layers_and_has_its_own_scale_and_the_usual_pattern(tmp_path):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 62}
    file = TinyGguf("gemma3", **narrow, query_pre_attn_scalar=16, sliding_window_pattern=6)
    assert_matches(
        file, file.save(tmp_path / "model.gguf", {"gemma3.attention.sliding_window_pattern": None})
    )


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "qwen3_5"])
def test_fused_tensors(tmp_path, family):
    file = TinyGguf(family)
    count = len(file.tensors)
    file.fuse("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight")
    file.fuse("attn_qkv.weight", "attn_q.weight", "attn_k.weight", "attn_v.weight")
    file.fuse("attn_qkv.bias", "attn_q.bias", "attn_k.bias", "attn_v.bias")
    file.fuse("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight")
    file.fuse("ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight")
    assert len(file.tensors) < count
    assert_matches(file, file.save(tmp_path / "model.gguf"))


def test_multi_token_layers_are_counted_as_blocks_and_not_run(tmp_path):
    file = TinyGguf("qwen3_5")
    file.add("blk.5.nextn.enorm.weight", torch.ones(96))
    changes = {"qwen35.block_count": 6, "qwen35.nextn_predict_layers": 1}
    assert_matches(file, file.save(tmp_path / "model.gguf", changes))


def test_early_latent_attention_has_one_tensor_for_its_expansions_and_fewer_keys(tmp_path):
    file = TinyGguf("glm4_moe_lite", splits_expansions=False)
    changes = dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla", "expert_gating_func"])
    changes |= {"attention.key_length": 48, "attention.value_length": 16, "attention.head_count_kv": 6}
    assert "blk.0.attn_kv_b.weight" in file.tensors
    assert_matches(
        file, file.save(tmp_path / "model.gguf", {f"deepseek2.{key}": changes[key] for key in changes})
    )


def test_deepseek_v2_is_refused_for_its_softmax(tmp_path):
    file = TinyGguf("glm4_moe_lite", num_hidden_layers=2)
    with pytest.raises(StartupError, match="expert_gating_func 1"):
        GgufSource(file.save(tmp_path / "said.gguf", {"deepseek2.expert_gating_func": 1}))
    del file.tensors["blk.1.exp_probs_b.bias"]
    with pytest.raises(StartupError, match=r"lacks the tensor blk\.1\.exp_probs_b"):
        GgufSource(file.save(tmp_path / "unsaid.gguf", {"deepseek2.expert_gating_func": None}))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_oss", {"gpt-oss.attention.sliding_window": None}, r"lacks gpt-oss\.attention\.sliding_window"),
        (
            "gemma4_small",
            {"gemma4.attention.sliding_window": None},
            r"lacks gemma4\.attention\.sliding_window",
        ),
        ("gemma4_small", {"gemma4.attention.head_count_kv": [2, 2, 4, 4, 5]}, "unusable value.*key_value=4"),
    ],
)
def test_windows_and_heads_that_a_file_misstates_are_refused(tmp_path, family, changes, message):
    with pytest.raises(StartupError, match=message):
        GgufSource(TinyGguf(family).save(tmp_path / "model.gguf", changes))


def test_gemma_4_may_hold_unused_weights_in_the_layers_that_share_kv(tmp_path):
    file = TinyGguf("gemma4_small")
    for name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
        file.tensors[f"blk.4.{name}"] = file.tensors[f"blk.1.{name}"]
    assert_matches(file, file.save(tmp_path / "model.gguf"))


def test_any_shard_stands_for_a_split_model(tmp_path):
    file = TinyGguf()
    file.save(tmp_path / "model.gguf", tensors_per_shard=20)
    assert_matches(file, tmp_path / "model-00002-of-00003.gguf")


def respelled(file, architecture, tensor_endings=()):
    file.metadata = {
        key.replace(file.architecture, architecture): value for key, value in file.metadata.items()
    }
    file.architecture = architecture
    for usual, own in dict(tensor_endings).items():
        assert any(name.endswith(usual) for name in file.tensors)
        file.tensors = {name.replace(usual, own): tensor for name, tensor in file.tensors.items()}
    return file


class TestOllamasFiles:
    def test_gpt_oss_has_other_names_and_does_not_say_yarn(self, tmp_path):
        endings = {"attn_output.weight": "attn_out.weight", "attn_output.bias": "attn_out.bias"}
        endings |= {"attn_sinks.weight": "attn_sinks", "post_attention_norm.weight": "ffn_norm.weight"}
        file = respelled(TinyGguf("gpt_oss"), "gptoss", endings)
        absent = ("rope.scaling.type", "expert_feed_forward_length", "attention.sliding_window_pattern")
        assert_matches(file, file.save(tmp_path / "blob", {f"gptoss.{key}": None for key in absent}))

    def test_glm_swaps_the_sizes_of_its_heads_and_its_latent(self, tmp_path):
        file = respelled(TinyGguf("glm4_moe_lite"), "glm4moelite")
        sizes = {"key_length": 48, "value_length": 16, "key_length_mla": 80, "value_length_mla": 64}
        changes = {f"glm4moelite.attention.{key}": size for key, size in sizes.items()}
        assert_matches(file, file.save(tmp_path / "blob", changes))

    def test_nemotron_does_not_state_the_width_of_its_narrowed_experts(self, tmp_path):
        endings = {"latent_down.weight": "latent_in.weight", "latent_up.weight": "latent_out.weight"}
        file = respelled(TinyGguf("nemotron_h", moe_latent_size=32), "nemotron_h_moe", endings)
        assert_matches(file, file.save(tmp_path / "blob", {"nemotron_h_moe.moe_latent_size": None}))

    def test_gemma_3_leaves_out_its_scaling_and_holds_a_vision_tower(self, tmp_path):
        file = TinyGguf("gemma3", max_position_embeddings=131072, rope_local_base_freq=500.0)
        for name in ("v.blk.0.attn_output.bias", "mm.mm_soft_emb_norm.weight"):
            file.add(name, torch.ones(8))
        absent = (
            "rope.scaling.type",
            "rope.scaling.factor",
            "rope.freq_base",
            "attention.layer_norm_rms_epsilon",
        )
        changes = {f"gemma3.{key}": None for key in absent} | {"gemma3.rope.local.freq_base": 500.0}
        assert_matches(file, file.save(tmp_path / "blob", changes))

    def test_qwen3_5_names_a_bias_differently_and_counts_heads_by_layer(self, tmp_path):
        file = TinyGguf("qwen3_5")
        file.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): each for name, each in file.tensors.items()}
        file.add("mtp.norm.weight", torch.ones(96))
        changes = {"qwen35.attention.head_count_kv": [0, 0, 2, 0, 0], "qwen35.ssm.v_head_reordered": True}
        assert_matches(file, file.save(tmp_path / "blob", changes))

    def test_lfm2_names_its_last_norm_differently(self, tmp_path):
        file = TinyGguf("lfm2")
        file.tensors["output_norm.weight"] = file.tensors.pop("token_embd_norm.weight")
        assert_matches(file, file.save(tmp_path / "blob", {"lfm2.feed_forward_length": 12288}))


def test_an_expert_stays_quantized_and_is_in_memory_only_while_it_is_used(tmp_path):
    file = TinyGguf("qwen3_moe", ["Q4_0"], moe_intermediate_size=512)
    path = file.save(tmp_path / "model.gguf")
    source = GgufSource(path)

    def resident():
        return [each.rss for each in psutil.Process().memory_maps() if each.path == str(path)]

    weights = GgufWeights(source.weight_places, source.config([]))
    part = weights.part("model.layers.2.mlp.experts.5.down_proj.weight", 96, 512)
    stored = torch.from_numpy(file.tensors["blk.2.ffn_down_exps.weight"][0][5])
    assert part.format == "Q4_0"
    assert torch.equal(part.data, stored)
    assert stored.nbytes <= sum(resident()) < 2 * stored.nbytes
    part.drop_pages()
    assert resident() == [0]
    assert torch.equal(part.data, stored)
    del part
    assert resident() == []
