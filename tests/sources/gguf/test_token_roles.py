import pytest

from tests.sources.gguf.vocabularies import (
    CONTROL,
    EOS,
    NORMAL,
    byte_level,
    metadata_of,
    pieces_of,
    rebuild,
    sentencepiece,
)
from trunkline.sources.gguf.vocabulary import end_tokens, special_tokens


@pytest.mark.parametrize(
    ("pieces", "named", "ends"),
    [
        ("a b c d", {"eos": 0, "eot": 1, "eom": 2, "bos": 3}, "a b c"),
        ("a <|eot_id|> <|eom_id|> <|start_header_id|>", {"eos": 0}, "a <|eot_id|> <|eom_id|>"),
        ("<eos> <end_of_turn> </s>", {"eos": 0}, "<eos> <end_of_turn>"),
        ("<eos> <turn|> <|tool_response> </s>", {"eos": 0}, "<eos> <turn|> <|tool_response>"),
        ("</s> <|end|> <|user|>", {}, "</s> <|end|>"),
        ("<|return|> <|call|> <|end|>", {"eos": 0}, "<|return|> <|call|>"),
        ("<|fim_prefix|> <|fim_pad|> <|file_sep|>", {}, "<|fim_pad|> <|file_sep|>"),
        ("a <PAD>", {"fim_pad": 0}, "a"),
        ("a b", {"eos": 2, "eot": "1", "eom": -1}, ""),
    ],
)
def test_a_reply_ends_at_named_tokens_and_at_known_spellings(pieces, named, ends):
    values = {"eos_token_id": None} | {f"{role}_token_id": token for role, token in named.items()}
    metadata = metadata_of("unknown to us", dict.fromkeys(pieces.split(), CONTROL), **values)
    assert [pieces.split()[token] for token in end_tokens(metadata)] == ends.split()


def test_a_file_without_tokens_still_names_its_end():
    metadata = {"tokenizer.ggml.eos_token_id": 7}
    assert (end_tokens(metadata), special_tokens(metadata)) == ([7], {})


def test_an_end_token_that_the_file_calls_ordinary_is_a_control_token():
    assert rebuild(byte_level(extra={"<|im_end|>": NORMAL})).added_tokens["<|im_end|>"] is True


def test_gemmas_turn_is_one_token_and_no_end_though_the_file_calls_it_ordinary():
    metadata = sentencepiece(extra={"<start_of_turn>": NORMAL}, add_space_prefix=False)
    assert pieces_of(metadata, "<start_of_turn>hi") == ["<start_of_turn>", "hi"]
    assert end_tokens(metadata) == [EOS]


def test_roles_have_transformers_names_and_only_sentencepiece_has_defaults():
    unnamed = {"bos_token_id": None, "eos_token_id": None, "padding_token_id": 3}
    assert special_tokens(byte_level(**unnamed)) == {"pad_token": "<|user|>"}
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert special_tokens(sentencepiece(**unnamed)) == {"pad_token": "<|user|>", **defaults}
