"""Models in this process, against the library and against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from transformers import AutoModel, AutoTokenizer, BertForMaskedLM

from tests.retrieval.tiny import (
    MAX_TOKENS,
    add_modules,
    letters,
    save_bert,
    save_embedder,
    save_reranker,
    write_json,
)
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import save_tiny_llama, tiny_config
from trunkline.errors import StartupError
from trunkline.retrieval.loading import load_model
from trunkline.retrieval.messages import Failure, Item, Task, TooLong
from trunkline.settings import Settings
from trunkline.sources.kinds import model_kind


def load(folder, kind="embedding"):
    return load_model(Settings(model=str(folder), device="cpu"), kind)


def embed(model, texts):
    return np.array(
        [json.loads(each.embedding) for each in model.run([Item(Task(), text) for text in texts])]
    )


def hidden_states(folder, text):
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    return AutoModel.from_pretrained(folder)(tokens["input_ids"]).last_hidden_state[0].detach()


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def test_a_plain_encoder_gives_the_mean_of_its_tokens(tmp_path):
    texts = [letters(3), letters(30)]
    model = load(save_bert(tmp_path, BertForMaskedLM))
    expected = [hidden_states(tmp_path, text).mean(0) for text in texts]
    np.testing.assert_allclose(embed(model, texts), expected, atol=1e-4)
    (unit,) = model.run([Item(Task(normalize=True), texts[0])])
    np.testing.assert_allclose(json.loads(unit.embedding), expected[0] / expected[0].norm(), atol=1e-4)


def save_decoder(folder):
    save_byte_tokenizer(save_tiny_llama(folder))
    write_json(
        folder / "tokenizer_config.json", {"pad_token": "</s>", "tokenizer_class": "TokenizersBackend"}
    )
    return add_modules(folder, tiny_config("llama").hidden_size, "lasttoken")


def test_a_decoder_gives_its_last_token_whatever_it_is_batched_with(tmp_path):
    texts = ["hi", "a rather longer text"]
    model = load(save_decoder(tmp_path))
    expected = [torch.nn.functional.normalize(hidden_states(tmp_path, text)[-1], dim=0) for text in texts]
    np.testing.assert_allclose(embed(model, texts), expected, atol=1e-4)


def test_a_decoder_reranks_by_its_logits_for_yes_and_no(tmp_path):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }};{% endfor %}"
    (save_decoder(tmp_path / "base") / "chat_template.jinja").write_text(template)
    modules = [Transformer(str(tmp_path / "base"), transformer_task="text-generation"), LogitScore(7, 8)]
    CrossEncoder(modules=modules).save(str(tmp_path / "saved"), create_model_card=False)
    assert model_kind(str(tmp_path / "saved")) == "rerank"
    documents = ["no", "a longer one"]
    outputs = load(tmp_path / "saved", "rerank").run([Item(Task(query="why"), text) for text in documents])
    tokenizer, network = AutoTokenizer.from_pretrained(tmp_path / "base"), modules[0].model
    for text, output in zip(documents, outputs, strict=True):
        tokens = tokenizer(f"query: why;document: {text};", add_special_tokens=False, return_tensors="pt")
        logits = network(tokens["input_ids"]).logits[0, -1].detach()
        assert output.score == pytest.approx(float((logits[7] - logits[8]).sigmoid()), abs=1e-4)
        assert output.tokens == tokens["input_ids"].numel()


def test_each_item_of_a_slice_gets_its_own_prompt_and_counts_it(tmp_path):
    edit_json(save_embedder(tmp_path) / "config_sentence_transformers.json", default_prompt_name="query")
    text = letters(MAX_TOKENS - 3)
    items = [Item(Task(input_type=kind), each) for kind in (None, "document") for each in ("a b", text)]
    *outputs, refused = load(tmp_path).run(items)
    expected = SentenceTransformer(str(tmp_path)).encode(["q a b", f"q {text}", "p p a b"], prompt="")
    np.testing.assert_allclose([json.loads(each.embedding) for each in outputs], expected, atol=1e-5)
    assert [each.tokens for each in outputs] == [5, MAX_TOKENS, 6]
    assert refused == TooLong(f"{MAX_TOKENS + 1} tokens")


def test_a_text_that_is_read_only_in_part_never_passes_for_whole(tmp_path):
    text = "a" + " " * 100_000 + "b"
    refused, cut = load(save_embedder(tmp_path)).run([Item(Task(), text), Item(Task(truncate=True), text)])
    assert refused == TooLong("100002 characters")
    assert cut.truncated


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
def test_a_limit_in_a_models_processing_options_is_its_context(tmp_path):
    options = {"processing_kwargs": {"text": {"max_length": 10}}}
    write_json(save_embedder(tmp_path) / "sentence_bert_config.json", options)
    assert load(tmp_path).run([Item(Task(), letters(9))]) == [TooLong("11 tokens")]


def test_a_static_model_reads_past_its_tokenizers_limit(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_bert(tmp_path / "base")).backend_tokenizer
    tokenizer.enable_truncation(10)
    static = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=4)])
    static.save(str(tmp_path / "saved"), create_model_card=False)
    (output,) = load(tmp_path / "saved").run([Item(Task(), letters(100))])
    assert (output.tokens, output.truncated) == (100, False)


def test_a_text_that_gives_nan_fails_alone(tmp_path):
    weights = load_file(save_embedder(tmp_path) / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][-1] = torch.nan  # of "z"
    save_file(weights, tmp_path / "model.safetensors")
    good, bad = load(tmp_path).run([Item(Task(), "a b"), Item(Task(), "a z")])
    assert np.linalg.norm(json.loads(good.embedding)) == pytest.approx(1)
    assert bad == Failure("the model failed: its output is not a number")


def test_weights_that_would_be_made_up_are_refused(tmp_path):
    with pytest.raises(StartupError, match="weights lack classifier"):
        load(save_bert(tmp_path), "rerank")
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    with pytest.raises(StartupError, match=r"weights lack encoder\.layer\.2"):
        load(tmp_path)


def test_a_classifier_is_no_rerank_model(tmp_path):
    with pytest.raises(StartupError, match="3 labels"):
        load(save_reranker(tmp_path, labels=3), "rerank")


@pytest.mark.parametrize("named_in", ["config.json", "modules.json"])
def test_a_models_own_code_is_never_run(tmp_path, named_in):
    (save_embedder(tmp_path) / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if named_in == "config.json":
        edit_json(tmp_path / named_in, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    else:
        write_json(tmp_path / named_in, [{"idx": 0, "name": "0", "path": "", "type": "custom.Module"}])
    with pytest.raises(StartupError, match="code of its own"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_decoder_is_not_run_without_the_code_that_it_was_trained_with(tmp_path):
    edit_json(save_decoder(tmp_path) / "config.json", auto_map={"AutoModel": "custom.BidirectionalModel"})
    with pytest.raises(StartupError, match="code of its own"):
        load(tmp_path)


class _Touch:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return Path.touch, (self._path,)


def test_a_pickle_may_hold_only_tensors_whatever_the_model_asks(tmp_path):
    expected = embed(load(save_embedder(tmp_path)), ["a b"])
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_allclose(embed(load(tmp_path), ["a b"]), expected, atol=1e-6)
    torch.save({"weight": _Touch(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    write_json(tmp_path / "sentence_bert_config.json", {"model_args": {"weights_only": False}})
    with pytest.raises(StartupError, match="cannot load"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
