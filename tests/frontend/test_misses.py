from array import array

import pytest

from tests.text.vocabulary import save_byte_tokenizer
from trunkline.frontend.misses import describe_miss
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import Options, Request
from trunkline.messages import EXCERPT_TOKENS, Miss, Submit
from trunkline.records import Sampling, common_length
from trunkline.sources.folder import FolderSource
from trunkline.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    save_byte_tokenizer(folder, merges=[("o", "k")])
    return load_tokenizer(FolderSource(folder), required=True)


def detail(tokenizer, now, before, reason="diverged"):
    known = common_length(now, before)
    miss = Miss(reason, known * (reason == "diverged"), known, before[known : known + EXCERPT_TOKENS])
    return describe_miss(
        miss, PreparedRequest(Request(now, Options(), ""), Submit(0, now, Sampling(1))), tokenizer
    )["detail"]


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        ("It is 10:41. Be very brief.", "It is 10:40. Be very brief.", "'10:41' was '10:40'"),
        ("On 2031-01-02", "On 2030-12-31", "'2031-01-02' was '2030-12-31'"),
        (
            "un café noir et chaud",
            "un cafè noir et chaud",
            "'café' was 'cafè'",
        ),  # they part inside a character
        ("One.\r\nTwo and three", "One.\nTwo and three", r"'\r\n' was '\n'"),
        ("Be very brief and kind.", "Be brief and kind.", "'very brief and ' was 'brief and '"),
        ("👍 thanks a lot", "🎉 thanks a lot", "'👍' was '🎉'"),
        (
            "We are 👩\u200d👩\u200d👧",
            "We are 👩\u200d👩\u200d👦",
            "'👩\u200d👩\u200d👧' was '👩\u200d👩\u200d👦'",
        ),
        ("👍🏽", "👍🏿", "'👍🏽' was '👍🏿'"),
        ("🇩🇪🇫🇷", "🇩🇪🇫🇮", "'🇫🇷' was '🇫🇮'"),
        ("\U0001fa77", "\U0001fa75", "'\U0001fa77' was '\U0001fa75'"),  # newer than Python 3.11's tables
        ("שָׁלוֹם", "שָׁלוֹשׁ", "'שָׁלוֹם' was 'שָׁלוֹשׁ'"),
        ("किताब है", "किताबें है", "'किताब' was 'किताबें'"),
        ("a\u202eb c d", "a b c d", r"'\u202e' was ' '"),
        ("a\xa0b c d", "a b c d", r"'\xa0' was ' '"),
        ("caf\xe9", "cafe\u0301", r"'caf\xe9' was 'cafe\u0301'"),  # these would look the same
        ("it's", "it\\s", r""""'" was '\\'"""),
        ("0" * 40 + "1" * 40, "0" * 40 + "2" * 40, f"'…{'0' * 30}{'1' * 29}…' was '…{'0' * 30}{'2' * 29}…'"),
    ],
)
def test_a_difference_is_quoted_in_whole_words(tokenizer, now, before, expected):
    sides = [tokenizer.encode(text, add_special_tokens=False) for text in (now, before)]
    assert detail(tokenizer, *sides) == f"prompt: {expected}"


def test_the_same_text_in_other_tokens_shows_where_they_are_cut(tokenizer):
    dash, o, k, ok = (tokenizer.encode(text, add_special_tokens=False)[0] for text in ("-", "o", "k", "ok"))
    assert detail(tokenizer, array("i", [dash, ok]), array("i", [dash, o, k])) == "prompt: 'ok' was 'o|k'"


def test_a_loss_is_followed_by_the_difference_after_it(tokenizer):
    sides = [tokenizer.encode(text, add_special_tokens=False) for text in ("It is 10:41", "It is 10:40")]
    assert detail(tokenizer, *sides, "evicted") == (
        "prompt: 10 tokens from 'It is 10:41' were cached, and have been evicted; "
        "then at token 10, prompt: '10:41' was '10:40'"
    )


@pytest.mark.parametrize("character", ["ש", "世", "👍", "e\u0301", "👩\u200d👩\u200d👧", "🇫🇷"])
def test_no_quote_begins_or_ends_inside_a_character(tokenizer, character):
    for shift in range(len(character.encode())):
        texts = [f"{character * 30}{'x' * shift}{digit}{'x' * shift}{character * 30}" for digit in "12"]
        now, before = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        known = common_length(now, before)
        job = PreparedRequest(Request(now, Options(), ""), Submit(0, now, Sampling(1)))
        miss = Miss("evicted", shift, known, before[known : known + EXCERPT_TOKENS])
        quotes = describe_miss(miss, job, tokenizer)["detail"].split("'")[1::2]
        assert len(quotes) == 3
        assert quotes[0].startswith(character)
        assert set("".join(quote.replace(character, "") for quote in quotes)) <= set("x12…")


def test_a_reply_that_ended_inside_a_character_is_quoted_as_far_as_it_is_whole(tokenizer):
    now, before = (tokenizer.encode(text, add_special_tokens=False) for text in ("so, 👍", "so, 🎉"))
    assert detail(tokenizer, now, before[:-1]) == "prompt: '👍' was ''"


def test_a_quote_that_its_tokens_cut_short_says_so(tokenizer):
    now, before = (
        tokenizer.encode(text, add_special_tokens=False)
        for text in ("مرحبا بكم في هذا العالم الجميل " * 9, "x")
    )
    assert detail(tokenizer, now, before).endswith("…' was 'x'")
    assert detail(tokenizer, now, array("i"), "new").endswith("…'")
