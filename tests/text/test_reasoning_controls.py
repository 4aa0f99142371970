import pytest

from tests.text.families import HARMONY, THINKING, template_of
from trunkline.text.chat import Chat, Thinking

QUESTION = [{"role": "user", "content": "?"}]
PICKY = (
    "{% set effort = reasoning_effort | default('no_think') %}"
    "{{ raise_exception('unknown') if effort not in ['no_think', 'low', 'high'] }}Effort: {{ effort }}"
)
ONLY_MAX = "Effort: {{ 'max' if reasoning_effort == 'max' else 'usual' }}"


@pytest.mark.parametrize(
    ("source", "thinking", "shown"),
    [
        (HARMONY, Thinking(), "medium"),
        (HARMONY, Thinking(True), "medium"),
        (HARMONY, Thinking(True, "low"), "low"),
        (HARMONY, Thinking(True, "minimal"), "low"),
        (HARMONY, Thinking(True, "xhigh"), "high"),
        (HARMONY, Thinking(False, "none"), "low"),
        (PICKY, Thinking(True), "high"),
        (PICKY, Thinking(True, "minimal"), "low"),
        (PICKY, Thinking(False), "no_think"),
        (ONLY_MAX, Thinking(True, "high"), "usual"),
        (ONLY_MAX, Thinking(True, "xhigh"), "max"),
        ("Effort: {{ 'some' if thinking else 'none' }}", Thinking(True), "some"),
        ("Effort: {{ 'none' if thinking_mode == 'disabled' else 'some' }}", Thinking(False), "none"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(source, thinking, shown):
    assert f"Effort: {shown}" in template_of(source).render(Chat(QUESTION, thinking=thinking))


def test_the_requests_own_variables_win():
    chat = Chat(QUESTION, {"reasoning_effort": "high"}, thinking=Thinking(True, "low"))
    assert "Effort: high" in template_of(HARMONY).render(chat)


@pytest.mark.parametrize(
    ("source", "chat", "opener", "start"),
    [
        (THINKING, Chat(QUESTION), "<think>", "open"),
        (THINKING, Chat(QUESTION, thinking=Thinking(False)), "<think>", "closed"),
        (THINKING + "<think>\n", Chat(QUESTION), "<think>", "reasoning"),
        (HARMONY, Chat(QUESTION), "<|channel|>analysis<|message|>", "open"),
        (
            "{{ messages[-1].content }}{{ '</x:think>' if false }}<x:think>",
            Chat(QUESTION),
            "<x:think>",
            "reasoning",
        ),
        *(
            (
                "Use [THINK][/THINK].{{ messages[-1].content }}",
                Chat([{"role": "assistant", "content": begun}], {}, False, True),
                "[THINK]",
                start,
            )
            for begun, start in [
                ("[THINK]So", "reasoning"),
                ("[THINK]So[/THINK]It", "answer"),
                ("It", "answer"),
            ]
        ),
    ],
)
def test_the_prompt_says_how_a_reply_reasons_and_where_it_starts(source, chat, opener, start):
    template = template_of(source)
    form, found = template.reasoning_after(chat, template.render(chat))
    assert (form.opener, found) == (opener, start)
