import re

import pytest

from tests.text.families import CALLS, HARMONY, TEMPLATES, THINKING, TOOLS, template_of
from trunkline.text.calls import ToolCall
from trunkline.text.chat import Chat, ChatPosition
from trunkline.text.templating.boundaries import MessageBoundaries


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


def loop_for(family):
    """Llama's template has room for one call, so its second would come after the first result."""
    return [*LOOP[:2], say("assistant", "", tool_calls=CALLS[:1]), *LOOP[3:]] if family == "llama" else LOOP


@families
def test_every_template_shows_tools_calls_results_and_later_system_messages_in_order(family):
    text = template_of(family).render(Chat(LOOP, tools=TOOLS))
    assert "Looks out of the window." in text
    positions = [text.rindex(word) for word in [*WORDS, "follow-up"]]
    assert positions == sorted(positions)
    assert ("You can call these tools" in text) == family.startswith(("no tools", "deepseek"))


@families
def test_adding_a_turn_changes_no_earlier_text(family):
    template = template_of(family)
    texts = [template.render(Chat(LOOP[:length], tools=TOOLS)) for length in (2, 6, 9)]
    assert texts[1].startswith(texts[0])
    assert texts[2].startswith(texts[1])


@pytest.mark.parametrize("family", ["hermes", "llama", "mistral", "mistral list", "no tools"])
@pytest.mark.parametrize("arguments", ['{"b":1.50,\n "a":"\\u00e9"}', '{"cut": "sho'])
def test_arguments_reach_the_prompt_as_the_client_wrote_them(family, arguments):
    chat = Chat([LOOP[1], say("assistant", "", tool_calls=[ToolCall("call_1", "f", arguments)]), LOOP[3]])
    assert arguments in template_of(family).render(chat)


@families
def test_each_message_and_tool_ends_after_its_own_text_and_before_the_next_ones(family):
    template, chat = template_of(family), Chat(loop_for(family), tools=TOOLS)
    text = template.render(chat)
    ends = template.locate(chat, text)
    for number, (word, following) in enumerate(zip(WORDS, [*WORDS[1:], "follow-up"], strict=True)):
        assert text.rindex(word) + len(word) <= ends[ChatPosition(number)] <= text.rindex(following)
    assert text[ends[ChatPosition(8)] :] == "<|turn|>assistant\n"
    assert text.index('"required"') < ends[ChatPosition(0, is_tool=True)] < text.index('"note"')
    assert text.index('"note"') < ends[ChatPosition(1, is_tool=True)] < text.index("rules")


@pytest.mark.parametrize("family", [*TEMPLATES, pytest.param(THINKING, id="thinking")])
def test_a_long_chat_is_not_rendered_twice_and_its_places_are_those_that_tags_give(family, monkeypatch):
    more = [
        say("assistant", "<think>a</think> a"),
        say("user", "user"),
        say("assistant", "a"),
        say("user", "a b"),
    ]
    template, chat = template_of(family), Chat([*loop_for(family), *more], tools=TOOLS)
    text, inner = template.render(chat), [ChatPosition(0, 2), ChatPosition(3, 5), ChatPosition(12, 1)]
    template.locate(chat, text)
    render, lengths = template.render, []
    monkeypatch.setattr(template, "render", lambda chat: lengths.append(len(chat.messages)) or render(chat))
    quick = template.locate(chat, text, inner)
    assert lengths == [2]
    monkeypatch.setattr(MessageBoundaries, "_find_quickly", lambda *_: None)
    tagged = template.locate(chat, text, inner)
    assert quick.keys() == tagged.keys()
    assert all(text[: quick[place]].rstrip() == text[: tagged[place]].rstrip() for place in tagged)


def test_a_system_prompt_that_the_template_moves_is_found_where_it_goes():
    template = template_of(
        "{% for m in messages[1:] %}[{{ messages[0].content ~ ':' if loop.last }}{{ m.content }}]{% endfor %}"
    )
    chat = Chat([say("system", "rule"), say("user", "a"), say("assistant", "b"), say("user", "c")])
    text = template.render(chat)
    assert text[: template.locate(chat, text)[ChatPosition(0)]] == "[a][b][rule"


def test_places_are_found_again_after_a_message_that_a_tag_would_change():
    template = template_of(
        "{% for m in messages %}<{{ m.content or 'nothing at all was said' }}>{% endfor %}"
    )
    chat = Chat([say("user", ""), say("assistant", "some longer reply " * 5), say("user", "last")])
    text = template.render(chat)
    assert text[template.locate(chat, text)[ChatPosition(1)] :] == "<last>"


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


CALLING = say("assistant", "", tool_calls=CALLS)
FIRST, SECOND, QUESTION, ANSWER, LATER = LOOP[3], LOOP[4], LOOP[1], LOOP[6], LOOP[8]
# Templates that refuse, or silently drop, what does not come in their order.
FUSSY = {
    "needs a question": "{{ raise_exception('no query') if not messages"
    " | selectattr('role', 'eq', 'user') | list }}",
    "needs words": "{% for m in messages if m.role == 'assistant' "
    "and not (m.content or m.tool_calls) %}{{ 1 / 0 }}{% endfor %}",
    "needs descriptions": "{% for t in tools or [] %}{{ t.function.description + '' }}{% endfor %}",
    "needs reasoning": "{% for m in messages if m.role == 'assistant' %}"
    "{{ m.reasoning_content + '' }}{% endfor %}",
    "keeps a queue": "{% set ids = [] %}{% for m in messages %}{{ ids.append(1) or ids.pop() }}{% endfor %}",
}


@pytest.mark.parametrize("family", [*TEMPLATES, *FUSSY, "harmony"])
@pytest.mark.parametrize(
    "messages",
    [
        [ANSWER, LATER],
        [LOOP[0]],
        [QUESTION, CALLING, LATER],
        [QUESTION, CALLING, SECOND, LATER],
        [QUESTION, CALLING, LOOP[7], SECOND, FIRST],
        [QUESTION, {**CALLING, "content": "answer", "reasoning_content": "a plan"}, FIRST, SECOND],
        [QUESTION, ANSWER, FIRST],
        [CALLING, FIRST, SECOND],
        [FIRST, LATER],
        [QUESTION, say("assistant", ""), LATER],
        [
            QUESTION,
            say("assistant", "", tool_calls=[ToolCall("", "", '{"cut'), ToolCall("", "a b", "[1]")]),
            *({**each, "tool_call_id": ""} for each in (FIRST, SECOND)),
        ],
    ],
)
def test_any_order_of_turns_is_shown_whole_and_in_that_order(family, messages):
    source = (
        FUSSY[family] + TEMPLATES["xml"] if family in FUSSY else HARMONY if family == "harmony" else family
    )
    text = template_of(source).render(Chat(messages, tools=TOOLS))
    positions = [text.rindex(message["content"].strip()) for message in messages if message["content"]]
    assert positions == sorted(positions)


@pytest.mark.parametrize("family", TEMPLATES)
def test_arguments_that_are_cut_off_are_shown_as_far_as_they_go(family):
    chat = Chat(
        [QUESTION, say("assistant", "", tool_calls=[ToolCall("call_1", "note", '{"text": "so far')]), FIRST]
    )
    assert "so far" in template_of(family).render(chat)


def test_each_result_follows_its_own_call_where_a_message_has_room_for_one():
    text = template_of(HARMONY).render(Chat([QUESTION, CALLING, SECOND, FIRST], tools=TOOLS))
    assert "functions.note<|message|>second result" in text
    assert "functions.get-weather<|message|>first result" in text


def test_a_template_that_writes_ids_for_names_gets_such_ids():
    text = template_of("kimi").render(Chat([*LOOP[:5], *LOOP[2:5]], tools=TOOLS))
    assert re.findall(r"functions\.\S+?:\d", text) == [
        f"functions.{call.name}:{n}" for n, call in enumerate(CALLS * 2)
    ]


def test_reasoning_goes_back_to_a_template_that_takes_it_only_as_a_part():
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
        "{% else %}[THINK]{{ m.content[0].thinking }}[/THINK]{% endif %};{% endfor %}"
    )
    chat = Chat([say("user", "a"), say("assistant", "c", reasoning_content="b")])
    assert template_of(source).render(chat) == "a;[THINK]b[/THINK]c;"


def test_a_turn_that_the_template_ends_after_its_results_is_opened_again():
    source = (
        "{% for m in messages if m.role != 'tool' %}{{ '<' + m.role + '>' }}{% for c in m.tool_calls %}"
        '<tool_call>{"name": "{{ c.function.name }}", '
        '"arguments": {{ c.function.arguments | tojson }}}</tool_call>'
        "{% endfor %}{% if m.tool_calls %}{{ messages[-1].content }}{% endif %}{{ m.content }}"
        "{{ '<end>' if m.content }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt and messages[-1].role != 'tool' }}"
    )
    silent, speaking = (
        Chat([QUESTION, {**CALLING, "content": words}, SECOND], tools=TOOLS) for words in ("", "So.")
    )
    assert template_of(source).render(silent).endswith("second result")
    assert template_of(source).render(speaking).endswith("second resultSo.<end><assistant>")
