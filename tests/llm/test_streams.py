import gc
import re
import threading

import pytest

from tests.llm.support import ENDLESS, HI, is_idle, running
from trunkline import RequestError

SEEDED = {"max_tokens": 40, "seed": 3, "ignore_eos": True, "cache_prompt": False}


@pytest.mark.parametrize("prompt", ["Once", [5, 6, 7], HI], ids=["text", "ids", "chat"])
def test_the_pieces_add_up_to_the_reply_that_a_plain_call_gives(llm, prompt):
    options = SEEDED | {"n": 3, "logprobs": 2}
    expected = (llm.chat if prompt is HI else llm.generate)(prompt, **options)
    *pieces, last = llm.stream(prompt, **options)
    assert last.reply == expected
    assert not any(piece.reply for piece in pieces)
    for index, choice in enumerate(expected.choices):
        own = [piece for piece in [*pieces, last] if piece.index == index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [token for piece in own for token in piece.token_ids] == choice.token_ids
        assert [score for piece in own for score in piece.logprobs] == choice.logprobs
        assert [piece.finish_reason for piece in own] == [None] * 39 + ["length"]


def test_a_stop_string_is_never_shown(llm):
    a, b = llm.tokenize("ab", add_special_tokens=False)
    options = {"logit_bias": {a: 100, b: 97}, "stop": "ab", "seed": 1}
    pieces = list(llm.stream("x", **options))
    assert "".join(piece.text for piece in pieces) == "a" * (len(pieces) - 2)
    assert pieces[-1].reply.finish_reason == "stop"


def test_a_stream_takes_other_servers_constraints(llm):
    pieces = list(llm.stream(HI, guided_regex="[0-9]{1,9}", min_tokens=6))
    assert re.fullmatch("[0-9]{6,9}", "".join(piece.text for piece in pieces))
    assert list(llm.stream("x", grammar='root ::= "yes" | "no"'))[-1].reply.text in ("yes", "no")


def test_a_request_for_no_tokens_has_one_piece(llm):
    (piece,) = llm.stream("x", max_tokens=0)
    assert (piece.text, piece.reply.finish_reason) == ("", "length")


def test_leaving_the_loop_or_dropping_the_stream_cancels_the_request(llm):
    for _ in llm.stream("x", **ENDLESS):
        assert running(llm)
        break
    assert is_idle(llm)
    unread = llm.stream("x", **ENDLESS)
    assert not is_idle(llm)
    del unread
    assert is_idle(llm)
    with llm.stream("x", **ENDLESS) as stream:
        next(stream)
    assert is_idle(llm)
    assert list(stream) == []


def test_a_stream_may_be_collected_on_a_thread_that_holds_the_dispatchers_lock(llm):
    cycle = [llm.stream("x", **ENDLESS)]
    cycle.append(cycle)
    with llm._frontend.dispatcher._lock:
        del cycle
        gc.collect()
    assert is_idle(llm)


def test_another_thread_can_close_a_stream_that_is_being_read(llm):
    stream = llm.stream("x", **ENDLESS)
    next(stream)
    reader = threading.Thread(target=list, args=[stream])
    reader.start()
    stream.close()
    reader.join()
    assert is_idle(llm)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ("x", {"temprature": 1}, TypeError, "'temprature'"),
        ("x", {"tools": []}, TypeError, "'tools'"),
        (HI, {"temperature": -1}, RequestError, "temperature"),
        ([{"role": "robot"}], {}, RequestError, r"messages\[0\].role"),
        (["a", "b"], {}, RequestError, "one text"),
        ([HI, HI], {}, RequestError, "one list of messages"),
        ("x" * 3000, {}, RequestError, "too long"),
    ],
    ids=range(7),
)
def test_bad_arguments_raise_at_the_call(llm, prompt, options, error, words):
    with pytest.raises(error, match=words):
        llm.stream(prompt, **options)
