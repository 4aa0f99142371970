from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.text.vocabulary import save_byte_tokenizer
from trunkline.records import Namespace
from trunkline.sources.folder import FolderSource
from trunkline.text import tokenization_cache
from trunkline.text.encoders import RawEncoder
from trunkline.text.tokenizer import FileTokenizer, load_tokenizer

ANN, BOB = Namespace("ann"), Namespace("bob")
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("<s>>", special=True, normalized=False),
    AddedToken("<l>", special=True, normalized=False, lstrip=True),
    AddedToken("<r>", special=True, normalized=False, rstrip=True),
    AddedToken("<lr>", special=True, normalized=False, lstrip=True, rstrip=True),
    AddedToken("<w>", special=True, normalized=False, single_word=True),
    AddedToken("<n>", special=True, normalized=True),
    AddedToken("END", special=True, normalized=False),
    AddedToken("b<s", normalized=False),  # undoes a special token that it overlaps
    AddedToken("aa", normalized=False, single_word=True),
    AddedToken("\n\n", normalized=False),
    AddedToken("a b", normalized=True),
]
FRAGMENTS = [token.content for token in ADDED] + [
    "a",
    "b",
    "A",
    " ",
    "  ",
    "\n",
    "<",
    ">",
    "é",
    "\u0301",
    "🙂",
]
# Each kind's normalizer and pre-tokenizer.
KINDS = {
    "byte_level": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix_space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "metaspace_first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "metaspace_always": (None, pre_tokenizers.Metaspace(prepend_scheme="always")),
    "prepended": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "stripped": (
        normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()]),
        pre_tokenizers.BertPreTokenizer(),
    ),
}


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """The library's tokenizer, and ours from the same file."""
    merges = [("▁", "a"), ("Ġ", "a"), ("a", "b"), ("▁", "▁"), ("Ġ", "Ġ")]
    pieces = ["?!", "▁", " ", "\n", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    library = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, unk_token="?!"))
    library.normalizer, library.pre_tokenizer = KINDS[request.param]
    library.add_tokens(ADDED)
    marks = [(name, library.token_to_id(name)) for name in ("<s>", "END")]
    library.post_processor = processors.TemplateProcessing(single="END <s> $A END", special_tokens=marks)
    path = tmp_path_factory.mktemp("vocabulary") / "tokenizer.json"
    library.save(str(path))
    return Tokenizer.from_file(str(path)), FileTokenizer(FolderSource(path.parent).tokenizer_json(), None)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join), st.booleans())
def test_remembered_ids_and_cuts_are_the_librarys(pair, text, add_special_tokens):
    library, ours = pair
    expected = library.encode(text, add_special_tokens=add_special_tokens).ids
    assert list(ours.encode(text, add_special_tokens=add_special_tokens, namespace=ANN)) == expected

    bare, cuts = library.encode(text, add_special_tokens=False), range(len(text) + 1)
    tokens, lengths = ours.encode_with_cuts(text, cuts, namespace=ANN)
    ends = [end for _, end in bare.offsets]
    assert list(tokens) == bare.ids
    if ends == sorted(ends):  # tokens that swallow whitespace can overlap
        assert lengths == [bisect_right(ends, cut) for cut in cuts]


@pytest.fixture
def tokenizer(tmp_path):
    save_byte_tokenizer(tmp_path)
    return load_tokenizer(FolderSource(tmp_path), required=True)


@pytest.fixture
def tokenized(monkeypatch):
    """The sections that reach the library."""
    texts, tokenize = [], RawEncoder.encode

    def spy(self, text, **options):
        texts.append(text)
        return tokenize(self, text, **options)

    monkeypatch.setattr(RawEncoder, "encode", spy)
    return texts


def test_the_next_turn_tokenizes_only_its_news_wherever_the_cut_was(tokenizer, tokenized):
    first = "<s>" + "rules " * 50_000 + "</s>"
    tokenizer.encode_with_cuts(first, [99], namespace=ANN)
    tokenized.clear()
    assert tokenizer.count_if_far_over(first + "more", 100_000, namespace=ANN) is None
    assert tokenizer.encode_with_cuts(first + "more", [103], namespace=ANN)[1] == [101]
    tokenizer.encode_with_cuts(first + "more", [], namespace=ANN)
    assert tokenized == ["</s>more"]


def test_a_namespace_recalls_only_its_own_texts_until_its_tenant_is_forgotten(tokenizer, tokenized):
    def is_recalled(namespace):
        tokenized.clear()
        tokenizer.encode("secret", add_special_tokens=True, namespace=namespace)
        return not tokenized

    namespaces = [ANN, Namespace("ann", "salt"), BOB]
    assert [is_recalled(namespace) for namespace in namespaces] == [False, False, False]
    tokenizer.forget("ann")
    assert [is_recalled(namespace) for namespace in namespaces] == [False, False, True]


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(tokenization_cache, "MAX_BYTES", 20_000)


def test_threads_that_overflow_the_memory_get_the_right_ids(small_cache, tokenizer, tokenized):
    texts = [f"<s>{n % 7}</s>{n}<|turn|>{'x' * n}" for n in range(300)]

    def encode(text, namespace=ANN):
        return tokenizer.encode(text, add_special_tokens=False, namespace=namespace)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, texts)) == [encode(text, None) for text in texts]
    tokenized.clear()
    encode(texts[0])
    assert "</s>0<|turn|>" in tokenized
