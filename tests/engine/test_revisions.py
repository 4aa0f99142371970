"""Stored state is given up exactly where the same files now compute something else."""

import json
import shutil

import pytest

from tests.models.rig import edit_config
from tests.speculation.heads import PlainHead
from tests.tiny import FAMILIES, Oracle, save_tiny, tiny_config
from trunkline.engine.revisions import revisions
from trunkline.settings import Settings

IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("model"), num_hidden_layers=8)


def is_revised(folder, head=None):
    options = {"speculate": "eagle3", "draft_model": str(head)} if head else {}
    return bool(revisions(Settings(model=str(folder), **options), folder, head))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_model_keeps_its_state(tmp_path, family):
    tiny_config(family).save_pretrained(tmp_path)
    assert not is_revised(tmp_path)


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
        ("specforge", {"taps": [2, 4, 5]}, {}, False),
        ("speculators", {"taps": [2, 4, 5]}, {}, False),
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
