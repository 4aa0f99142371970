import pytest

from tests.mock_hub import MockHub
from tests.retrieval.tiny import write_json
from trunkline.errors import StartupError
from trunkline.retrieval.client import fetch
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
    assert fetch("org/model") == fetch(str(tmp_path / "model")) == size
    assert sorted(name for _, name in hub.sent) == sorted(TEXT + WEIGHTS)
    hub.down = True
    assert fetch("org/model") == size


def test_weights_that_were_never_downloaded_give_the_hubs_reason(hub):
    model_kind("org/model")
    hub.down = True
    with pytest.raises(StartupError, match="down for repairs"):
        fetch("org/model")


def test_a_model_without_weights_is_refused(tmp_path):
    write_json(tmp_path / "config.json", {})
    with pytest.raises(StartupError, match="has no safetensors"):
        fetch(str(tmp_path))
