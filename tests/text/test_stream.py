import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.vocabulary import save_byte_tokenizer, save_sentencepiece_tokenizer
from trunkline.sources.folder import FolderSource
from trunkline.text.stream import Detokenizer, StopScanner
from trunkline.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return save_byte_tokenizer(folder, merges=[("a", "Ã")]), load_tokenizer(
        FolderSource(folder), required=True
    )


def pieces_of(tokenizer, tokens, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@given(tokens=st.lists(st.integers(0, 270), max_size=30), skip=st.booleans())
def test_any_tokens_stream_to_the_text_that_the_library_decodes(byte_level, tokens, skip):
    reference, tokenizer = byte_level
    assert "".join(pieces_of(tokenizer, tokens, skip)) == reference.decode(tokens, skip_special_tokens=skip)


def test_a_split_character_appears_with_its_last_byte(byte_level):
    _, tokenizer = byte_level
    tokens = tokenizer.encode("aé🙂", add_special_tokens=False)
    assert pieces_of(tokenizer, tokens) == ["a", "é", "", "", "", "🙂", ""]


def test_sentencepiece_output_keeps_the_space_that_parts_it_from_the_prompt(tmp_path):
    save_sentencepiece_tokenizer(tmp_path)
    tokenizer = load_tokenizer(FolderSource(tmp_path), required=True)
    tokens = tokenizer.encode("hi hié", add_special_tokens=True)
    assert pieces_of(tokenizer, tokens) == ["", " hi", " hi", "", "é", ""]


@settings(deadline=None, derandomize=True)
@given(pieces=st.lists(st.text("ab", max_size=3)), stops=st.lists(st.text("ab", min_size=1), max_size=3))
def test_text_is_cut_at_the_first_stop_and_held_back_no_longer_than_needed(pieces, stops):
    scanner, seen, shown = StopScanner(stops), "", ""
    for piece in pieces:
        seen += piece
        shown += scanner.add(piece)
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert scanner.stopped
            assert shown == seen[: min(starts)]
            return
        undecided = [at for at in range(len(seen)) if any(stop.startswith(seen[at:]) for stop in stops)]
        assert shown == seen[: min(undecided, default=len(seen))]
    assert not scanner.stopped
    assert shown + scanner.flush() == seen


def test_a_token_costs_no_more_for_the_text_that_is_held():
    stops = [f"{'a' * 500}{number:03}{'a' * 497}" for number in range(256)]
    scanner, calls = StopScanner(stops), []
    assert scanner.add("a" * 500 + "007" + "a" * 300) == ""
    sys.setprofile(lambda frame, event, _: calls.append(event) if event == "c_call" else None)
    try:
        shown = [scanner.add("aaaa") for _ in range(40)]
    finally:
        sys.setprofile(None)
    assert not any(shown)
    assert len(calls) < 40 * 20
    assert (scanner.add("a" * 40), scanner.found) == ("", stops[7])
