from itertools import combinations

import pytest

from tests.text.vocabulary import save_byte_tokenizer, save_sentencepiece_tokenizer
from trunkline.sources.folder import FolderSource
from trunkline.text.graphemes import excerpt
from trunkline.text.tokenizer import load_tokenizer

CHARACTERS = ["a", "👍🏽", "שָׁ", "世", "🇫🇷", "🇩🇪", "e\u0301", "👩\u200d👩\u200d👧", "1\ufe0f\u20e3", "각", "z"]


@pytest.fixture(scope="module", params=[save_byte_tokenizer, save_sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    request.param(folder)
    return load_tokenizer(FolderSource(folder), required=True)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def test_wherever_tokens_are_cut_each_character_is_shown_once_and_whole(tokenizer):
    tokens = encode(tokenizer, "".join(CHARACTERS))
    beginnings = {"".join(CHARACTERS[:count]) for count in range(len(CHARACTERS) + 1)}
    for first, second in combinations(range(1, len(tokens)), 2):
        shown = ""
        for start, end in ((0, first), (first, second), (second, len(tokens))):
            shown += excerpt(tokenizer, tokens[:start], tokens[start:end], [tokens[end:]], goes_on=False)
            assert shown in beginnings
        assert shown == "".join(CHARACTERS)


def test_an_excerpt_of_a_longer_text_ends_between_characters(tokenizer):
    tokens = encode(tokenizer, "".join(CHARACTERS) + "...")
    shown = {excerpt(tokenizer, tokens[:0], tokens[:end], goes_on=True) for end in range(len(tokens) + 1)}
    assert shown == {"".join(CHARACTERS[:count]) + "…" for count in range(len(CHARACTERS))}


def test_flags_keep_their_pairs_in_a_row_whose_start_is_out_of_sight(tokenizer):
    row, whole = (encode(tokenizer, "🇫🇷" * 8 + ending) for ending in ("", "🇩🇪 and so on"))
    for start in range(1, 12):
        for cut in range(len(row), len(row) + 8):
            assert excerpt(tokenizer, whole[start:cut], whole[cut:], goes_on=False) == "🇩🇪 and so on"


def test_a_letter_stays_before_a_fork_if_only_one_branch_puts_a_mark_on_it(tokenizer):
    shared, plain, marked = (encode(tokenizer, text) for text in ("ne", "ne!", "ne\u0301"))
    sequels = [marked[len(shared) :], plain[len(shared) :]]
    assert excerpt(tokenizer, shared[:0], shared, sequels, goes_on=False) == "ne"
    assert excerpt(tokenizer, shared, sequels[0], goes_on=False) == "e\u0301"


def test_a_byte_that_belongs_to_no_character_is_written_as_one(tokenizer):
    tokens = encode(tokenizer, "aשz")
    del tokens[-3]
    assert excerpt(tokenizer, tokens[:0], tokens, goes_on=False) == r"a\xa9z"
