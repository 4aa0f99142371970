"""The known call and reasoning formats. `recognition.py` takes the exact white space from each template."""

from dataclasses import replace

from trunkline.text.formats.description import PYTHON, CallFormat, Literals, ReasoningFormat, Tags

_OBJECT = '{"name": "{name}", "arguments": '
_BAR = "\uff5c"  # DeepSeek's markers have a full-width bar, and a low block for a space
_MINIMAX = "]<]minimax[>["


def _json_list(opener: str, closer: str = "") -> CallFormat:
    closing = ("]", closer) if closer else ("]",)
    return CallFormat(opening=(opener, "["), head=(_OBJECT,), tail=("}",), between=", ", closing=closing)


def _function_tags(call: str) -> CallFormat:
    return CallFormat(
        head=(f"<{call}>\n", "<function={name}>\n"),
        arguments=Tags(("<parameter={key}>\n",), "\n</parameter>\n"),
        tail=("</function>\n", f"</{call}>"),
        between="\n",
    )


def _key_value_tags(tag: str, *after_name: str) -> CallFormat:
    """`tag` has a `%s` for each tag's own name."""
    call, key, value = (tag % name for name in ("tool_call", "arg_key", "arg_value"))
    return CallFormat(
        head=(f"<{call}>", "{name}", *after_name),
        arguments=Tags((f"<{key}>{{key}}", f"</{key}>", f"<{value}>"), f"</{value}>"),
        tail=(f"</{call}>",),
    )


def _invoke_tags(section: str, prefix: str = "", attribute: str = "") -> CallFormat:
    return CallFormat(
        opening=(f"<{section}>\n",),
        head=(f'<{prefix}invoke name="{{name}}">\n',),
        arguments=Tags((f'<{prefix}parameter name="{{key}}"{attribute}>',), f"</{prefix}parameter>\n"),
        tail=(f"</{prefix}invoke>",),
        between="\n",
        closing=(f"\n</{section}>",),
    )


def _deepseek(name: str) -> str:
    return f"<{_BAR}{name}{_BAR}>".replace(" ", "\u2581")


# Qwen 2 and 3, Granite 4 and many others. Also ours, for templates that know no tools.
HERMES = CallFormat(head=("<tool_call>\n", _OBJECT), tail=("}\n", "</tool_call>"), between="\n")
_DEEPSEEK = CallFormat(
    opening=(_deepseek("tool calls begin"),),
    head=(_deepseek("tool call begin"), "{name}", _deepseek("tool sep")),
    tail=(_deepseek("tool call end"),),
    closing=(_deepseek("tool calls end"),),
)
_DSML = f"{_BAR}DSML{_BAR}"
_MUSE = _invoke_tags("atem:function_calls", "atem:")

CALL_FORMATS = {
    "Hermes": HERMES,
    "Llama 3": CallFormat(
        head=('{"name": "{name}", "parameters": ',),
        tail=("}",),
        between=None,
        other_heads=(("<|python_tag|>", '{"name": "{name}", "parameters": '),),
    ),
    "Mistral Nemo": replace(_json_list("[TOOL_CALLS]"), ids="nine characters"),
    "Mistral": CallFormat(
        head=("[TOOL_CALLS]", "{name}", "[ARGS]"),
        other_heads=(("[TOOL_CALLS]", "{name}", "[CALL_ID]{id}", "[ARGS]"),),
        ids="nine characters",
    ),
    "Qwen3.5": _function_tags("tool_call"),  # and Qwen3-Coder, Nemotron 3, LFM3 and Step 3.5
    "Seed-OSS": _function_tags("seed:tool_call"),
    "LFM2": CallFormat(
        opening=("<|tool_call_start|>", "["),
        head=("{name}",),
        arguments=PYTHON,
        between=", ",
        closing=("]", "<|tool_call_end|>"),
        hint="List of tools:",
    ),
    "Gemma 4": CallFormat(
        head=("<|tool_call>", "call:{name}"),
        arguments=Literals(("{", "}"), "{key}:", ",", raw_quote='<|"|>'),
        tail=("<tool_call|>",),
        ends=("<|tool_response>",),
    ),
    "Harmony": CallFormat(
        head=(" to=functions.{name}", "<|channel|>commentary ", "json", "<|message|>"),
        between=None,
        other_heads=(
            ("<|channel|>commentary", " to=functions.{name} ", "<|constrain|>", "json", "<|message|>"),
            ("<|channel|>analysis", " to=functions.{name} ", "code", "<|message|>"),
            (" to=functions.{name}", "<|channel|>commentary ", "<|constrain|> ", "json", "<|message|>"),
        ),
        ends=("<|call|>",),
    ),
    "GLM": replace(_key_value_tags("%s"), ends=("<|observation|>",)),  # and Ling, Laguna and Spark
    "K2 Horizon": replace(
        _key_value_tags("ifm|%s"), opening=("<ifm|tool_calls>",), closing=("</ifm|tool_calls>",)
    ),
    "Hy3": replace(
        _key_value_tags("%s:opensource", "<tool_sep:opensource>"),
        opening=("<tool_calls:opensource>",),
        closing=("</tool_calls:opensource>",),
    ),
    "DeepSeek R1": replace(
        _DEEPSEEK,
        head=(_deepseek("tool call begin"), f"function{_deepseek('tool sep')}", "{name}\n", "```json\n"),
        tail=("\n```", _deepseek("tool call end")),
        between="\n",
        hint=_deepseek("tool sep"),
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek V3.2": _invoke_tags(f"{_DSML}function_calls", _DSML, ' string="{is_string}"'),
    "DeepSeek V4": _invoke_tags(f"{_DSML}tool_calls", _DSML, ' string="{is_string}"'),
    "Kimi K2": CallFormat(
        opening=("<|tool_calls_section_begin|>",),
        head=("<|tool_call_begin|>", "functions.", "{name}", ":{index}", "<|tool_call_argument_begin|>"),
        tail=("<|tool_call_end|>",),
        closing=("<|tool_calls_section_end|>",),
        ids="name and index",
    ),
    "Kimi K3": CallFormat(
        opening=("<|open|>tools<|sep|>",),
        head=('<|open|>call tool="{name}" index="{index}"<|sep|>',),
        arguments=Tags(('<|open|>argument key="{key}" type="{type}"<|sep|>',), "<|close|>argument<|sep|>"),
        tail=("<|close|>call<|sep|>",),
        closing=("<|close|>tools<|sep|>",),
    ),
    "MiniMax M1": CallFormat(
        opening=("<tool_calls>\n",), head=(_OBJECT,), tail=("}",), between="\n", closing=("\n</tool_calls>",)
    ),
    "MiniMax M2": _invoke_tags("minimax:tool_call"),
    "MiniMax M3": CallFormat(
        opening=(f"{_MINIMAX}<tool_call>\n",),
        head=(f'{_MINIMAX}<invoke name="{{name}}">',),
        arguments=Tags((f"{_MINIMAX}<{{key}}>",), f"{_MINIMAX}</{{key}}>", nested=True),
        tail=(f"{_MINIMAX}</invoke>",),
        between="\n",
        closing=(f"\n{_MINIMAX}</tool_call>",),
    ),
    "Granite 3": replace(_json_list("<|tool_call|>"), hint="<|tool_call|>"),
    "Nemotron 2": _json_list("<TOOLCALL>", "</TOOLCALL>"),
    "Apriel": _json_list("<tool_calls>", "</tool_calls>"),
    "Apertus": replace(_json_list("<|tools_prefix|>", "<|tools_suffix|>"), head=('{"{name}": ',)),
    "Command A": replace(
        _json_list("<|START_ACTION|>", "<|END_ACTION|>"),
        head=('{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ',),
    ),
    "Command R": replace(
        _json_list("Action:\n```json", "```"),
        head=('{\n        "tool_name": "{name}",\n        "parameters": ',),
    ),
    "Functionary": CallFormat(head=("<function={name}>",), tail=("</function>",)),
    "GigaChat": CallFormat(head=("<|function_call|>", _OBJECT), tail=("}",), between=None),
    "Inkling": CallFormat(
        head=("{name}<|content_invoke_tool_json|>", '{"name":"{name}","args":'),
        tail=("}",),
        between="<|end_message|><|message_model|>",
    ),
    "MiniCPM 5": CallFormat(
        head=('<function name="{name}">',),
        arguments=Tags(('<param name="{key}">',), "</param>", cdata=True),
        tail=("</function>",),
    ),
    "Muse": replace(
        _MUSE,
        opening=(),
        head=(" to={name}<|message|>", *_MUSE.opening, *_MUSE.head),
        tail=(*_MUSE.tail, *_MUSE.closing),
        between="<|eom|><|start|>assistant",
        closing=(),
    ),
    "Solar": CallFormat(
        opening=("<|tool_calls|>",),
        head=("<|tool_call:begin|>{id}", "<|tool_call:name|>{name}", "<|tool_call:args|>"),
        tail=("<|tool_call:end|>",),
        ends=("<|calls|>",),
    ),
}

# Formats that are just a pair of tags, such as <think> and </think>, need no entry here.
REASONING_FORMATS = {
    "Harmony": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        answer_openers=(
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final {id}<|message|>",
            "<|channel|>final <|constrain|> {id}<|message|>",
        ),
        answer_closer="<|end|>",
        next_message="<|start|>assistant",
        ends=("<|return|>", "<|call|>"),
    ),
    "Gemma 4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "Granite 3": ReasoningFormat(
        "<think>",
        "</think>",
        answer_openers=("<response>",),
        answer_closer="</response>",
        answers_only_after_reasoning=True,
        hint="<response></response>",
    ),
    "Kimi K3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_openers=("<|open|>response<|sep|>",),
        answer_closer="<|close|>response<|sep|>",
        ends=("<|close|>message<|sep|>",),
    ),
    "Apertus": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "Apriel": ReasoningFormat(
        "Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]", ends=("[END FINAL RESPONSE]",)
    ),
    **{
        name: ReasoningFormat(
            "<|START_THINKING|>",
            "<|END_THINKING|>",
            answer_openers=(f"<|START_{answer}|>",),
            answer_closer=f"<|END_{answer}|>",
            hint=f"<|START_{answer}|>",
        )
        for name, answer in [("Command A", "TEXT"), ("Command R7B", "RESPONSE")]
    },
    "Inkling": ReasoningFormat(
        "<|content_thinking|>",
        "<|end_message|>",
        answer_openers=("<|content_text|>",),
        answer_closer="<|end_message|>",
        next_message="<|message_model|>",
        ends=("<|content_model_end_sampling|>",),
    ),
    "Muse": ReasoningFormat(
        " to=self<|message|>",
        "<|eom|>",
        answer_openers=(" to=user<|message|>", " to=commentary<|message|>"),
        answer_closer="<|eom|>",
        next_message="<|start|>assistant",
    ),
    "Solar": ReasoningFormat(
        "<|think|>",
        "<|end|>",
        answer_openers=("<|content|>",),
        answer_closer="<|end|>",
        next_message="<|begin|>assistant",
        hint="<|content|>",
    ),
}
