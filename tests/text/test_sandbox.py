import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.text.families import TOOLS, template_of
from trunkline.errors import RequestError
from trunkline.text.chat import Chat
from trunkline.text.markup import Markup
from trunkline.text.templating import sandbox
from trunkline.text.templating.renderer import Renderer

MESSAGES = [{"role": "user", "content": "é <b>\n1"}, {"role": "assistant", "content": "so "}]


def render(source, chat):
    return Renderer(source, {}, Markup({})).render(chat)


@pytest.mark.parametrize(
    "source",
    [
        "  {% for m in messages %}\n{{ loop.length }}{{ m | tojson }}{% break %}{% endfor %}",
        "{{ tools | tojson(indent=2, sort_keys=true) | indent(3, true) }}{{ messages | tojson(true) }}",
        "{{ messages | join('-', attribute='role') | replace('s', 'ss', 2) | center(30) }}{{ '=' * 2**3 }}",
        "{% macro f(n) %}{{ f(n - 1) if n }}{{ n }}{% endmacro %}{% set x %}{{ f(3) }}{% endset %}{{ x }}",
        "{% generation %}{{ messages[1].content }}{% endgeneration %}{{ documents }}{{ absent }}",
        "{% for t in tools if t.function.description %}{{ t.function.name.zfill(20) }}{% endfor %}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    (expected,), _ = render_jinja_template([MESSAGES], tools=TOOLS, chat_template=source)
    assert render(source, Chat(MESSAGES, tools=TOOLS)) == expected


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_final_message_is_continued_as_in_transformers(content):
    source = "{% for m in messages %}<{{ " + content + " }}>{% endfor %}"
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=source, continue_final_message=True)
    assert render(source, Chat(MESSAGES, continue_final_message=True)) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}",
        "{% macro f(k) %}{% if k %}{{ f(k - 1) }}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ range(n) | reject('in', range(n) | list) | list }}",
    ],
)
def test_a_template_that_runs_on_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "_CPU_SECONDS", 0.02)
    with pytest.raises(RequestError, match="the chat template was stopped: it ran for over"):
        render(source, Chat(MESSAGES, {"n": 100_000}))


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * n * n }}",
        "{{ [0] * n**2 }}",
        "{{ n ** n }}",
        "{% set ns = namespace(s='x') %}{% for i in range(n) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('x') }}",
        "{% for i in range(n) %}{{ text }}{% endfor %}",
        "{% set all %}{% for i in range(n) %}{{ text + '.' }}{% endfor %}{% endset %}",
        "{{ text | replace('x', text) }}",
        "{{ text.replace('x', text) }}",
        "{{ text | join(text) }}",
        "{{ text.ljust(n * n) }}",
        "{{ '{:>{}}'.format(text, n * n) }}",
        "{{ '%*s' % (n * n, text) }}",
        "{{ text | indent(n * n) }}",
        "{{ messages | tojson(indent=n * n) }}",
    ],
)
def test_a_template_that_grows_without_bound_is_stopped(source):
    with pytest.raises(RequestError, match="the chat template was stopped"):
        render(source, Chat(MESSAGES, {"n": 100_000, "text": "x" * 100_000}))


def test_endless_recursion_is_named_and_the_next_chat_is_served():
    template = template_of("{% macro f() %}{{ f() }}{% endmacro %}{{ f() if deep }}fine")
    with pytest.raises(RequestError, match="recursion"):
        template.render(Chat(MESSAGES, {"deep": True}))
    assert template.render(Chat(MESSAGES)) == "fine"
