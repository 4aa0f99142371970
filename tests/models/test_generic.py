import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.models.rig import ModelRig, Piece, assert_close, download, edit_config, random_tokens
from tests.tiny import LONG_ROPE_AFTER, Oracle, save_tiny, tiny_config
from trunkline.errors import StartupError
from trunkline.models.families import generic
from trunkline.models.families.table import FAMILIES, check_without_weights
from trunkline.sources.config import read_config

SMALL = {"num_hidden_layers": 2, "head_dim": None, "pad_token_id": 0}
DECODERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},  # partial RoPE, and a head that is renamed on loading
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 48},  # positions with an offset, and a narrower head
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1},
    "mixtral": {"num_local_experts": 4},
    "phi3": {"sliding_window": 8192},  # which hides nothing
}


def assert_matches_in_shared_steps(folder, tokens, other):
    rig, oracle = ModelRig(folder), Oracle(folder)
    first = rig.logprobs(Piece(tokens, 0, 11))
    second = rig.logprobs(Piece(other, lane=1), Piece(tokens, 11))
    assert_close(second[: len(other)], oracle.logprobs(other))
    assert_close(torch.cat([first, second[len(other) :]]), oracle.logprobs(tokens))


@pytest.mark.parametrize("model_type", DECODERS)
def test_matches_transformers(tmp_path, model_type):
    save_tiny(model_type, tmp_path, **SMALL, **DECODERS[model_type])
    check_without_weights(read_config(tmp_path, list(FAMILIES)))
    assert_matches_in_shared_steps(tmp_path, random_tokens(40), random_tokens(9, seed=1))


def test_a_real_model():
    folder = download("distilbert/distilgpt2")
    tokens = AutoTokenizer.from_pretrained(folder).encode(
        "A trunk line carries the calls of a whole town. Each house adds only its own last mile of wire."
    )
    assert_matches_in_shared_steps(folder, tokens, tokens[12:])


FACTORS = {"short_factor": [1.0 + i / 8 for i in range(8)], "long_factor": [2.0**i for i in range(8)]}
# With the keys and spellings of the published configs.
LONG_ROPE_MODELS = {
    "Phi-4-mini": ({"tie_word_embeddings": True}, {}),
    "Phi-3.5-mini": (
        {"partial_rotary_factor": 1.0, "rope_scaling": {"type": "longrope", **FACTORS}},
        {"rope_parameters": None, "rope_theta": 1e4, "rope_scaling": {"type": "longrope", **FACTORS}},
    ),
    "Phi-3-mini-128k": (
        {"partial_rotary_factor": 1.0, "rope_scaling": {"type": "longrope", **FACTORS}},
        {"rope_parameters": None, "rope_scaling": {"type": "su", **FACTORS}, "sliding_window": 8192},
    ),
}


@pytest.mark.parametrize("model", LONG_ROPE_MODELS)
def test_short_and_long_sequences_share_a_step_each_with_its_own_factors(tmp_path, model):
    options, spellings = LONG_ROPE_MODELS[model]
    edit_config(save_tiny("phi3_longrope", tmp_path, num_hidden_layers=2, **options), **spellings)
    rig, oracle = ModelRig(tmp_path), Oracle(tmp_path)
    assert (rig.model.config.long_rope_after, rig.model.config.max_positions) == (LONG_ROPE_AFTER, 8192)
    long = random_tokens(LONG_ROPE_AFTER + 1)
    short = long[:-1]
    assert (oracle.logprobs(long)[:-1] - oracle.logprobs(short)).abs().max() > 0.1
    # A long prompt's first chunk lies wholly before the line.
    first = rig.logprobs(Piece(long, 0, 20, long_rope=True))
    second = rig.logprobs(Piece(long, 20, long_rope=True), Piece(short, 0, 30, lane=1))
    third = rig.logprobs(Piece(short, 30, lane=1))
    assert_close(torch.cat([first, second[:-30]]), oracle.logprobs(long))
    assert_close(torch.cat([second[-30:], third]), oracle.logprobs(short))


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
LATENT = {"num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gemma2", {}, "attn_logit_softcapping"),
        ("granite_swa", {"sliding_window": 2**17}, "'granite_swa'.*attention sinks"),
        ("bloom", {}, "'bloom'.*attention interface"),
        ("falcon", {"alibi": True}, "alibi"),
        ("doge", {}, "'doge'.*bias of its own"),
        ("starcoder2", {"sliding_window": 64}, "'starcoder2'.*sliding window"),
        ("qwen3_next", {}, "'qwen3_next'.*linear_attention layers"),
        ("youtu", LATENT, "'youtu'.*keys of 192 elements and values of 128"),
        ("granite", {"rope_parameters": DYNAMIC}, "'granite'.*dynamic"),
        ("bert", {}, "'bert'.*not causal"),
        ("gpt2", {"num_attention_heads": 7}, "'gpt2'.*divisible"),
        ("t5", {}, "'t5', which is not a text decoder"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_what_would_be_silently_ignored_is_refused_by_name(tmp_path, model_type, options, message):
    tiny_config(model_type, **SMALL, **options).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=message):
        ModelRig(tmp_path, dummy=True)
    if model_type != "gpt2":  # whose fault only transformers finds
        with pytest.raises(StartupError, match=message):
            check_without_weights(read_config(tmp_path, list(FAMILIES)))


def test_rows_that_meet_outside_attention_are_noticed(tmp_path, monkeypatch):
    def load_with_a_running_sum(load, original=generic._load):
        model = original(load)
        model.transformer.h[1].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
        return model

    monkeypatch.setattr(generic, "_load", load_with_a_running_sum)
    with pytest.raises(StartupError, match="recurrent layers"):
        ModelRig(save_tiny("gpt2", tmp_path, **SMALL))


def test_code_named_by_a_config_is_never_run(tmp_path):
    expected = Oracle(save_tiny("mixtral", tmp_path, **SMALL)).logprobs([5, 6, 7])
    (tmp_path / "own.py").write_text("raise SystemExit('the folder was imported')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    edit_config(tmp_path, attn_implementation="own", experts_implementation="own")
    assert_close(ModelRig(tmp_path).logprobs(Piece([5, 6, 7])), expected)
    edit_config(tmp_path, model_type="own")
    with pytest.raises(StartupError, match="model_type 'own'"):
        ModelRig(tmp_path)


def test_weights_that_do_not_fit_are_refused_and_not_made_up(tmp_path):
    path, name = save_tiny("gpt2", tmp_path, **SMALL) / "model.safetensors", "transformer.h.1.mlp.c_fc.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for changed in tensors | {name: tensors[name][:5]}, {key: tensors[key] for key in tensors if key != name}:
        save_file(changed, path)
        with pytest.raises(StartupError, match=f"needs {name}"):
            ModelRig(tmp_path)
