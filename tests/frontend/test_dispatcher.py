"""Orders of events that a real engine gives only by chance."""

from array import array

import pytest

from trunkline.errors import EngineError, GenerationError
from trunkline.frontend.dispatcher import EventDispatcher
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import Options, Request
from trunkline.messages import Abort, Failed, Flushed, Generated, Progress, Report, Stats, Submit
from trunkline.records import Sampling
from trunkline.text.reply import ReplyPart
from trunkline.text.tokenizer import IdTokenizer


def make_job(request_id, choices=1, **options):
    prompt = array("i", [1])
    return PreparedRequest(
        Request(prompt, Options(**options), "team"), Submit(request_id, prompt, Sampling(9), choices)
    )


def ignore(generation, event):
    pass


def test_a_stop_string_aborts_only_its_choice_and_later_tokens_are_not_counted():
    sent = []
    dispatcher = EventDispatcher(sent.append, IdTokenizer())
    generation = dispatcher.submit(make_job(0, choices=2, stop=["6 7"]), ignore)
    events = [Generated(0, 1, [5, 6, 7, 8], None, None), Generated(0, 1, [9], None, None)]
    dispatcher.dispatch(Report(events, Stats()))
    assert sent[1:] == [Abort(0, 1)]
    assert generation.choices[1].take() == ([ReplyPart("text", "5 ")], [5, 6, 7], [], [0, 2, 4], "stop")
    assert not generation.ended

    dispatcher.dispatch(Report([Generated(0, 0, [6], None, "length")], Stats()))
    assert generation.choices[0].take().parts == [ReplyPart("text", "6 ")]
    assert (generation.ended, generation.output_tokens) == (True, 4)


def test_a_request_leaves_the_queue_once_however_it_goes():
    dispatcher = EventDispatcher(lambda command: None, IdTokenizer())
    jobs = [make_job(request_id) for request_id in range(4)]
    generations = [dispatcher.submit(job, ignore) for job in jobs]
    dispatcher.abort(jobs[0])
    events = [
        Progress(0, 1, 0, 0),
        Progress(1, 1, 0, 0),
        Progress(1, 1, 0, 1),
        Failed(2, "not_finite", "NaN"),
    ]
    dispatcher.dispatch(Report(events, Stats()))
    for job in jobs[:3]:
        dispatcher.abort(job)
    assert dispatcher.waiting_by_tenant["team"] == 1
    assert isinstance(generations[2].error, EngineError)


def test_a_reply_that_cannot_be_read_fails_alone():
    class Faulty(IdTokenizer):
        def token_bytes(self, token):
            return super().token_bytes(60 // token)

    sent = []
    dispatcher = EventDispatcher(sent.append, Faulty())
    broken, sound = (dispatcher.submit(make_job(request_id), ignore) for request_id in range(2))
    events = [Generated(0, 0, [0], None, None), Generated(1, 0, [6], None, "length")]
    dispatcher.dispatch(Report(events, Stats()))
    assert isinstance(broken.error, GenerationError)
    assert "ZeroDivisionError" in str(broken.error)
    assert sent[2:] == [Abort(0)]
    assert sound.choices[0].take().parts == [ReplyPart("text", "10 ")]


def test_a_request_is_stamped_with_its_tenants_flushes_here_and_on_other_replicas():
    sent = []
    dispatcher = EventDispatcher(sent.append, IdTokenizer())
    dispatcher.submit(make_job(0), ignore)
    dispatcher.flush("")
    dispatcher.flush("another")
    dispatcher.submit(make_job(1), ignore)
    dispatcher.dispatch(Report([Flushed(-1, "")], Stats()))
    dispatcher.submit(make_job(2), ignore)
    assert [command.epoch for command in sent if isinstance(command, Submit)] == [0, 1, 2]


def test_closing_fails_what_is_open_and_what_comes_later():
    dispatcher = EventDispatcher(lambda command: None, IdTokenizer())
    generation, answer = dispatcher.submit(make_job(0), ignore), dispatcher.flush("team")
    dispatcher.close("gone")
    assert str(generation.error) == str(answer.exception()) == "gone"
    with pytest.raises(EngineError, match="gone"):
        dispatcher.submit(make_job(2), ignore)
