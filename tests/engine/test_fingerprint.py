"""Stored state is given up exactly where the same files now compute something else."""

import json
import shutil

import pytest

from tests.gguf_files import WIDE, TinyGguf
from tests.models.rig import edit_config
from tests.speculation.heads import PlainHead
from tests.tiny import FAMILIES, Oracle, save_tiny, tiny_config
from trunkline.engine.fetching import fetch_models
from trunkline.engine.fingerprint import kv_fingerprint, revisions
from trunkline.settings import Settings
from trunkline.sources.folder import FolderSource
from trunkline.sources.gguf.source import GgufSource
from trunkline.sources.opening import open_source
from trunkline.sources.revisions import BY_FAMILY

IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("model"), num_hidden_layers=8)


def is_revised(folder, head=None):
    options = {"speculate": "eagle3", "draft_model": str(head)} if head else {}
    return bool(
        revisions(Settings(model=str(folder), **options), FolderSource(folder), head and FolderSource(head))
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_model_keeps_its_state_unless_it_now_caches_a_latent(tmp_path, family):
    tiny_config(family).save_pretrained(tmp_path)
    assert is_revised(tmp_path) == (family in ("deepseek_v3", "glm4_moe_lite"))


@pytest.mark.parametrize(
    ("other_file", "indexed", "revised"),
    [
        ("consolidated.safetensors", False, False),
        ("model.safetensors", True, False),
        ("old.safetensors", False, True),
        ("model-00001-of-00001.safetensors", True, True),
    ],
)
def test_other_weights_beside_the_whole_file(folder, tmp_path, other_file, indexed, revised):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / other_file).touch()
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": other_file}}))
    assert is_revised(tmp_path) == revised


def test_scaling_that_was_passed_over(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, rope_scaling={"type": "linear", "factor": 2.0})
    assert is_revised(tmp_path)
    edit_config(tmp_path, rope_parameters=None)
    assert not is_revised(tmp_path)


@pytest.mark.parametrize(
    ("layout", "options", "config", "revised"),
    [
        ("specforge", {}, {}, False),
        ("specforge", {"aux_layers": [2, 4, 5]}, {}, False),
        ("speculators", {"aux_layers": [2, 4, 5]}, {}, False),
        ("specforge", {}, {"eagle_config": {IDS: [2, 4, 5]}, "trunkline_format": 1}, False),
        ("specforge", {}, {"eagle_config": {IDS: [2, 4, 5]}}, True),
        ("specforge", {}, {IDS: [1, 4, 5]}, True),
        ("speculators", {"head_norms": True}, {}, True),
    ],
    ids=str,
)
def test_heads(folder, tmp_path, layout, options, config, revised):
    head = PlainHead(Oracle(folder).model, **options).save(tmp_path, layout, **config)
    assert is_revised(folder, head) == revised


LLAMA = {"model_type": "llama", "num_hidden_layers": 8, "vocab_size": 64, "hidden_size": 32}
LLAMA |= {"intermediate_size": 64, "num_attention_heads": 2}
HEAD = LLAMA | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "fc_norm": True}
FILES = {
    "whole/config.json": json.dumps(LLAMA),
    "whole/model.safetensors": "weights",
    "sharded/config.json": json.dumps(LLAMA),
    "sharded/model.safetensors.index.json": json.dumps({"weight_map": {"a": "a.safetensors", "b": "in/b"}}),
    "sharded/a.safetensors": "first",
    "sharded/in/b": "second",
    "sharded/unused.safetensors": "unused",
    "head/config.json": json.dumps(HEAD),
    "head/pytorch_model.bin": "pickle",
}
STORED = [
    ("whole", {}, "fd09ecb96061"),
    ("sharded", {}, "fb8beb392f69"),
    ("whole", {"load_format": "dummy"}, "ebf5381cdaaa"),
    ("whole", {"quantize": "int8"}, "916f4385b9b2"),
    ("whole", {"speculate": "draft", "draft_model": "sharded"}, "6dc46deeac53"),
    ("whole", {"speculate": "eagle3", "draft_model": "head"}, "65971a412294"),
    ("whole", {"speculate": "eagle3", "draft_model": "head", "load_format": "dummy"}, "9cb412ff8edf"),
]


@pytest.fixture
def fingerprint_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)

    def fingerprint_of(model, options):
        settings, source = Settings(model=model, **options), open_source(model)
        return kv_fingerprint(settings, source, fetch_models(settings, source), "bfloat16", "cpu").hex()[:12]

    return fingerprint_of


@pytest.mark.parametrize(("model", "options", "stored"), STORED, ids=str)
def test_fingerprints_stay_as_earlier_versions_stored_them(fingerprint_of, model, options, stored):
    assert fingerprint_of(model, options) == stored


@pytest.mark.parametrize(("family", "changed"), [("qwen3", 0), ("eagle3", 2), ("llama", 7), (None, 7)])
def test_a_new_revision_changes_only_the_fingerprints_it_names(fingerprint_of, monkeypatch, family, changed):
    if family:
        monkeypatch.setitem(BY_FAMILY, family, ["a fix"])
    else:
        monkeypatch.setattr("trunkline.sources.revisions.EVERY_MODEL", ["layout 2"])
    assert sum(fingerprint_of(model, options) != stored for model, options, stored in STORED) == changed


def test_int4_has_its_own_which_follows_the_rounding(fingerprint_of, monkeypatch):
    before = fingerprint_of("whole", {"quantize": "int4"})
    assert before not in [stored for *_, stored in STORED]
    monkeypatch.setattr("trunkline.engine.fingerprint.ROUNDING_REVISION", 0)
    assert fingerprint_of("whole", {"quantize": "int4"}) != before
    assert all(fingerprint_of(model, options) == stored for model, options, stored in STORED)


def test_int8_kv_has_its_own_which_follows_its_revision(fingerprint_of, monkeypatch):
    before = fingerprint_of("whole", {"kv_cache_dtype": "int8"})
    assert before not in [stored for *_, stored in STORED]
    monkeypatch.setattr("trunkline.engine.fingerprint.INT8_KV_REVISION", 0)
    assert fingerprint_of("whole", {"kv_cache_dtype": "int8"}) != before
    assert all(fingerprint_of(model, options) == stored for model, options, stored in STORED)


@pytest.mark.parametrize(
    ("kind", "by_device", "by_rounding"), [("F16", 0, 0), ("Q4_K", 1, 0), ("IQ2_S", 1, 1)]
)
@pytest.mark.parametrize("is_drafter", [False, True])
def test_a_gguf_files_follows_what_is_done_with_its_types(
    folder, tmp_path, monkeypatch, kind, by_device, by_rounding, is_drafter
):
    file = GgufSource(TinyGguf("llama", [kind], **WIDE).save(tmp_path / "model.gguf"))
    sources = (FolderSource(folder), file) if is_drafter else (file, None)
    settings = Settings(model="tiny", **{"speculate": "draft", "draft_model": "small"} if is_drafter else {})
    before = kv_fingerprint(settings, *sources, "bfloat16", "cpu")
    assert (kv_fingerprint(settings, *sources, "bfloat16", "cuda") != before) == by_device
    monkeypatch.setattr("trunkline.engine.fingerprint.ROUNDING_REVISION", 0)
    assert (kv_fingerprint(settings, *sources, "bfloat16", "cpu") != before) == by_rounding
