import asyncio
import shutil
import sys
from unittest.mock import Mock

import pytest

from tests.mock_hub import MockHub
from tests.retrieval.tiny import write_json
from trunkline.errors import StartupError
from trunkline.records import ALONE
from trunkline.retrieval.client import fetch
from trunkline.server.models.retrieval import RetrievalModel
from trunkline.settings import Settings
from trunkline.sources.kinds import model_kind

TEXT = ["config.json", "modules.json", "vocab.txt", "1_Pooling/config.json", "2_Dense/config.json"]
WEIGHTS = ["model.safetensors", "2_Dense/pytorch_model.bin"]
UNUSED = ["pytorch_model.bin", "tf_model.h5", "train.py", "onnx/model.onnx", "onnx/config.json"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in TEXT + WEIGHTS + UNUSED:
        write_json(tmp_path / "model" / name, {"name": name})
    with MockHub() as hub:
        hub.replace_the_real_one(monkeypatch, tmp_path)
        hub.repositories["org/model"] = tmp_path / "model"
        yield hub


def test_one_copy_of_each_modules_weights_is_downloaded_and_then_needs_no_hub(hub, tmp_path):
    size = sum((tmp_path / "model" / name).stat().st_size for name in WEIGHTS)
    assert fetch("org/model")[1] == fetch(str(tmp_path / "model"))[1] == size
    assert sorted(name for _, name in hub.sent) == sorted(TEXT + WEIGHTS)
    hub.down = True
    assert fetch("org/model")[1] == size


def test_without_the_extra_nothing_is_downloaded_and_the_error_says_how_to_install_it(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(StartupError, match=r"pip install 'trunkline\[embeddings\]'"):
        fetch("org/model")
    assert hub.sent == []


def test_a_model_that_is_loaded_again_has_the_same_weights_whatever_the_hub_has(hub, tmp_path, monkeypatch):
    model = RetrievalModel(Settings(model="org/model", served_model_name="embed"), "embedding", bool)
    monkeypatch.setattr("trunkline.server.models.retrieval.RetrievalClient", client := Mock())

    async def weights_of_a_stay():
        await model.fetch()
        await model.start(ALONE)
        await model.stop()
        folder, _ = fetch(client.call_args.args[0].model)
        return (folder / "model.safetensors").read_bytes()

    first = asyncio.run(weights_of_a_stay())
    hub.repositories["org/model"] = newer = shutil.copytree(tmp_path / "model", tmp_path / "newer")
    (newer / "model.safetensors").write_bytes(b"trained further")
    assert (fetch("org/model")[0] / "model.safetensors").read_bytes() == b"trained further"
    assert asyncio.run(weights_of_a_stay()) == first


def test_weights_that_were_never_downloaded_give_the_hubs_reason(hub):
    model_kind("org/model")
    hub.down = True
    with pytest.raises(StartupError, match="down for repairs"):
        fetch("org/model")


def test_a_model_without_weights_is_refused(tmp_path):
    write_json(tmp_path / "config.json", {})
    with pytest.raises(StartupError, match="has no safetensors"):
        fetch(str(tmp_path))
