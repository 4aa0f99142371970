"""How a GGUF model is named, what comes from its file, and what is refused."""

import copy
import json
import pickle
import shutil

import pytest

from tests.gguf_files import TinyGguf
from tests.sources.gguf.vocabularies import sentencepiece
from tests.text.vocabulary import BOS, EOS, TEMPLATE, save_byte_tokenizer, save_sentencepiece_tokenizer
from tests.tiny import save_tiny_llama
from trunkline.engine.fetching import fetch_models
from trunkline.errors import RequestError, StartupError
from trunkline.frontend.sampling import read_sampling_defaults
from trunkline.settings import Settings
from trunkline.sources.folder import FolderSource
from trunkline.sources.opening import open_source
from trunkline.text.chat import Chat
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def llama():
    return TinyGguf(num_hidden_layers=2)


def start(path, **flags):
    """All that is checked before a weight is read."""
    settings = Settings(model=str(path), **{name: str(value) for name, value in flags.items()})
    source = open_source(settings.model, settings.tokenizer)
    load_tokenizer(source, required=True)
    fetch_models(settings, pickle.loads(pickle.dumps(source)))
    return source


def test_a_folder_stands_for_its_one_model_whatever_lies_beside_it(llama, tmp_path):
    first = llama.save(tmp_path / "model.gguf", tensors_per_shard=8)
    llama.save(tmp_path / "mmproj-F16.gguf", {"general.architecture": "clip"})
    (tmp_path / "config.json").write_text("{}")
    assert start(tmp_path).path == first
    llama.save(tmp_path / "other.GGUF")
    with pytest.raises(StartupError, match=r"several.*'model-00001-of-00003.gguf', 'other.GGUF'$"):
        start(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    assert isinstance(open_source(str(tmp_path), pickles=True), FolderSource)
    assert isinstance(open_source(str(save_tiny_llama(tmp_path))), FolderSource)


def test_the_fingerprint_follows_the_contents_of_every_shard_and_no_name(llama, tmp_path):
    def fingerprint(file, name):
        return start(file.save(tmp_path / name / f"{name}.gguf", tensors_per_shard=8)).fingerprint({})

    changed = copy.deepcopy(llama)
    changed.tensors["output.weight"][0][-1, -1] ^= 1
    assert fingerprint(llama, "one") == fingerprint(llama, "two") != fingerprint(changed, "one")


def test_the_tokenizer_template_end_tokens_and_sampling_defaults_are_the_files(llama, tmp_path, caplog):
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05, "mirostat": 2}
    changes = {f"general.sampling.{key}": value for key, value in sampling.items()}
    source = start(llama.save(tmp_path / "any name", changes | {"tokenizer.ggml.eot_token_id": 3}))
    assert list(load_tokenizer(source, required=True).encode("hi", add_special_tokens=True)) == [1, 260]
    assert source.chat_templates() == {"default": TEMPLATE}
    assert source.config([]).eos_tokens == {EOS, 3}
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    assert read_sampling_defaults(source) == expected | {"banned_tokens": []}
    assert "mirostat, which Trunkline does not apply" in caplog.text


@pytest.mark.parametrize(
    ("opening", "changes", "starts"),
    [
        ("", {}, 1),
        ("{{ bos_token }}", {}, 1),
        ("<s>", {}, 1),
        ("", {"add_bos_token": False}, 0),
        ("{{ bos_token }}", {"add_bos_token": False}, 1),
        ("", {"add_bos_token": None, "pre": "llama-bpe"}, 1),
        ("", {"add_bos_token": None, "pre": "qwen2"}, 0),
    ],
)
def test_a_chat_has_one_start_token_if_the_file_or_its_template_asks(
    llama, tmp_path, opening, changes, starts
):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    changes["tokenizer.chat_template"] = opening + "{{ messages[0].content }}"
    source = start(llama.save(tmp_path / "model.gguf", changes))
    tokenizer = load_tokenizer(source, required=True)
    template = load_template(source, None).for_vocabulary(tokenizer.added_tokens)
    text = template.render(Chat([{"role": "user", "content": "<s>"}]))  # a user's spelling of it is only text
    tokens, _ = tokenizer.for_markup(template.markup).encode_with_cuts(text, ())
    assert list(tokens) == [BOS] * starts + list(map(save_byte_tokenizer(tmp_path).token_to_id, "<s>"))


def test_gemma_3_gets_no_space_before_its_text_from_a_file_that_does_not_say(tmp_path):
    file, vocabulary = TinyGguf("gemma3"), sentencepiece()
    source = start(file.save(tmp_path / "model.gguf", vocabulary))
    tokens = load_tokenizer(source, required=True).encode("hi", add_special_tokens=False)
    assert [vocabulary["tokenizer.ggml.tokens"][token] for token in tokens] == ["hi"]


def test_an_ollama_blob_without_a_template_says_how_to_chat(llama, tmp_path, caplog):
    blob = llama.save(tmp_path / "blobs" / f"sha256-{'5e' * 32}", {"tokenizer.chat_template": None})
    blob.with_name(f"sha256-{'7a' * 32}").write_text("{{ if .System }}{{ .System }}{{ end }}")
    assert start(blob.parent).chat_templates() == {}
    assert "Go template" in caplog.text
    assert "--chat-template" in caplog.text
    save_byte_tokenizer(tmp_path)
    assert start(blob, tokenizer=tmp_path).chat_templates() == {"default": TEMPLATE}


@pytest.mark.parametrize("name", ["mistral-v7-tekken", ""])
def test_a_templates_name_is_not_taken_for_the_template(llama, tmp_path, caplog, name):
    path = llama.save(tmp_path / "model.gguf", {"tokenizer.chat_template": name})
    with pytest.raises(RequestError, match="no chat template"):
        load_template(start(path), None).render(Chat([{"role": "user", "content": "hi"}]))
    assert (f"only names its chat template, as {name!r}" in caplog.text) == bool(name)
    save_byte_tokenizer(tmp_path)
    assert start(path, tokenizer=tmp_path).chat_templates() == {"default": TEMPLATE}


class TestAnotherTokenizer:
    def test_takes_the_place_of_one_that_cannot_be_rebuilt(self, llama, tmp_path):
        path = llama.save(tmp_path / "model.gguf", {"tokenizer.ggml.pre": "new"})
        with pytest.raises(StartupError, match="--tokenizer"):
            start(path)
        expected = save_byte_tokenizer(tmp_path, template="other").encode("hi there").ids
        source = start(path, tokenizer=tmp_path)
        assert (
            list(load_tokenizer(source, required=True).encode("hi there", add_special_tokens=True))
            == expected
        )
        assert source.chat_templates() == {"default": TEMPLATE}

    def test_serves_a_safetensors_model_that_has_none(self, tmp_path):
        save_byte_tokenizer(tmp_path)
        source = start(save_tiny_llama(tmp_path / "model"), tokenizer=tmp_path)
        assert source.special_tokens()["eos_token"] == "</s>"
        with pytest.raises(StartupError, match="260 tokens are not the model's 1,000"):
            start(save_tiny_llama(tmp_path / "larger", vocab_size=1000), tokenizer=tmp_path)

    def test_is_refused_if_it_is_missing_or_another_models(self, llama, tmp_path):
        path = llama.save(tmp_path / "model.gguf")
        with pytest.raises(StartupError, match=r"--tokenizer .* has no tokenizer\.json"):
            start(path, tokenizer=tmp_path)
        with pytest.raises(StartupError, match=r"--tokenizer .* is not a folder"):
            start(path, tokenizer=path)
        save_sentencepiece_tokenizer(tmp_path)
        with pytest.raises(StartupError, match=r"--tokenizer .* has another vocabulary"):
            start(path, tokenizer=tmp_path)


def test_a_draft_model_needs_the_same_vocabulary_in_either_format(llama, tmp_path):
    path, folder = llama.save(tmp_path / "model.gguf"), save_tiny_llama(tmp_path / "folder")
    for model, draft in [(path, folder), (folder, path)]:
        save_byte_tokenizer(folder)
        start(model, speculate="draft", draft_model=draft)
        save_sentencepiece_tokenizer(folder)
        with pytest.raises(StartupError, match="another vocabulary"):
            start(model, speculate="draft", draft_model=draft)
    with pytest.raises(StartupError, match="not an EAGLE-3 head"):
        start(path, speculate="eagle3", draft_model=path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'.*runs llama, "),
        ({"general.architecture": "a\nb"}, r"architecture 'a\\nb'"),
        ({"general.architecture": "clip"}, "not a language model.*projector"),
        ({"general.type": "adapter"}, "not a language model.*adapter"),
        ({"prism.hadamard.version": 1}, "rotated weights"),
        ({"llama.expert_count": 8}, "llama.expert_count 8"),
        ({"llama.final_logit_softcapping": 30.0}, "softcapping 30"),
        ({"llama.attention.causal": False}, "causal False"),
        ({"llama.attention.value_length": 16}, "value_length 16"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"head_count_kv \[2, 1\]"),
        ({"llama.attention.head_count_kv": 4}, "unusable value"),
        ({"llama.rope.dimension_count": 16}, "dimension_count 16"),
        ({"llama.rope.scaling.type": "longrope"}, "type 'longrope'"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base nan"),
        ({"llama.context_length": None}, "lacks llama.context_length"),
        ({"llama.embedding_length": "wide"}, "embedding_length 'wide'"),
        ({"llama.feed_forward_length": 64}, r"ffn_gate.weight of shape \(160, 96\), but implies \(64, 96\)"),
        ({"llama.block_count": 2**30}, "claims 1,073,741,824 layers"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2.attn_norm"),
        ({"llama.block_count": 1}, "tensor 'blk.1.*would not apply"),
        ({"tokenizer.ggml.tokens": None}, "--tokenizer"),
    ],
)
def test_metadata_that_cannot_be_run_rightly_is_refused(llama, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        start(llama.save(tmp_path / "model.gguf", changes))


@pytest.mark.parametrize(
    "name", ["blk.1.ffn_up.bias", "output.bias", "blk.0.attn_q.scale", "rope_freqs.weight"]
)
def test_a_tensor_that_would_be_ignored_is_refused(tmp_path, name):
    file = TinyGguf("qwen2", num_hidden_layers=2)
    file.add(name, [1.0] * 16)
    with pytest.raises(StartupError, match=f"'{name}'.*would not apply"):
        start(file.save(tmp_path / "model.gguf"))


def test_a_window_is_refused_where_the_family_has_none_unless_it_hides_nothing(tmp_path):
    file = TinyGguf("lfm2")
    start(file.save(tmp_path / "model.gguf", {"lfm2.attention.sliding_window": 8192}))
    with pytest.raises(StartupError, match="sliding_window 512"):
        start(file.save(tmp_path / "model.gguf", {"lfm2.attention.sliding_window": 512}))


def test_files_that_are_cut_off_missing_or_mixed_up_are_named(llama, tmp_path):
    llama.save(tmp_path / "model.gguf", tensors_per_shard=8)
    first, second, third = sorted(tmp_path.iterdir())
    with pytest.raises(StartupError, match="one of 3 shards, which are found by their names"):
        start(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(StartupError, match=f"{third} is cut off.*Download it again"):
        start(first)
    shutil.copy(second, third)
    with pytest.raises(StartupError, match=f"{third} is not shard 3 of 3"):
        start(first)
    second.unlink()
    with pytest.raises(StartupError, match=f"{second.name} is missing"):
        start(first)


def test_what_is_no_model_is_refused_without_asking_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({}))
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "empty.gguf").touch()
    refusals = {
        "config.json": "not a GGUF file",
        "page.gguf": "not a GGUF file: it is a web page",
        "pointer.gguf": "git lfs pull",
        "empty.gguf": "it is empty",
        "hf.co/owner/repo:Q4_K_M": "web address.*OWNER/REPOSITORY:TAG",
        "https://models.invalid/model.gguf": "web address",
        "typo.gguf": "does not exist",
        "qwen3:8b": "ollama show --modelfile qwen3:8b",
    }
    for name, message in refusals.items():
        with pytest.raises(StartupError, match=message):
            open_source(name)
