import pytest

from tests.text.families import CALLS, TEMPLATES, THINKING, TOOLS, template_of
from trunkline.text.calls import Call
from trunkline.text.chat import Chat, Place
from trunkline.text.layout import Layout


def say(role, content, **extra):
    return {"role": role, "content": content, **extra}


LOOP = [
    say("system", "rules"),
    say("user", " question\n"),
    say("assistant", "", tool_calls=CALLS),
    say("tool", "first result\n", tool_call_id="call_1"),
    say("tool", "second result", tool_call_id="call_2"),
    say("user", "remark"),
    say("assistant", "answer"),
    say("system", "reminder"),
    say("user", "follow-up"),
]
WORDS = ["rules", "question", "get-weather", "first result", "second result", "remark", "answer", "reminder"]
families = pytest.mark.parametrize("family", TEMPLATES)


@families
def test_every_template_shows_tools_calls_results_and_later_system_messages_in_order(family):
    text = template_of(family).render(Chat(LOOP, tools=TOOLS))
    assert "Looks out of the window." in text
    positions = [text.rindex(word) for word in [*WORDS, "follow-up"]]
    assert positions == sorted(positions)
    assert ("You can call these tools" in text) == family.startswith("no tools")


@families
def test_adding_a_turn_changes_no_earlier_text(family):
    template = template_of(family)
    texts = [template.render(Chat(LOOP[:length], tools=TOOLS)) for length in (2, 6, 9)]
    assert texts[1].startswith(texts[0])
    assert texts[2].startswith(texts[1])


@pytest.mark.parametrize("family", ["hermes", "llama", "mistral", "mistral list", "no tools"])
@pytest.mark.parametrize("arguments", ['{"b":1.50,\n "a":"\\u00e9"}', '{"cut": "sho'])
def test_arguments_reach_the_prompt_as_the_client_wrote_them(family, arguments):
    chat = Chat([LOOP[1], say("assistant", "", tool_calls=[Call("call_1", "f", arguments)]), LOOP[3]])
    assert arguments in template_of(family).render(chat)


@families
def test_each_message_and_tool_ends_after_its_own_text_and_before_the_next_ones(family):
    template, chat = template_of(family), Chat(LOOP, tools=TOOLS)
    text = template.render(chat)
    ends = template.locate(chat, text)
    for number, (word, following) in enumerate(zip(WORDS, [*WORDS[1:], "follow-up"], strict=True)):
        assert text.rindex(word) + len(word) <= ends[Place(number)] <= text.rindex(following)
    assert text[ends[Place(8)] :] == "<|turn|>assistant\n"
    assert text.index('"required"') < ends[Place(0, is_tool=True)] < text.index('"note"')
    assert text.index('"note"') < ends[Place(1, is_tool=True)] < text.index("rules")


@pytest.mark.parametrize("family", [*TEMPLATES, pytest.param(THINKING, id="thinking")])
def test_a_long_chat_is_not_rendered_twice_and_its_places_are_those_that_tags_give(family, monkeypatch):
    more = [
        say("assistant", "<think>a</think> a"),
        say("user", "user"),
        say("assistant", "a"),
        say("user", "a b"),
    ]
    template, chat = template_of(family), Chat([*LOOP, *more], tools=TOOLS)
    text, inner = template.render(chat), [Place(0, 2), Place(3, 5), Place(12, 1)]
    template.locate(chat, text)
    render, lengths = template.render, []
    monkeypatch.setattr(template, "render", lambda chat: lengths.append(len(chat.messages)) or render(chat))
    quick = template.locate(chat, text, inner)
    assert lengths == [2]
    monkeypatch.setattr(Layout, "_find_quickly", lambda *_: None)
    tagged = template.locate(chat, text, inner)
    assert quick.keys() == tagged.keys()
    assert all(text[: quick[place]].rstrip() == text[: tagged[place]].rstrip() for place in tagged)


def test_a_system_prompt_that_the_template_moves_is_found_where_it_goes():
    template = template_of(
        "{% for m in messages[1:] %}[{{ messages[0].content ~ ':' if loop.last }}{{ m.content }}]{% endfor %}"
    )
    chat = Chat([say("system", "rule"), say("user", "a"), say("assistant", "b"), say("user", "c")])
    text = template.render(chat)
    assert text[: template.locate(chat, text)[Place(0)]] == "[a][b][rule"


def test_places_are_found_again_after_a_message_that_a_tag_would_change():
    template = template_of(
        "{% for m in messages %}<{{ m.content or 'nothing at all was said' }}>{% endfor %}"
    )
    chat = Chat([say("user", ""), say("assistant", "some longer reply " * 5), say("user", "last")])
    text = template.render(chat)
    assert text[template.locate(chat, text)[Place(1)] :] == "<last>"


@families
def test_messages_that_repeat_a_role_are_all_shown_in_order(family):
    opening = [say("system", "rules"), say("system", "policy"), say("user", "notes"), say("user", "question")]
    loop = [say("assistant", "preamble"), *LOOP[2:5], say("assistant", "answer"), LOOP[-1]]
    text = template_of(family).render(Chat([*opening, *loop], tools=TOOLS))
    words = ["rules", "policy", "notes", "question", "preamble", "get-weather", "first result", "follow-up"]
    positions = [text.rindex(word) for word in words]
    assert positions == sorted(positions)


def test_a_reminder_that_has_no_role_does_not_cost_a_loop_its_reasoning():
    only_first = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('first') }}{% endfor %}"
    template = template_of(only_first + THINKING)
    loop = [*LOOP[:2], {**LOOP[2], "reasoning_content": "a plan"}, LOOP[3], LOOP[7], LOOP[4]]
    text = template.render(Chat(loop, tools=TOOLS))
    assert text.index("a plan") < text.index("reminder") < text.index("<|turn|>tool\nsecond result")


@pytest.mark.parametrize("shown", ["false", "messages[-1].role == 'user'"])
def test_a_system_prompt_that_the_template_would_lose_is_kept(shown):
    hiding = f"{{% for m in messages if m.role != 'system' or {shown} %}}"
    template = template_of(TEMPLATES["hermes"].replace("{% for m in messages %}", hiding))
    asking, looping = (template.render(Chat(LOOP[:length], tools=TOOLS)) for length in (2, 5))
    assert "rules" in asking
    assert looping.startswith(asking)
