"""Small templates with the habits of the families that we serve."""

from trunkline.text.calls import Call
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
TEMPLATES = {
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
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
MARKERS += ["<|tool_call_start|>", "<|tool_call_end|>"]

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
    Call("call_1", "get-weather", '{"city": "7", "days": 7, "from": [true, false]}'),
    Call("call_2", "note", '{"text": "a \\"}\\", (b), \\\\ \'c\'\\n  <d> é"}'),
]


def template_of(family):
    return ChatTemplate(TEMPLATES.get(family, family), {})
