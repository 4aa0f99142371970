import queue

import pytest

from tests.server.support import wait_until
from tests.text.families import THINKING
from tests.text.vocabulary import EOS, TEMPLATE, save_byte_tokenizer
from trunkline.frontend.prepare import Preparer
from trunkline.frontend.read_ahead import ReadAhead
from trunkline.frontend.router import Router
from trunkline.messages import Abort, EngineInfo, Flushed, Generated, Report, Stats
from trunkline.server.openai import read_chat
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer

INFO = EngineInfo("cpu", "float32", 200, 0, 16, 200, vocab_size=320, eos_tokens=frozenset({EOS}))


class Rig:
    """The test plays the engine."""

    def __init__(self, folder, template=THINKING):
        save_byte_tokenizer(folder, template=template)
        self.tokenizer = load_tokenizer(folder, required=True)
        self.preparer = Preparer(self.tokenizer, load_template(folder, None), INFO)
        self.commands = queue.SimpleQueue()
        self.router = Router(self.commands.put, self.tokenizer)
        self.read_ahead = ReadAhead(self.preparer, self.router)

    def answer(self, text, meanwhile=lambda: None, **body):
        _, (request,) = read_chat({"messages": [{"role": "user", "content": "?"}], **body}, "ann")
        with self.read_ahead.paused():
            generation = self.router.submit(self.preparer.prepare(request), lambda *_: None)
            self.finish(self.next(), [*self.tokenizer.encode(text, add_special_tokens=False), EOS])
            meanwhile()
            self.read_ahead.offer(generation)

    def next(self):
        return self.commands.get(timeout=60)

    def finish(self, submit, tokens):
        self.router.dispatch(Report([Generated(submit.request_id, 0, tokens, None, "stop")], Stats()))

    def assert_rests(self):
        wait_until(lambda: not self.read_ahead._working)
        assert self.commands.empty()


def test_a_reading_gives_way_to_a_request_and_goes_on_after_it(tmp_path):
    rig = Rig(tmp_path)
    rig.answer("<think>hm</think>Yes.", cache_salt="pepper")
    first = rig.next()
    assert rig.tokenizer.decode(first.prompt) == "<|turn|>user\n?</s>\n<|turn|>assistant\nYes.</s>\n"
    assert (first.sampling.max_tokens, first.namespace) == (0, ("ann", "pepper"))
    with rig.read_ahead.paused():
        assert rig.next() == Abort(first.request_id)
        rig.assert_rests()
    again = rig.next()
    assert again.prompt == first.prompt
    rig.finish(again, [])
    rig.assert_rests()


def test_a_flush_is_not_undone_by_a_reading(tmp_path):
    rig = Rig(tmp_path)
    rig.answer("<think>hm</think>Yes.")
    reading = rig.next()
    rig.read_ahead.forget("bob")
    assert rig.commands.empty()
    rig.read_ahead.forget("ann")
    assert rig.next() == Abort(reading.request_id)
    rig.assert_rests()


@pytest.mark.parametrize(("tenant", "is_read"), [("ann", False), ("bob", True)])
def test_a_reply_that_was_open_at_its_tenants_flush_is_not_read(tmp_path, tenant, is_read):
    rig = Rig(tmp_path)
    rig.answer("<think>hm</think>Yes.", lambda: rig.router.dispatch(Report([Flushed(-1, tenant)], Stats())))
    if is_read:
        reading = rig.next()
        assert reading.repeats is not None
        rig.finish(reading, [])
    rig.assert_rests()


def test_a_flush_while_the_next_turn_is_tokenized_erases_that_text_too(tmp_path, monkeypatch):
    rig, calls = Rig(tmp_path), []
    prepare = rig.preparer.prepare_next_turn

    def flush_and_prepare(*arguments):
        rig.router.dispatch(Report([Flushed(-1, "ann")], Stats()))
        calls.append("prepared")
        return prepare(*arguments)

    monkeypatch.setattr(rig.preparer, "prepare_next_turn", flush_and_prepare)
    monkeypatch.setattr(rig.tokenizer, "forget", calls.append)
    rig.answer("<think>hm</think>Yes.")
    rig.assert_rests()
    assert calls == ["ann", "prepared", "ann"]


@pytest.mark.parametrize(
    ("template", "text", "body"),
    [
        (TEMPLATE, "<think>hm</think>Yes.", {}),
        (THINKING, "Yes.", {}),
        (THINKING, "<think>hm</think>Yes.", {"cache_prompt": False}),
        (THINKING, "<think>hm</think>" + "too long for the context " * 9, {}),
    ],
    ids=["kept", "no reasoning", "uncached", "too long"],
)
def test_nothing_is_read_that_the_next_turn_could_not_use(tmp_path, template, text, body):
    rig = Rig(tmp_path, template)
    rig.answer(text, **body)
    rig.assert_rests()
