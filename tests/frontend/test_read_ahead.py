import json
import queue
import threading
from dataclasses import replace

import pytest

from tests.server.support import wait_until
from tests.text.families import TEMPLATES, THINKING
from tests.text.vocabulary import EOS, TEMPLATE, save_byte_tokenizer
from trunkline.frontend import read_ahead
from trunkline.frontend.dispatcher import EventDispatcher
from trunkline.frontend.next_turn import prepare_next_turn
from trunkline.frontend.prepare import Preparer
from trunkline.frontend.read_ahead import ReadAhead
from trunkline.messages import (
    MAX_READ_AHEADS,
    EngineInfo,
    Flushed,
    Generated,
    ReadAheadRequest,
    Report,
    Stats,
)
from trunkline.server.openai.routes import read_chat
from trunkline.sources.folder import FolderSource
from trunkline.text.template import ChatTemplate, load_template
from trunkline.text.tokenizer import load_tokenizer

INFO = EngineInfo("cpu", "float32", 900, 0, 16, 900, vocab_size=320, eos_tokens=frozenset({EOS}))
HYBRID = replace(INFO, checkpoint_tokens=4)
ASK = {"role": "user", "content": "?"}
THOUGHT = "<think>hm</think>Yes."
# As Mistral's older ones: the system prompt moves to the last user message.
MOVING = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role + '\\n' }}{{ 'Be brief. ' if loop.index0 == last.user }}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr(read_ahead, "_IDLE_SECONDS", 0)


class Rig:
    """The test plays the engine. Its vocabulary has "xy" as one token."""

    def __init__(self, folder, template=THINKING, info=INFO):
        save_byte_tokenizer(folder, template=template, merges=[("x", "y")])
        self.tokenizer = load_tokenizer(FolderSource(folder), required=True)
        self.preparer = Preparer(self.tokenizer, load_template(FolderSource(folder), None), info)
        self.commands = queue.SimpleQueue()
        self.dispatcher = EventDispatcher(self.commands.put, self.tokenizer)
        self.read_ahead = ReadAhead(self.preparer, self.dispatcher)

    def generate(self, text, reason="stop", tenant="ann", **body):
        """Each of the pieces of `text` between bars is tokenized alone."""
        _, (request,) = read_chat({"messages": [ASK], **body}, tenant)
        generation = self.dispatcher.submit(self.preparer.prepare(request), lambda *_: None)
        pieces = (self.tokenizer.encode(piece, add_special_tokens=False) for piece in text.split("|"))
        tokens = [token for piece in pieces for token in piece] + [EOS] * (reason == "stop")
        events = [Generated(generation.id, n, tokens, None, reason) for n in range(len(generation.choices))]
        self.dispatcher.dispatch(Report(events, Stats()))
        return generation

    def answer(self, text, **options):
        self.read_ahead.offer(self.generate(text, **options))
        return self.read_aheads()

    def flush(self, tenant):
        self.dispatcher.dispatch(Report([Flushed(-1, tenant)], Stats()))

    def read_aheads(self):
        wait_until(lambda: not self.read_ahead._working)
        commands = [self.commands.get() for _ in range(self.commands.qsize())]
        return [command for command in commands if isinstance(command, ReadAheadRequest)]

    def text_of(self, read_aheads):
        (read_ahead,) = read_aheads
        return self.tokenizer.decode(read_ahead.prompt)


def test_a_turn_that_the_template_rewrites_is_read_in_its_namespace_and_takes_no_place_in_the_queue(tmp_path):
    rig = Rig(tmp_path)
    (read_ahead,) = rig.answer(THOUGHT, cache_salt="pepper")
    assert rig.text_of([read_ahead]) == "<|turn|>user\n?</s>\n<|turn|>assistant\nYes.</s>\n"
    assert read_ahead.namespace == ("ann", "pepper")
    assert rig.tokenizer.decode(read_ahead.prompt[: read_ahead.known]).endswith("assistant\n")
    assert not rig.dispatcher.waiting_by_tenant["ann"]


@pytest.mark.parametrize(
    ("text", "options", "content"),
    [
        ("a x|y b", {}, "a xy b"),
        ("a x|y", {"reason": "length"}, "a xy"),
        ("a x|y b STOP c", {"stop": "STOP"}, "a xy b "),
        ("a xyz b", {"stop": "yz"}, "a x"),
        (
            "y b",
            {"messages": [ASK, {"role": "assistant", "content": "a x"}], "continue_final_message": True},
            "a xy b",
        ),
    ],
    ids=["ended", "cut by length", "cut by a stop string", "cut inside a token", "continued"],
)
def test_a_reply_is_read_as_its_visible_text_tokenizes(tmp_path, text, options, content):
    rig = Rig(tmp_path, TEMPLATE)
    (read_ahead,) = rig.answer(text, **options)
    _, (request,) = read_chat({"messages": [ASK, {"role": "assistant", "content": content}, ASK]}, "ann")
    assert rig.text_of([read_ahead]).endswith(f"assistant\n{content}</s>\n")
    assert rig.preparer.prepare(request).submit.prompt[: len(read_ahead.prompt)] == read_ahead.prompt


def test_a_turn_before_the_reply_that_the_template_rewrites_is_read(tmp_path):
    rig = Rig(tmp_path, MOVING)
    assert rig.text_of(rig.answer("Yes.")) == "<|turn|>user\n?</s><|turn|>assistant\nYes.</s>"


def test_arguments_that_a_protocol_parses_are_read_as_they_will_be_dumped(tmp_path):
    rig = Rig(tmp_path, TEMPLATES["hermes"])
    call = '<tool_call>\n{"name": "f", "arguments": {"a":1}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert not rig.answer(call, tools=tools)
    rig.read_ahead.offer(rig.generate(call, tools=tools), parsed_arguments=True)
    assert json.dumps({"a": 1}) in rig.text_of(rig.read_aheads())


def test_a_model_that_cannot_rewind_reads_a_reply_that_the_engine_ran_past(tmp_path):
    rig = Rig(tmp_path, TEMPLATE, HYBRID)
    assert not rig.answer("Yes.")
    assert not rig.answer("Yes.", reason="length")
    (read_ahead,) = rig.answer("Yes.!", stop="!")
    assert rig.text_of([read_ahead]).endswith("Yes.</s>\n")
    assert read_ahead.boundaries[-1] == len(read_ahead.prompt)


@pytest.mark.parametrize(
    ("template", "text", "options"),
    [
        (TEMPLATE, "a xy b", {}),
        (TEMPLATE, "a xy b", {"reason": "length"}),
        (TEMPLATE, "a xy b STOP c", {"stop": "STOP"}),
        (THINKING, "Yes.", {}),
        (THINKING, "", {}),
        (THINKING, THOUGHT, {"cache_prompt": False}),
        (THINKING, THOUGHT, {"n": 5}),
        (THINKING, THOUGHT + "too long for the context " * 40, {}),
    ],
    ids=[
        "same",
        "cut by length",
        "cut by a stop string",
        "no reasoning",
        "empty",
        "uncached",
        "many",
        "too long",
    ],
)
def test_nothing_is_read_that_the_next_turn_has_already_or_could_not_use(tmp_path, template, text, options):
    assert not Rig(tmp_path, template).answer(text, **options)


def test_a_reply_that_hits_anyway_costs_one_rendering_on_another_thread(tmp_path, monkeypatch):
    rig, threads, render = Rig(tmp_path, TEMPLATE), [], ChatTemplate.render
    generation = rig.generate("Yes.", messages=[ASK, {"role": "assistant", "content": "No."}] * 9 + [ASK])

    def noting_render(*arguments):
        threads.append(threading.current_thread().name)
        return render(*arguments)

    monkeypatch.setattr(ChatTemplate, "render", noting_render)
    rig.read_ahead.offer(generation)
    assert (rig.read_aheads(), threads) == ([], ["trunkline-read-ahead"])


def test_a_flood_of_replies_costs_only_its_own_tenants_oldest(tmp_path):
    rig = Rig(tmp_path)
    generations = [
        rig.generate(THOUGHT, tenant=tenant) for tenant in ["bob", *["ann"] * (MAX_READ_AHEADS + 3)]
    ]
    with rig.read_ahead._changed:  # holds the thread back
        for generation in generations:
            rig.read_ahead.offer(generation)
    assert [each.follows for each in rig.read_aheads()] == [
        each.id for each in generations[:1] + generations[4:]
    ]


@pytest.mark.parametrize(("tenant", "read_aheads"), [("ann", 0), ("bob", 1)])
def test_a_reply_that_was_open_or_pending_at_its_tenants_flush_is_not_read(tmp_path, tenant, read_aheads):
    rig = Rig(tmp_path)
    generation = rig.generate(THOUGHT)
    rig.flush(tenant)
    rig.read_ahead.offer(generation)
    assert len(rig.read_aheads()) == read_aheads
    with rig.read_ahead._changed:
        rig.read_ahead.offer(rig.generate(THOUGHT))
        rig.flush(tenant)
    assert len(rig.read_aheads()) == read_aheads


def test_a_flush_while_the_next_turn_is_tokenized_erases_that_text_too(tmp_path, monkeypatch):
    rig, calls = Rig(tmp_path), []

    def flush_and_prepare(*arguments, **options):
        rig.flush("ann")
        calls.append("prepared")
        return prepare_next_turn(*arguments, **options)

    monkeypatch.setattr("trunkline.frontend.read_ahead.prepare_next_turn", flush_and_prepare)
    monkeypatch.setattr(rig.tokenizer, "forget", calls.append)
    assert not rig.answer(THOUGHT)
    assert calls == ["ann", "prepared", "ann"]


def test_a_fault_in_one_check_does_not_stop_the_next(tmp_path, monkeypatch, caplog):
    rig = Rig(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("trunkline.frontend.read_ahead.prepare_next_turn", None)
        assert not rig.answer(THOUGHT)
    assert "could not be read ahead" in caplog.text
    assert rig.answer(THOUGHT)
