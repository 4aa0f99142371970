import pytest
from transformers import PreTrainedTokenizerFast

from tests.text.vocabulary import save_byte_tokenizer
from trunkline.errors import RequestError, StartupError
from trunkline.records import Namespace
from trunkline.sources.folder import FolderSource
from trunkline.sources.hub import locate_model
from trunkline.text.stream import Detokenizer
from trunkline.text.template import Chat, load_template
from trunkline.text.tokenizer import load_tokenizer


def test_a_real_chat_gets_the_tokens_that_transformers_gives_it():
    folder = locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "Çà et là, 你好 🙂\n\n  It costs 12,345.60 at  10:41."}]
    tokenizer = load_tokenizer(FolderSource(folder), required=True)
    text = load_template(FolderSource(folder), None).render(Chat(messages))
    tokens = tokenizer.encode(text, add_special_tokens=False)

    # Not AutoTokenizer, whose GPT-2 class drops this model's rule that splits digits.
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)
    assert list(tokens) == expected["input_ids"]
    assert "".join(map(Detokenizer(tokenizer, skip_special_tokens=False).add, tokens)) == text


def test_a_tokenizer_saved_with_truncation_does_not_cut_prompts(tmp_path):
    saved = save_byte_tokenizer(tmp_path)
    saved.enable_truncation(4)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert (
        len(load_tokenizer(FolderSource(tmp_path), required=True).encode("x" * 50, add_special_tokens=False))
        == 50
    )


def test_a_huge_text_is_only_counted_until_it_cannot_fit(tmp_path):
    save_byte_tokenizer(tmp_path)
    tokenizer = load_tokenizer(FolderSource(tmp_path), required=True)
    assert 1000 < tokenizer.count_if_far_over("x" * 10**7, 1000) < 10**6
    assert tokenizer.count_if_far_over("x" * 200_000, 200_000) is None


def test_without_files_a_token_is_its_id_and_text_is_refused(tmp_path):
    tokenizer = load_tokenizer(FolderSource(tmp_path), required=False)
    assert tokenizer.decode([7, 42]) == "7 42 "
    with pytest.raises(RequestError, match="token ids"):
        tokenizer.encode("hello", add_special_tokens=True)
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        load_tokenizer(FolderSource(tmp_path), required=True)


def test_a_damaged_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        load_tokenizer(FolderSource(tmp_path), required=True)


def test_a_huge_text_is_counted_first_unless_it_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr("trunkline.text.tokenizer._SLICE_CHARS", 500)
    monkeypatch.setattr("trunkline.text.tokenizer._SAFE_BYTES", 1000)
    save_byte_tokenizer(tmp_path)
    tokenizer, text, ann = (
        load_tokenizer(FolderSource(tmp_path), required=True),
        "é" * 900 + "</s>",
        Namespace("ann"),
    )
    assert 800 < tokenizer.count_if_far_over(text, 800, namespace=ann) < 1801
    tokenizer.encode(text, add_special_tokens=False, namespace=ann)
    assert tokenizer.count_if_far_over(text + "more", 800, namespace=ann) is None
    assert tokenizer.count_if_far_over(text, 800, namespace=Namespace("bob")) > 800
