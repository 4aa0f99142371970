from array import array

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trunkline.plan import DraftSlots, Span
from trunkline.speculation.interface import Draft
from trunkline.speculation.lookup import Lookup


def draft_tokens(context, earlier=(), most=4):
    tokens = array("i", context)
    span = Span(
        np.zeros(len(tokens), np.int32), len(tokens) - 1, tokens[-1:], len(tokens) - 1, context=tokens
    )
    draft = Draft(span, DraftSlots(list(range(most)), [0.0] * most, array("i", earlier)))
    Lookup().grow([draft])
    tokens.append(0)  # fails if a view of it was kept
    return [draft_token.token for draft_token in draft.nodes]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_it_continues_the_latest_of_the_longest_matches(context):
    matches = [
        (length, end)
        for end in range(1, len(context))
        for length in range(1, end + 1)
        if context[end - length : end] == context[-length:]
    ]
    expected = (context[max(matches)[1] :] * 4)[:4] if matches else []
    assert draft_tokens(context) == expected


def test_a_long_match_is_found_behind_many_short_ones():
    assert draft_tokens([7, 8, 9, 1, 2, 3, 4, *[9, 5] * 500, 7, 8, 9]) == [1, 2, 3, 4]


def test_an_earlier_reply_is_followed_to_its_end_and_no_further():
    assert draft_tokens([6, 5, 1, 6], earlier=[1, 6, 2, 3, -1, 4, 4, -1]) == [2, 3]
