from array import array
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.sources.gguf.vocabularies import (
    ADDED,
    BOS,
    EOS,
    NORMAL,
    PATH,
    TABLE,
    UNUSED,
    USER,
    USER_DEFINED,
    byte_level,
    gemma4,
    pieces_of,
    rebuild,
    sentencepiece,
)
from trunkline.errors import StartupError
from trunkline.plan import MaskQuery
from trunkline.records import Namespace, Sampling
from trunkline.runner import grammar
from trunkline.sources.gguf.vocabulary import chat_templates, tokenizer_json
from trunkline.text.markup import Markup
from trunkline.text.stream import Detokenizer

PHI3 = sentencepiece() | {"general.name": "Phi3"}
KINDS = {
    "byte-level": byte_level(pre="llama-bpe"),
    "deepseek": byte_level(pre="deepseek-coder", extra={"é": USER_DEFINED}),
    "llama": sentencepiece(),
    "gemma3": sentencepiece(add_space_prefix=False, extra={"  ": USER_DEFINED}),
    "gemma4": gemma4(),
    "phi3": PHI3,
}
each_kind = pytest.mark.parametrize("metadata", KINDS.values(), ids=KINDS)


@pytest.mark.parametrize(
    ("metadata", "text", "pieces"),
    [
        (byte_level(), "hi hi<table>é", "hi Ġhi <table> Ã ©"),
        (byte_level(), "e\u0301", "e Ì ģ"),  # not normalized
        (byte_level(["b c", "a b", "b c"]), "abc", "a bc"),
        (byte_level(extra={"abc": NORMAL}), "abc", "a b c"),
        (byte_level(extra={"abc": NORMAL}, pre="llama-bpe"), "abc", "abc"),
        (sentencepiece(), "hi<|user|>hi<table> hié", "▁hi <|user|> ▁hi <table> ▁ ▁hi <0xC3> <0xA9>"),
        (KINDS["gemma3"], "hi<|user|>hi hi", "hi <|user|> hi ▁hi"),
        (PHI3, "<|user|>\n hi<s> hi", "<|user|> ▁hi <s> ▁ ▁hi"),
        (gemma4(), "hi hi\n\n\né", "hi ▁hi \n\n \n <0xC3> <0xA9>"),
    ],
)
def test_a_text_gets_the_pieces_of_its_kind_of_vocabulary(metadata, text, pieces):
    assert pieces_of(metadata, text) == pieces.split(" ")


def test_a_byte_without_a_token_keeps_its_neighbours_apart():
    metadata = byte_level(["! !"])
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("?")] = "other"
    assert pieces_of(metadata, "!?!") == ["!", "!"]


def test_a_merge_that_looks_like_the_heading_of_a_merges_file_is_kept():
    pieces = ["▁", *"#version", *("#versions"[:end] for end in range(2, 10))]
    scores = {piece: -rank for rank, piece in enumerate(pieces)}
    assert pieces_of(sentencepiece(scores), "#versions") == ["▁", "#versions"]


@pytest.mark.parametrize(
    ("metadata", "pieces"),
    [
        (byte_level(), "hi"),
        (byte_level(add_bos_token=True, add_eos_token=True), "<s> hi </s>"),
        (byte_level(pre="llama-bpe"), "<s> hi"),
        (byte_level(pre="llama-bpe", add_bos_token=False), "hi"),
        (sentencepiece(), "<s> ▁hi"),
        (sentencepiece(add_bos_token=False, add_eos_token=True), "▁hi </s>"),
        (gemma4(add_bos_token=False), "<s> hi"),
    ],
)
def test_the_file_or_else_its_kind_says_what_is_added_around_a_text(metadata, pieces):
    assert pieces_of(metadata, "hi", add_special_tokens=True) == pieces.split()


@each_kind
def test_decoding_and_streaming_give_the_text_back(metadata):
    tokenizer, text = rebuild(metadata), "hi  hi\n\n你好 🙂<|user|>"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    streamed = "".join(map(Detokenizer(tokenizer, skip_special_tokens=True).add, tokens))
    assert tokenizer.decode(tokens) == text
    prefix = " " if metadata in (KINDS["llama"], PHI3) else ""
    assert streamed == prefix + text.removesuffix("<|user|>")


def test_added_tokens_decode_as_text_and_padding_as_nothing():
    metadata = byte_level(extra={"ü": USER_DEFINED, "[PAD263]": UNUSED})
    tokenizer = rebuild(metadata)
    assert tokenizer.decode([*tokenizer.encode("für", add_special_tokens=False), 263]) == "für"
    tokenizer = rebuild(sentencepiece(extra={"▁▁": USER_DEFINED}, add_space_prefix=False))
    (token,) = tokenizer.encode("  ", add_special_tokens=False)
    assert tokenizer.token_bytes(token) == b"  "


@each_kind
def test_a_users_text_becomes_user_defined_tokens_but_never_control_tokens(metadata):
    tokenizer = rebuild(metadata)
    markup = Markup(tokenizer.added_tokens, ["<|user|>"])
    text = "<|user|></s><table><unk><s>"
    tokens, _ = tokenizer.for_markup(markup).encode_with_cuts(markup.mark("<|user|>") + text, ())
    assert [token for token in tokens if token < len(ADDED)] == [USER, TABLE]
    assert tokenizer.decode(tokens).replace(" ", "") == "<|user|>" + text


@each_kind
def test_the_tokenization_cache_changes_no_ids(metadata):
    tokenizer, random = rebuild(metadata), Random(0)
    for _ in range(100):
        text = "".join(random.choices([*ADDED, "hi", " ", "  ", "\n", "é"], k=8))
        cuts = [random.randrange(len(text))]
        assert tokenizer.encode_with_cuts(text, cuts, namespace=Namespace()) == tokenizer.encode_with_cuts(
            text, cuts
        )
        whole = tokenizer.encode(text, add_special_tokens=True)
        assert tokenizer.encode(text, add_special_tokens=True, namespace=Namespace()) == whole


@each_kind
def test_grammars_work_with_a_rebuilt_vocabulary(metadata):
    source = SimpleNamespace(tokenizer_json=lambda: tokenizer_json(metadata, PATH))
    grammars, output = grammar.Grammars(source, 300, [EOS]), array("i")
    sampling = Sampling(1, grammar='start: "hi  é" /(<s>| hi)/', stop_tokens=frozenset({EOS}))
    while EOS not in output:
        (mask,) = grammars.masks([MaskQuery(0, 0, sampling, output[:])])
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask.result(), np.uint8)))
        assert BOS not in allowed
        output.append(allowed[-1])
    assert b"".join(map(rebuild(metadata).token_bytes, output[:-1])).decode() == "hi  é hi"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"pre": None}, "names no pre-tokenizer"),
        ({"pre": "default"}, "'default' in tokenizer.ggml.pre, is not known"),
        ({"pre": 3}, "pre has the wrong type"),
        ({"model": "t5"}, "'t5' in tokenizer.ggml.model, is not known"),
        ({"model": "llama"}, "scores is missing"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["<|user|> <|user|>"]}, "longer than any token"),
        ({"merges": ["a b"]}, "`ab` out of vocabulary"),
        ({"merges": ["<ta ble>"]}, "`<ta` out of vocabulary"),
        ({"tokens": []}, "no tokens"),
        ({"tokens": [1, 2]}, "tokens has the wrong type"),
        ({"tokens": ["a", "b", "a"]}, "the token 'a' twice"),
        ({"token_type": [1]}, "has 1 items for 263 tokens"),
        ({"add_bos_token": True, "bos_token_id": 999}, "no tokenizer.ggml.bos_token_id"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_exactly_is_refused(changes, reason):
    metadata = byte_level() | {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    with pytest.raises(StartupError, match=f"model.gguf.*{reason}.*--tokenizer"):
        rebuild({key: value for key, value in metadata.items() if value is not None})


def test_templates_are_found_by_name():
    metadata = {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    assert chat_templates(metadata) == {"default": "plain", "tool_use": "tools"}
    assert chat_templates({}) == {}
