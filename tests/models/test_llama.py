import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.models.rig import download, edit_config
from tests.tiny import Oracle, save_tiny_llama
from trunkline.errors import StartupError
from trunkline.kernels.cpu import backend as cpu

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPES = {
    "tied": {"tie_word_embeddings": True},
    "sharded": {"max_shard_size": "200KB"},
    "one kv head": {"num_key_value_heads": 1},
    "no grouping": {"num_key_value_heads": 6, "head_dim": 64},
    "odd sizes": {"hidden_size": 18, "head_dim": 6, "intermediate_size": 37, "vocab_size": 333},
    "bias": {"attention_bias": True},
    "llama3 rope": {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 500000.0}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_matches_transformers(tmp_path, shape):
    save_tiny_llama(tmp_path, **SHAPES[shape])
    Rig(tmp_path).ask(random_tokens(300, 0), 10).assert_matches(Oracle(tmp_path))


def test_reads_rope_settings_as_older_checkpoints_spell_them(tmp_path):
    oracle = Oracle(save_tiny_llama(tmp_path, **SHAPES["llama3 rope"]))
    edit_config(tmp_path, rope_parameters=None, rope_scaling=LLAMA3_ROPE, rope_theta=500000.0)
    Rig(tmp_path).ask(random_tokens(300, 0), 10).assert_matches(oracle)


def prompt_logprobs(folder, tokens, **options):
    scores = Rig(folder, **options).ask(tokens, 0, prompt_logprobs=0).prompt_scores
    return torch.tensor([score.logprob for score in scores])


@pytest.mark.parametrize("variant", cpu.VARIANTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_error_is_at_most_twice_that_of_transformers(tmp_path, monkeypatch, dtype, variant):
    monkeypatch.setattr(cpu, "VARIANTS", {variant: cpu.VARIANTS[variant]})
    tokens = random_tokens(400, 0)
    rounded = Oracle(save_tiny_llama(tmp_path), getattr(torch, dtype))
    rounded.model.save_pretrained(tmp_path)
    exact = torch.tensor(Oracle(tmp_path).scores(tokens[:1], tokens[1:]))
    theirs = torch.tensor(rounded.scores(tokens[:1], tokens[1:])) - exact
    ours = prompt_logprobs(tmp_path, tokens, dtype=dtype) - exact
    assert ours.abs().mean() <= 2 * theirs.abs().mean()
    assert ours.abs().max() <= 2 * theirs.abs().max()


def test_a_real_model_in_float32_and_bfloat16():
    from transformers import AutoTokenizer

    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "A trunk line carries the calls of a whole town. Each house adds only its own last mile of wire. "
    tokens = AutoTokenizer.from_pretrained(folder).encode(text + text.upper() + text[::-1])
    oracle = Oracle(folder)
    Rig(folder).ask(tokens, 8).assert_matches(oracle)
    exact = torch.tensor(oracle.scores(tokens[:1], tokens[1:]))
    theirs = torch.tensor(Oracle(folder, torch.bfloat16).scores(tokens[:1], tokens[1:])) - exact
    ours = prompt_logprobs(folder, tokens, dtype="bfloat16") - exact
    assert ours.abs().mean() <= 2 * theirs.abs().mean()
    assert ours.abs().max() <= 2 * theirs.abs().max()


def test_dummy_weights_need_only_a_config_and_never_change(tmp_path):
    (save_tiny_llama(tmp_path) / "model.safetensors").unlink()
    first, second = (Rig(tmp_path, load_format="dummy").ask([5, 6, 7]) for _ in range(2))
    assert len(first.output) == 4
    assert first.logprobs() == second.logprobs()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type 'bert'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 64}, r"shape \(160, 96\), but config.json implies \(64, 96\)"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "'longrope' is not supported"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run_is_refused_by_name(tmp_path, changes, message):
    edit_config(save_tiny_llama(tmp_path), **changes)
    with pytest.raises(StartupError, match=message):
        Rig(tmp_path)


def test_pickled_and_truncated_weights_are_refused(tmp_path):
    path = save_tiny_llama(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        Rig(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="no safetensors weights"):
        Rig(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 9000}, "past the model's context of 8192"),
        ({"max_model_len": 500, "cache_tokens": 100}, "holds 100 tokens"),
        ({"cache_tokens": 2**31 - 1}, "does not fit"),
    ],
    ids=str,
)
def test_sizes_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(StartupError, match=message):
        Rig(save_tiny_llama(tmp_path), **options)
