from random import Random

import pytest

from tests.sources.gguf.vocabularies import ADDED, merge_by_score, rebuild, sentencepiece
from trunkline.errors import StartupError


def assert_merges_by_score(scores, texts):
    metadata = sentencepiece(scores)
    tokenizer, pieces = rebuild(metadata), metadata["tokenizer.ggml.tokens"]
    for text in texts:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert [pieces[token] for token in tokens] == merge_by_score(text, scores), text


@pytest.mark.parametrize("seed", range(10))
def test_random_scores_give_sentencepieces_tokens(seed):
    random, pieces = Random(seed), list("▁abé")
    for _ in range(80):
        pieces.append("".join(random.choices(pieces[:30], k=2)))
    pieces = list(dict.fromkeys(pieces))
    scores = dict(zip(pieces, random.sample(range(-999, 0), len(pieces)), strict=True))
    parts = [*"  aaabbé你\n", *pieces[4:10], *ADDED]
    assert_merges_by_score(scores, ("".join(random.choices(parts, k=size % 30)) for size in range(120)))


@pytest.mark.parametrize("lengths", [range(1, 17), (1, 2, 4, 8), (1, 2, 3, 5, 6)])
@pytest.mark.parametrize("score", [0, -1e9])
def test_runs_of_spaces_with_one_score_merge_from_the_left(lengths, score):
    scores = {"▁" * length: score for length in lengths} | {"a": -2, "▁a": -1}
    assert_merges_by_score(scores, (" " * length + end for length in range(40) for end in ("", "a")))


def test_equal_scores_are_accepted_where_their_order_cannot_matter():
    scores = dict.fromkeys(["▁", *"abcd", "ab", "cd"], -1) | {"bc": -2}
    assert_merges_by_score(scores, ["abcd", "cdab", "bcdabc"])


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        (
            dict.fromkeys(["a", "b", "ab", "ba"], -1000),
            "overlapping tokens 'ba' and 'ab' have the same score",
        ),
        ({"a": -1, "ab": -2}, "needs the character 'b'"),
        ({"a": float("nan")}, "not a number"),
    ],
)
def test_scores_that_no_list_of_merges_can_express_are_refused(scores, reason):
    with pytest.raises(StartupError, match=f"{reason}.*--tokenizer"):
        rebuild(sentencepiece(scores))
