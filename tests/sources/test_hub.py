"""What is fetched from the hub, in which order, and what its refusals tell the user."""

import re
import shutil
from importlib import import_module

import pytest
import torch
from huggingface_hub import constants

from tests.engine.rig import Rig, random_tokens
from tests.gguf_files import TinyGguf
from tests.mock_hub import TOKEN, MockHub, commit_of
from tests.models.rig import edit_config
from tests.speculation.heads import PlainHead
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import Oracle, save_tiny, tiny_config
from trunkline import LLM
from trunkline.engine.fetching import fetch_models
from trunkline.errors import StartupError
from trunkline.settings import Settings
from trunkline.sources.hub import locate_model
from trunkline.sources.opening import open_source


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = save_tiny("llama", tmp_path_factory.mktemp("saved"), num_hidden_layers=6)
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def oracle(saved):
    return Oracle(saved)


@pytest.fixture
def hub(tmp_path, monkeypatch, saved):
    """Holds org/model."""
    with MockHub() as hub:
        hub.repositories["org/model"] = shutil.copytree(saved, tmp_path / "model")
        hub.replace_the_real_one(monkeypatch, tmp_path)
        yield hub


def fetch(revision=None, **options):
    source = open_source("org/model", revision=revision)
    drafter = fetch_models(Settings(model="org/model", **options), source)
    return source.path, drafter and drafter.path


def test_only_weights_that_are_missing_get_a_progress_bar(hub, monkeypatch, capsys):
    monkeypatch.setattr(
        import_module("huggingface_hub.utils.tqdm"), "are_progress_bars_disabled", lambda _: False
    )
    fetch()
    assert set(re.findall(r"Fetching \d+ files", capsys.readouterr().err)) == {"Fetching 1 files"}
    fetch()
    assert "Fetching" not in capsys.readouterr().err


def test_a_gated_repository_says_why_and_what_to_do(hub, monkeypatch):
    hub.gated.add("org/model")
    message = f"gated.*Access to model org/model is restricted.*{hub.url}/org/model.*HF_TOKEN"
    with pytest.raises(StartupError, match=message):
        fetch()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert (fetch()[0] / "model.safetensors").is_file()


def test_a_private_or_missing_repository_and_a_bad_token(hub, monkeypatch):
    hub.private.add("org/model")
    for name in ("org/model", "org/mdoel"):
        with pytest.raises(StartupError, match=f"{name} is not a folder.*Check the name.*private.*HF_TOKEN"):
            locate_model(name)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(StartupError, match=r"Invalid credentials.*token has expired") as refusal:
        fetch()
    assert "hf_expired" not in str(refusal.value)


@pytest.mark.parametrize(("outage", "message"), [("offline", "HF_HUB_OFFLINE"), ("down", "501.*for repairs")])
def test_without_the_hub_only_what_is_downloaded_runs(hub, monkeypatch, outage, message):
    def cut_off(is_cut):
        hub.down = is_cut and outage == "down"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_cut and outage == "offline")

    for weights in (False, True):
        cut_off(True)
        with pytest.raises(StartupError, match=message):
            fetch()
        cut_off(False)
        folder = fetch()[0] if weights else locate_model("org/model")
    cut_off(True)
    assert fetch()[0] == folder


def test_only_the_weights_that_are_loaded_are_fetched_and_every_template(hub, tmp_path):
    model = hub.repositories["org/model"]
    sharded = save_tiny("llama", tmp_path / "sharded", max_shard_size="900KB")
    shards = sorted(f"org/sharded/{path.name}" for path in sharded.glob("*.safetensors"))
    for path in sharded.glob("model*"):
        shutil.copy(path, model)
    extras = [
        "consolidated.safetensors",
        "model.fp16.safetensors",
        "pytorch_model.bin",
        "original/params.json",
    ]
    for path in [folder / name for folder in (model, sharded) for name in extras]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tools")
    hub.repositories["org/sharded"] = sharded
    folder, _ = fetch(speculate="draft", draft_model="org/sharded")
    assert len(shards) > 1
    assert hub.weights_sent() == ["org/model/model.safetensors", *shards]
    assert (folder / "additional_chat_templates/tool_use.jinja").read_text() == "tools"
    assert not (folder / "original").exists()


def write(name):
    return lambda folder: (folder / name).write_text("{}")


def become(family, **options):
    return tiny_config(family, **options).save_pretrained


def pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    index = '{"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}'
    (folder / "model.safetensors.index.json").write_text(index)


UNRUNNABLE = {
    "not a text decoder": lambda folder: edit_config(folder, model_type="t5"),
    "quantization_config": lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}),
    "hf_quant_config.json": write("hf_quant_config.json"),
    "adapter_config.json": write("adapter_config.json"),
    "'dynamic' is not supported": lambda folder: edit_config(folder, rope_scaling={"type": "dynamic"}),
    "9 of 8 experts": become("qwen3_moe", num_experts_per_tok=9),
    "not causal": become("bert"),
    "no safetensors": pickle,
    "lacks second.safetensors": lose_a_shard,
    "is an EAGLE-3 head": lambda folder: edit_config(folder, draft_vocab_size=64),
}


@pytest.mark.parametrize("role", ["model", "draft model"])
@pytest.mark.parametrize("message", UNRUNNABLE)
def test_a_model_that_cannot_run_is_refused_before_any_weights_come(hub, saved, tmp_path, role, message):
    hub.repositories["org/small"] = shutil.copytree(saved, tmp_path / "small")
    UNRUNNABLE[message](hub.repositories["org/model" if role == "model" else "org/small"])
    with pytest.raises(StartupError, match=message):
        fetch(speculate="draft", draft_model="org/small")
    assert hub.weights_sent() == []


def test_settings_and_drafters_that_do_not_fit_are_refused_before_any_weights_come(hub, oracle, tmp_path):
    hub.repositories |= {
        "org/head": PlainHead(oracle.model).save(tmp_path / "head", target_hidden_size=4096),
        "org/hybrid": save_tiny("lfm2", tmp_path / "hybrid"),
        "org/phi": save_tiny("phi3_longrope", tmp_path / "phi", num_hidden_layers=1),
    }
    for message, options in {
        "past the model's context": {"max_model_len": 9000},
        "for another model": {"speculate": "eagle3", "draft_model": "org/head"},
        "recurrent or sliding-window": {"speculate": "draft", "draft_model": "org/hybrid"},
        "longrope": {"speculate": "draft", "draft_model": "org/phi"},
    }.items():
        with pytest.raises(StartupError, match=message):
            fetch(**options)
    assert hub.weights_sent() == []


def test_a_head_s_pickle_is_fetched_only_if_it_has_no_safetensors(hub, oracle, tmp_path, monkeypatch):
    head = PlainHead(oracle.model, vocabulary=[7, 50, 211], theta=1e4, dtype=torch.float16)
    hub.repositories["org/pickled"] = head.save(tmp_path / "pickled", "authors")
    hub.repositories["org/both"] = head.save(head.save(tmp_path / "both", "authors"))
    for name in ("org/pickled", "org/both"):
        folder, _ = fetch(speculate="eagle3", draft_model=name)
    sent = ["org/both/model.safetensors", "org/model/model.safetensors", "org/pickled/pytorch_model.bin"]
    assert hub.weights_sent() == sent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    rig = Rig(folder, speculate="eagle3", draft_model="org/pickled", draft_steps=2)
    rig.ask(random_tokens(40, 0), 4).assert_matches(oracle)


def test_the_library_fetches_weights_only_for_a_model_with_a_tokenizer(hub, saved, tmp_path):
    options = {"device": "cpu", "threads": 1, "cache_tokens": 256}
    ignored = shutil.ignore_patterns("tokenizer*")
    hub.repositories["org/mute"] = shutil.copytree(saved, tmp_path / "mute", ignore=ignored)
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        LLM("org/mute", **options)
    LLM("org/model", **options).close()
    assert hub.weights_sent() == ["org/model/model.safetensors"]


class TestRevision:
    @pytest.fixture
    def branch(self, hub, saved, tmp_path):
        """Its config and its weights differ from those of main."""
        folder = save_tiny("llama", tmp_path / "branch", num_hidden_layers=1)
        save_byte_tokenizer(folder)
        hub.revisions["org/model", "refs/pr/1"] = folder
        return folder

    def test_every_file_is_the_revisions_with_or_without_the_hub(self, hub, saved, branch, monkeypatch):
        folders = {"refs/pr/1": branch, commit_of(branch): branch, "main": saved}
        for is_offline in (False, True):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
            for revision, folder in folders.items():
                for name in ("config.json", "model.safetensors"):
                    assert (fetch(revision)[0] / name).read_bytes() == (folder / name).read_bytes()
        with pytest.raises(StartupError, match=r"downloaded at revision 'v2'.*HF_HUB_OFFLINE"):
            fetch("v2")

    def test_the_engine_runs_it_beside_mains_drafter_and_tokenizer(self, hub, saved, branch):
        hub.repositories["org/small"] = saved
        options = {"tokenizer": "org/small", "speculate": "draft", "draft_model": "org/small", "threads": 1}
        with LLM("org/model", revision="refs/pr/1", dtype="float32", cache_tokens=256, **options) as llm:
            reply = llm.generate([5, 6, 7], max_tokens=1, temperature=0, logprobs=0)
        expected = Oracle(branch).logprobs([5, 6, 7])[-1].max()
        assert reply.logprobs[0].logprob == pytest.approx(float(expected), abs=1e-3)

    def test_an_unknown_one_and_a_local_model_are_refused(self, hub, saved):
        for name in ("org/model", "org/model:Q8_0"):
            with pytest.raises(StartupError, match=r"org/model has no revision 'v9'.*--revision"):
                open_source(name, revision="v9")
        with pytest.raises(StartupError, match="--revision is for a model on the hub"):
            open_source(str(saved), revision="v1")
        for revision in ("", "v 1", "/v1", "../v1"):
            with pytest.raises(StartupError, match="--revision takes a branch"):
                Settings(model="org/model", revision=revision)


class TestGguf:
    NAMES = (
        "Model-Q4_K_M.gguf",
        "Model-UD-Q4_K_M.gguf",
        "Model-IQ4_K_M.gguf",
        "Model-UD-Q4_K_XL.gguf",
        "model.bf16.gguf",
        "model.f16.gguf",
        "mmproj-Model-Q4_K_M.gguf",
        "small-Q2_K.gguf",
        "large-Q2_K.gguf",
    )
    SHARDS = tuple(f"Q8_0/Model-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3))

    @pytest.fixture
    def folder(self, hub, tmp_path):
        hub.repositories["org/gguf"] = folder = tmp_path / "gguf"
        file = TinyGguf(num_hidden_layers=2)
        for name in self.NAMES:
            file.save(folder / name, {"general.name": name})
        file.save(folder / "Q8_0/Model-Q8_0.gguf", tensors_per_shard=8)
        (folder / "config.json").write_text('{"model_type": "llama"}')
        return folder

    def test_only_the_files_with_the_tag_are_fetched(self, hub, folder):
        files_by_tag = {
            "": ["Model-Q4_K_M.gguf"],
            ":UD-Q4_K_M": ["Model-UD-Q4_K_M.gguf"],
            ":q4_k_xl": ["Model-UD-Q4_K_XL.gguf"],
            ":F16": ["model.f16.gguf"],
            ":small-Q2_K.gguf": ["small-Q2_K.gguf"],
            ":q8_0": list(self.SHARDS),
        }
        for tag, files in files_by_tag.items():
            hub.sent.clear()
            assert open_source(f"org/gguf{tag}").path.match(files[0])
            assert sorted(name for _, name in hub.sent) == files

    def test_a_tag_that_finds_no_one_model_gets_the_choices(self, hub, folder):
        (folder / "Model-Q4_K_M.gguf").unlink()
        (folder / "Model-UD-Q4_K_M.gguf").unlink()
        (folder / self.SHARDS[1]).unlink()
        refusals = {
            "org/gguf": "org/gguf:TAG, with one of 'IQ4_K_M', 'Q2_K', 'Q8_0', 'UD-Q4_K_XL', 'bf16', 'f16'$",
            "org/gguf:Q4_K": "has no Q4_K file",
            "org/gguf:Q2_K": "several.*'large-Q2_K.gguf', 'small-Q2_K.gguf'",
            "org/gguf:Q8_0": "lacks the shard.*00002-of",
            "org/model:Q8_0": "has no GGUF model",
            "org/ggfu:Q8_0": "Check the name",
        }
        for name, message in refusals.items():
            with pytest.raises(StartupError, match=message):
                open_source(name)
        assert not hub.sent

    def test_safetensors_are_preferred_unless_there_is_a_tag(self, hub, folder):
        shutil.copy(folder / "Model-Q4_K_M.gguf", hub.repositories["org/model"])
        assert open_source("org/model:Q4_K_M").path.name == "Model-Q4_K_M.gguf"
        assert (fetch()[0] / "model.safetensors").is_file()

    @pytest.mark.parametrize(("outage", "message"), [("offline", "HF_HUB_OFFLINE"), ("down", "for repairs")])
    def test_without_the_hub_only_what_is_downloaded_runs(self, hub, folder, monkeypatch, outage, message):
        paths = {name: open_source(name).path for name in ("org/gguf", "org/gguf:Q8_0")}
        hub.down = outage == "down"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
        assert {name: open_source(name).path for name in paths} == paths
        with pytest.raises(StartupError, match=message):
            open_source("org/gguf:F16")

    def test_a_revision_has_its_own_files_and_format(self, hub, folder, monkeypatch):
        hub.revisions["org/model", "v2"] = folder  # main has safetensors, and no GGUF file
        fetch()
        for is_offline in (False, True):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
            for tag, name in {"": "Model-Q4_K_M.gguf", ":F16": "model.f16.gguf"}.items():
                path = open_source(f"org/model{tag}", revision="v2").path
                assert path.read_bytes() == (folder / name).read_bytes()

    def test_a_tokenizer_is_fetched_without_its_models_weights(self, hub, folder):
        source = open_source("org/gguf", tokenizer="org/model")
        assert source.tokenizer_json().text == (hub.repositories["org/model"] / "tokenizer.json").read_text()
        assert not hub.weights_sent()
