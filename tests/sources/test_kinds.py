import pytest

from tests.mock_hub import MockHub
from tests.retrieval.tiny import write_json
from trunkline.engine.fetching import fetch_models
from trunkline.errors import StartupError
from trunkline.settings import Settings
from trunkline.sources.kinds import model_kind
from trunkline.sources.opening import open_source


def save_files(folder, model_type, architecture, pipeline=None):
    write_json(folder / "config.json", {"model_type": model_type, "architectures": [architecture]})
    if pipeline is not None:
        write_json(folder / "modules.json", [])
        write_json(folder / "config_sentence_transformers.json", pipeline)
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (("llama", "LlamaForCausalLM"), "language"),
        (("gpt2", "GPT2LMHeadModel"), "language"),
        (("gemma3", "Gemma3ForConditionalGeneration"), "language"),
        (("bert", "BertLMHeadModel"), "language"),
        (("bert", "BertModel"), "embedding"),
        (("xlm-roberta", "XLMRobertaForMaskedLM"), "embedding"),
        (("mpnet", "MPNetModel"), "embedding"),
        (("t5", "T5EncoderModel", {}), "embedding"),
        (("qwen3", "Qwen3ForCausalLM", {"model_type": "SentenceTransformer"}), "embedding"),
        (("qwen3", "Qwen3ForCausalLM", {"model_type": "CrossEncoder"}), "rerank"),
        (("bert", "BertForSequenceClassification"), "rerank"),
        (("qwen3", "Qwen3ForSequenceClassification"), "rerank"),
    ],
)
def test_a_folder_has_the_kind_that_its_small_files_state(tmp_path, files, kind):
    assert model_kind(str(save_files(tmp_path, *files))) == kind


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (("bert", "BertForTokenClassification"), "BertForTokenClassification"),
        (("bert", "BertForMaskedLM", {"model_type": "SparseEncoder"}), "SparseEncoder"),
    ],
)
def test_a_model_for_another_task_is_refused(tmp_path, files, named):
    with pytest.raises(StartupError, match=named):
        model_kind(str(save_files(tmp_path, *files)))


def test_a_gguf_file_is_a_language_model_and_a_missing_one_is_an_error(tmp_path):
    with pytest.raises(StartupError, match="does not exist"):
        model_kind(str(tmp_path / "model.gguf"))
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert model_kind(str(tmp_path / "model.gguf")) == model_kind(str(tmp_path)) == "language"


def test_a_kind_on_the_hub_costs_no_weights_and_is_remembered(tmp_path, monkeypatch):
    with MockHub() as hub:
        hub.replace_the_real_one(monkeypatch, tmp_path)
        hub.repositories["org/model"] = save_files(tmp_path / "model", "qwen3", "Qwen3ForCausalLM", {})
        assert model_kind("org/model") == "embedding"
        assert model_kind("org/model:Q4_K_M") == "language"
        assert hub.weights_sent() == []
        with pytest.raises(StartupError, match="Check the name"):
            model_kind("org/misspelled")
        hub.down = True
        assert model_kind("org/model") == "embedding"


@pytest.mark.parametrize(
    ("files", "kind"),
    [(("mpnet", "MPNetModel"), "embedding"), (("bert", "BertForSequenceClassification"), "rerank")],
)
def test_a_retrieval_model_that_is_given_as_model_is_refused_with_its_flag(tmp_path, files, kind):
    name = str(save_files(tmp_path, *files))
    with pytest.raises(StartupError, match=f"--extra-model {kind}="):
        fetch_models(Settings(model=name), open_source(name))
