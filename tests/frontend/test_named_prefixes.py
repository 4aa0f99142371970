"""A request that names a pin gets the tokens of the same request with the pin's text in it."""

import random
from dataclasses import replace
from datetime import date

import pytest

from tests.frontend.rig import Front, calling, say, tool
from tests.frontend.test_prepare import BARE, FOLDING
from tests.text.families import THINKING
from tests.text.vocabulary import TEMPLATE, save_sentencepiece_tokenizer
from trunkline.errors import RequestError, UnknownPinError
from trunkline.frontend.pins import preparing
from trunkline.server.anthropic.routes import read_messages
from trunkline.server.openai.routes import read_completion
from trunkline.server.responses.routes import read_responses
from trunkline.text.templating.renderer import Renderer

# The system prompt moves to the last turn, as in Mistral's older templates.
MOVING = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% for message in messages if message.role != 'system' %}"
    "[{{ system if loop.last }}{{ message.content }}]{% endfor %}"
)
# Words in the system prompt change how the reply begins, as in SmolLM3's.
SWITCHED = TEMPLATE + "{% if '/no_think' in messages[0].content and not insist %}(no thought){% endif %}"
NUMBERED = "{% for message in messages %}<|turn|>{{ loop.index }}:{{ message.content }}</s>{% endfor %}"
DATED = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
# Reasoning inside an answer's text goes once the user has spoken again, as in Qwen3's.
FORGETTING = (
    "{% for message in messages %}{% set is_old = 'user' in messages[loop.index :] | map(attribute='role') %}"
    "<|turn|>{{ message.content.split('</think>')[-1] if is_old else message.content }}</s>{% endfor %}"
)
TEMPLATES = [FORGETTING, TEMPLATE, THINKING, FOLDING, BARE, MOVING, SWITCHED, NUMBERED]
QUESTION = [say("user", "so what?")]


def text(length, seed=0):
    return "".join(random.Random(seed).choices(["es", " ", "\n", "é", "x", "<|turn|>"], k=length))[:length]


def examples(count):
    return [say(role, text(30, n)) for n in range(count) for role in ("user", "assistant")]


PINS = [
    {"messages": [say("system", "short")]},
    {"messages": [say("system", f"{text(2000)}/no_think{text(2000, 1)}\n")]},
    {"messages": [say("user", text(3000)), say("assistant", "Read.")]},
    {"messages": [say("system", "Be brief."), say("user", text(3000))]},
    {"messages": [say("system", text(2000)), *examples(12)], "tools": [tool("look")]},
    {"messages": [say("user", "go"), calling("a"), say("tool", text(3000), tool_call_id="a")]},
    {"messages": [say("user", "go"), say("assistant", f"<think>{text(1500)}</think>{text(1500, 1)}")]},
]
REQUESTS = [
    {"messages": QUESTION},
    {"messages": [say("system", "Answer in Welsh."), *QUESTION]},
    {"messages": [say("user", "\n\n1"), say("assistant", "e"), say("user", " omittedfromthepin ")]},
    {"messages": [say("assistant", "And more.")], "continue_final_message": True},
    {"messages": QUESTION, "tools": [tool("other")], "chat_template_kwargs": {"insist": True}},
    {"messages": [*QUESTION, say("assistant", "It is")], "continue_final_message": True},
]


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_the_tokens_are_those_of_the_whole_chat(tmp_path, template):
    front = Front(tmp_path, template)
    for pin in PINS:
        if template is MOVING and len(pin["messages"]) == 1:
            continue  # no token of it stays put
        front.pin(**pin)
        for request in REQUESTS:
            whole = {key: [*pin.get(key, []), *request.get(key, [])] for key in ("messages", "tools")}
            assert front.tokens(prefix="manual", **request) == front.tokens(**request | whole)


@pytest.mark.parametrize("template", [TEMPLATE, THINKING, FOLDING], ids=["plain", "thinking", "folding"])
@pytest.mark.parametrize("messages", [[say("system", text(60_000))], examples(1000)], ids=["text", "turns"])
def test_a_question_renders_little_of_a_long_pin_even_after_a_restart(
    tmp_path, monkeypatch, template, messages
):
    first_run = Front(tmp_path, template)
    pin = first_run.pin(messages=messages)
    front, lengths, render = Front(tmp_path, template), [], Renderer.render
    front.add(pin)
    front.tokens(QUESTION, prefix="manual")

    def measured(self, chat):
        lengths.append(chat.contents.size)
        return render(self, chat)

    monkeypatch.setattr(Renderer, "render", measured)
    for request in REQUESTS[:2]:
        assert len(front.tokens(prefix="manual", **request)) > len(pin.tokens) > 50_000
    assert 0 < max(lengths) < 2000
    assert not any(len(tokens) > 2000 for (tokens, _), _ in front.tokenizer._cache._entries._entries.values())


def test_marks_boundaries_and_places_count_the_whole_pin(tmp_path):
    front, document = Front(tmp_path, checkpoint_tokens=8), [say("system", text(5000))]
    pin = front.pin(messages=document)
    chat = [say("user", "one", cache_control={"type": "ephemeral"}), say("assistant", "two"), *QUESTION]
    named, whole = front.prepare(chat, prefix="manual"), front.prepare([*document, *chat])
    assert (named.submit.pins, named.submit.boundaries) == (whole.submit.pins, whole.submit.boundaries)
    assert len(named.submit.pins) == 1
    assert [named.place_of(at) for at in (9, len(pin.tokens) + 2)] == ["prefix", "messages[0]"]


def test_each_protocol_and_the_model_field_name_a_pin(tmp_path):
    front, document = Front(tmp_path), [say("system", text(2000))]
    front.pin(messages=document)
    expected = front.tokens([*document, *QUESTION])
    for naming in ({"prefix": "manual"}, {"model": "prefix:manual"}, {"model": "any", "prefix": "manual"}):
        assert front.tokens(QUESTION, **naming) == expected
        assert front.tokens(QUESTION, read=read_messages, **naming) == expected
        assert front.tokens(read=read_responses, input="so what?", **naming) == expected
    with pytest.raises(RequestError, match="give one"):
        front.tokens(QUESTION, model="prefix:manual", prefix="other")
    with pytest.raises(UnknownPinError):
        front.tokens(QUESTION, prefix="manual", tenant="another")


def test_a_request_may_choose_and_replace_the_pins_tools(tmp_path):
    front, system = Front(tmp_path, THINKING), [say("system", "Use tools.")]
    front.pin(messages=system, tools=[tool("look"), tool("note", "old")])
    choice = {"tool_choice": {"type": "function", "function": {"name": "look"}}}
    job = front.prepare(QUESTION, prefix="manual", tools=[tool("note", "new")], **choice)
    whole = front.prepare([*system, *QUESTION], tools=[tool("look"), tool("note", "new")], **choice)
    assert (job.submit.prompt, job.submit.sampling) == (whole.submit.prompt, whole.submit.sampling)
    with pytest.raises(RequestError, match="not in tools"):
        front.prepare(QUESTION, prefix="manual", tool_choice={"type": "function", "function": {"name": "no"}})


def test_the_pins_salt_and_template_settings_apply_unless_the_request_has_its_own(tmp_path):
    front = Front(tmp_path)
    front.pin(messages=[say("system", "x")], cache_salt="pepper", chat_template_kwargs={"opening": "Aye"})
    plain = front.prepare(QUESTION, prefix="manual").submit
    own = front.prepare(
        QUESTION, prefix="manual", cache_salt="own", chat_template_kwargs={"opening": "Nay"}
    ).submit
    endings = [front.tokenizer.decode(submit.prompt[-3:]) for submit in (plain, own)]
    assert (plain.namespace.salt, own.namespace.salt, endings) == ("pepper", "own", ["Aye", "Nay"])


def test_a_pin_keeps_the_date_of_the_day_on_which_it_was_made(tmp_path, monkeypatch):
    class Past(date):
        today = classmethod(lambda cls: date(2020, 2, 3))

    front = Front(tmp_path, DATED)
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "date", Past)
        pin = front.pin(messages=[say("system", text(3000))])
    assert front.tokenizer.decode(pin.tokens).startswith("03 Feb 2020")
    assert front.tokens(QUESTION, prefix="manual")[: len(pin.tokens)] == pin.tokens


def test_a_pin_from_a_run_with_another_template_is_rendered_by_this_one(tmp_path):
    document = [say("system", text(3000))]
    pin, front = Front(tmp_path).pin(messages=document), Front(tmp_path, "!" + TEMPLATE)
    front.add(pin)
    assert front.tokens(QUESTION, prefix="manual") == front.tokens([*document, *QUESTION])


@pytest.mark.parametrize("template", [TEMPLATE, THINKING], ids=["plain", "thinking"])
@pytest.mark.parametrize("pin", PINS[:4], ids=range(4))
def test_a_pin_of_tokens_alone_gets_its_messages_back(tmp_path, template, pin):
    front = Front(tmp_path, template)
    front.add(replace(front.pin(**pin), content=b""))
    assert front.tokens(QUESTION, prefix="manual") == front.tokens([*pin["messages"], *QUESTION])
    assert front.preparer.pins.source_of(front.directory.find("", "manual")) == pin


def test_a_plain_prompt_is_continued_by_completions_and_refused_in_a_chat(tmp_path):
    save_sentencepiece_tokenizer(tmp_path)
    front = Front(tmp_path, template=None)
    front.pin(prompt="hi hi,")
    for prompt in ("i", " hi"):
        named = front.tokens(read=read_completion, prompt=prompt, prefix="manual")
        assert named == front.tokens(read=read_completion, prompt="hi hi," + prompt)
    with pytest.raises(RequestError, match="pin it again as messages"):
        front.tokens(QUESTION, prefix="manual")
