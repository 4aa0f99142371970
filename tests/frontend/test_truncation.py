"""Which messages `truncation: "auto"` leaves out."""

import random
from array import array
from itertools import pairwise

import pytest

from tests.frontend.rig import Front, calling, say, tool
from tests.text.families import THINKING
from trunkline.errors import ContextError
from trunkline.frontend.next_turn import prepare_next_turn
from trunkline.records import common_length
from trunkline.server.anthropic.routes import read_messages

CONTEXT = 1024
SYSTEM = say("system", "Be brief.")
AUTO = {"truncation": "auto", "max_tokens": 20}


def turns(count, seed=0, longest=60):
    """Ends with a user's message."""
    rng = random.Random(seed)
    roles = ["user", "assistant"] * count
    return [say(role, f"{n}:" + "x" * rng.randrange(longest)) for n, role in enumerate(roles[:-1])]


@pytest.fixture
def front(tmp_path):
    return Front(tmp_path, context=CONTEXT)


def test_only_the_field_or_the_flag_turns_it_on(front, tmp_path):
    chat, flagged = [SYSTEM, *turns(30)], Front(tmp_path, context=CONTEXT, truncation="auto")
    assert (
        front.prepare(chat, truncation="auto").truncated_messages
        == flagged.prepare(chat).truncated_messages
        > 0
    )
    for each, fields in ((front, {}), (flagged, {"truncation": "disabled"})):
        with pytest.raises(ContextError):
            each.prepare(chat, **fields)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("max_tokens", [None, 20, 300, 10**6])
def test_a_growing_chat_stays_cut_at_one_place_and_costs_about_twice_its_tokens(front, seed, max_tokens):
    history, prompts, cuts = turns(60, seed), [], []
    for end in range(1, len(history) + 1, 2):
        job = front.prepare([SYSTEM, *history[:end]], truncation="auto", max_tokens=max_tokens)
        assert job.truncated_messages % 2 == 0
        assert job.submit.prompt == front.tokens([SYSTEM, *history[job.truncated_messages : end]])
        assert job.submit.sampling.max_tokens >= min(max_tokens or 100, 400)
        prompts.append(job.submit.prompt)
        cuts.append(job.truncated_messages)
    assert cuts == sorted(cuts)
    computed = sum(len(new) - common_length(old, new) for old, new in pairwise(prompts))
    new_tokens = sum(len(message["content"]) + len(message["role"]) + 4 for message in history)
    assert 1.3 < computed / new_tokens < 2.2


def test_a_chat_that_fits_with_its_reply_is_left_whole(front):
    chat = [SYSTEM, *turns(9)]
    room = CONTEXT - len(front.tokens(chat))
    assert [
        bool(front.prepare(chat, **AUTO | {"max_tokens": n}).truncated_messages) for n in (room, room + 1)
    ] == [False, True]


def test_a_pin_and_the_tools_stay(tmp_path):
    front, document = Front(tmp_path, THINKING, context=4096), [say("system", "d" * 2000)]
    front.pin(messages=document, tools=[tool("look")])
    job = front.prepare(history := turns(60), prefix="manual", **AUTO)
    assert job.truncated_messages
    assert job.submit.prompt == front.tokens(
        [*document, *history[job.truncated_messages :]], tools=[tool("look")]
    )


def test_no_call_is_parted_from_its_result(front):
    history = []
    for n in range(40):  # the user speaks between each call and its result
        history += [
            say("user", "go"),
            calling(f"{n}"),
            say("user", "wait"),
            say("tool", "r" * n, tool_call_id=f"{n}"),
        ]
        assert front.prepare(history, **AUTO).truncated_messages % 4 == 0
    assert front.prepare(history, **AUTO).truncated_messages > 100


@pytest.mark.parametrize("reasoning", ["", "hm" * 100])
def test_a_turn_that_alone_is_too_long_keeps_its_task_and_loses_its_oldest_calls(tmp_path, reasoning):
    front = Front(tmp_path, THINKING, context=(4 if reasoning else 2) * CONTEXT)
    opening, steps, cuts = [SYSTEM, *turns(3)], [], set()
    for n in range(40):
        steps += [
            calling(f"{n}") | {"reasoning_content": reasoning},
            say("tool", f"result {n}", tool_call_id=f"{n}"),
        ]
        job = front.prepare([*opening, *steps], **AUTO)
        cuts.add(job.truncated_messages)
    left_out = job.truncated_messages - 4
    assert job.submit.prompt == front.tokens([SYSTEM, opening[-1], *steps[left_out:]])
    assert (left_out % 2, 3 < len(cuts) < 10) == (0, True)


def test_messages_are_counted_and_named_as_the_caller_sent_them(front):
    history = []
    for n in range(20):
        result = {"type": "tool_result", "tool_use_id": f"{n}", "content": "r"}
        call = {"type": "tool_use", "id": f"{n}", "name": "look", "input": {}}
        answer = [result, {"type": "text", "text": "and more"}]
        history += [
            say("user", "go"),
            say("assistant", [call]),
            say("user", answer),
            say("assistant", "done"),
        ]
    history.append(say("user", "last", cache_control=None))
    job = front.prepare(history, read=read_messages, **AUTO)
    assert job.truncated_messages % 4 == 0 < job.truncated_messages
    assert job.submit.prompt == front.tokens(history[job.truncated_messages :], read=read_messages)
    assert job.place_of(3) == f"messages[{job.truncated_messages}]"


def test_a_cache_mark_moves_with_its_message_or_goes_with_it(front):
    history = turns(30)
    for message in (history[0], history[-1]):
        message["cache_control"] = {"type": "ephemeral"}
    job = front.prepare(history, **AUTO)
    assert job.submit.pins == front.prepare(history[job.truncated_messages :]).submit.pins
    assert len(job.submit.pins) == 1


@pytest.mark.parametrize("last", [say("user", "x" * CONTEXT), say("user", "x" * 5_000_000)])
def test_a_last_message_that_cannot_fit_is_still_refused(front, last):
    with pytest.raises(ContextError):
        front.prepare([SYSTEM, *turns(5)[:-1], last], **AUTO)


def test_a_history_of_any_length_is_cut(front):
    history = [say("user", "x" * 5_000_000), say("assistant", "long"), *turns(3000)]
    job = front.prepare(history, **AUTO)
    assert job.submit.prompt == front.tokens(history[job.truncated_messages :])


@pytest.mark.parametrize(("cache_tokens", "expected"), [(4 * CONTEXT, True), (CONTEXT, False)])
def test_the_next_cut_is_read_ahead_if_the_cache_has_room_for_both_histories(
    tmp_path, cache_tokens, expected
):
    front = Front(tmp_path, context=CONTEXT, cache_tokens=cache_tokens)
    history, cached, waits = [SYSTEM, *turns(40)], [array("i")], []
    for end in range(2, len(history), 2):
        job = front.prepare(history[:end], **AUTO)
        own = sum(len(message["content"]) + 15 for message in history[end - 2 : end])
        missing = len(job.submit.prompt) - max(common_length(each, job.submit.prompt) for each in cached)
        waits.append(missing > own + 15)
        output = front.tokenizer.encode(history[end]["content"] + "</s>", add_special_tokens=False)
        ahead = prepare_next_turn(front.preparer, job, history[end], output, ran_on=False)
        cached = [job.submit.prompt + output, *(turn.prompt for turn in ahead)]
    assert job.truncated_messages
    assert any(waits) != expected


def test_what_the_user_said_last_stays_even_beside_a_result(front):
    history = [say("user", "OLD TASK")]
    for n in range(30):
        call = {"type": "tool_use", "id": f"{n}", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": f"{n}", "content": f"result {n}."}
        words = [{"type": "text", "text": "NEW TASK"}] * (n == 3)
        history += [say("assistant", [call]), say("user", [result, *words])]
    job = front.prepare(history, read=read_messages, **AUTO)
    assert job.submit.prompt == front.tokens(
        [history[0], *history[7:9], *history[job.truncated_messages + 3 :]], read=read_messages
    )
    assert job.truncated_messages > 20


def test_the_system_prompt_stays_after_a_greeting_and_a_later_one_goes_with_its_turn(front):
    opening = [say("assistant", "Hello."), SYSTEM]
    history = [
        each for n in range(30) for each in (say("system", f"{n}"), say("user", "u"), say("assistant", "a"))
    ][:-1]
    job = front.prepare([*opening, say("user", "first"), *history], **AUTO)
    assert job.truncated_messages % 3 == 1
    assert job.submit.prompt == front.tokens([*opening, *history[job.truncated_messages - 1 :]])


def test_the_result_of_a_pinned_call_stays(front):
    front.pin(messages=(pinned := [say("user", "go"), calling("a")]))
    opening, history = [say("tool", "r", tool_call_id="a"), say("assistant", "Done.")], turns(30)
    job = front.prepare([*opening, *history], prefix="manual", **AUTO)
    assert job.truncated_messages
    assert job.submit.prompt == front.tokens([*pinned, *opening, *history[job.truncated_messages :]])
