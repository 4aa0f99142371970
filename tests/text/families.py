"""Small templates with the habits of the families that we serve."""

from trunkline.text.calls import ToolCall
from trunkline.text.template import ChatTemplate

_ALTERNATE = (
    "{% for m in messages[(messages[0].role == 'system') | int :] if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}"
    "{% endfor %}"
)
_LIST_TOOLS = (
    "{% if tools %}<|turn|>tools\n{% for t in tools %}{{ t | tojson }};{% endfor %}</s>\n{% endif %}"
)
_HEADER = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"


def _template(calls, before="", listing=_LIST_TOOLS):
    body = "<|turn|>{{ m.role }}\n{{ m.content | trim }}{% if m.tool_calls %}" + calls + "{% endif %}</s>\n"
    return before + listing + "{% for m in messages %}" + body + "{% endfor %}" + _HEADER


def _each(call, between=""):
    return "{% for c in m.tool_calls %}" + call + "{{ '" + between + "' if not loop.last }}{% endfor %}"


_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_HERMES_CALLS = _each(f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>', "\\n")
_PARAMETERS = (
    "{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
)
_KEYWORDS = (
    "{% for key, value in c.function.arguments.items() %}"
    "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %}"
)
_VALUE = "{{ value if value is string else value | tojson }}"
_GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, item in v | dictsort %}{{ key }}:{{ show(item) }}{{ ',' if not loop.last }}"
    "{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for item in v %}{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _arguments(argument):
    return "{% for key, value in c.function.arguments.items() %}" + argument + "{% endfor %}"


def _deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


TEMPLATES = {
    "gemma 4": _template(
        _each(f"<|tool_call>call:{_NAME}{{{{ show(c.function.arguments) }}}}<tool_call|>"), _GEMMA_VALUE
    ),
    "glm": _template(
        _each(
            f"<tool_call>{_NAME}\n"
            + _arguments(f"<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{_VALUE}</arg_value>\n")
            + "</tool_call>",
            "\\n",
        )
    ),
    "deepseek": _template(
        _deepseek("<|tool_calls_begin|>")
        + _each(
            _deepseek("<|tool_call_begin|>")
            + _NAME
            + _deepseek("<|tool_sep|>")
            + _JSON
            + _deepseek("<|tool_call_end|>")
        )
        + _deepseek("<|tool_calls_end|>"),
        listing="",
    ),
    "kimi": _template(
        "<|tool_calls_section_begin|>"
        + _each(f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>")
        + "<|tool_calls_section_end|>"
    ),
    "minimax": _template(
        "<minimax:tool_call>\n"
        + _each(
            f'<invoke name="{_NAME}">'
            + _arguments(f'<parameter name="{{{{ key }}}}">{_VALUE}</parameter>')
            + "</invoke>"
        )
        + "</minimax:tool_call>"
    ),
    "granite": _template(
        "", listing="{% if tools %}Answer with <|tool_call|> and JSON: {{ tools | tojson }}{% endif %}"
    ),
    "nemotron": _template(
        "<TOOLCALL>[" + _each(f'{{"name": "{_NAME}", "arguments": {_JSON}}}', ", ") + "]</TOOLCALL>"
    ),
    "hermes": _template(_HERMES_CALLS),
    "llama": _template(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}"
        + _each(f'{{"name": "{_NAME}", "parameters": {_JSON}}}')
    ),
    "mistral list": _template(
        "[TOOL_CALLS]["
        + _each(f'{_NINE}{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ c.id }}}}"}}', ", ")
        + "]",
        _ALTERNATE,
    ),
    "mistral": _template(
        _each(f"{_NINE}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}"), _ALTERNATE
    ),
    "xml": _template(
        _each(f"<tool_call>\n<function={_NAME}>\n{_PARAMETERS}</function>\n</tool_call>", "\\n")
    ),
    "python": _template("<|tool_call_start|>[" + _each(f"{_NAME}({_KEYWORDS})", ", ") + "]<|tool_call_end|>"),
    "python, no calls": _template("", listing="{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"),
    "no tools": _template("", listing=""),
    "no tools, alternating": _template(
        "", _ALTERNATE + "{% for m in messages if m.role == 'tool' %}{{ 1 / 0 }}{% endfor %}", ""
    ),
}
# As Qwen3's: reasoning is kept only since the last user message.
THINKING = (
    _LIST_TOOLS + "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role + '\\n' }}"
    "{% if m.reasoning_content and loop.index0 > last.user %}"
    "<think>\n{{ m.reasoning_content }}\n</think>{{ '\\n\\n' }}{% endif %}"
    "{{ m.content.split('</think>')[-1].lstrip() }}"
    "{% if m.tool_calls %}{{ '\\n' if m.content }}" + _HERMES_CALLS + "{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"
)
# As gpt-oss's: each part of a turn is a message, which holds one call at most and names a result by the last.
HARMONY = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}{{ tools | tojson }}<|end|>"
    "{% set last = namespace(name='') %}{% for m in messages %}"
    "{% if m.thinking and m.tool_calls %}{{ raise_exception('both') if m.content }}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{% set last.name = c.function.name %}"
    f"<|start|>assistant to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ 'functions.' + last.name if m.role == 'tool' else m.role }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
HARMONY_MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
MARKERS += [
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<arg_value>",
    "</arg_value>",
]

WEATHER = {
    "name": "get-weather",
    "description": "Looks out of the window.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "enum": ["Oslo", "東京", "7"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "from": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        },
        "required": ["city"],
    },
}
NOTE = {"name": "note", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, NOTE)]
CALLS = [
    ToolCall("call_1", "get-weather", '{"city": "7", "days": 7, "from": [true, false]}'),
    ToolCall("call_2", "note", '{"text": "a \\"}\\", (b), \\\\ \'c\'\\n  <d> é"}'),
]


def template_of(family):
    return ChatTemplate(TEMPLATES.get(family, family), {})
