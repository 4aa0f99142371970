"""The fields with which each protocol and server controls reasoning. Every chat route accepts them all."""

from collections.abc import Mapping
from typing import Any

from trunkline.frontend import fields as ft
from trunkline.text.chat import Thinking

_BUDGET = ft.integer(-1)  # -1 is no limit
# The names of the budget in llama.cpp, and then in vLLM and SGLang.
_LLAMA_CPP_BUDGETS = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
BUDGET_FIELDS = dict.fromkeys([*_LLAMA_CPP_BUDGETS, "thinking_token_budget", "max_thinking_tokens"], _BUDGET)
_REASONING_FIELDS = {
    "effort": ft.STRING,
    "enabled": ft.BOOLEAN,
    "max_tokens": _BUDGET,
    "context": ft.one_of("auto", "current_turn", "all_turns"),
    "mode": ft.unsupported("standard"),
    "experimental": ft.unsupported({}),
}
THINKING_FIELDS = {
    "reasoning_effort": ft.STRING,
    "reasoning": ft.record(_REASONING_FIELDS),
    "thinking": ft.record({"type": ft.STRING, "budget_tokens": _BUDGET}, ["type"]),
    "enable_thinking": ft.BOOLEAN,
    "think": ft.string_or(ft.STRING, ft.BOOLEAN),
    **BUDGET_FIELDS,
}


def read_thinking(checked: Mapping[str, Any]) -> Thinking:
    """Reads fields that `THINKING_FIELDS` has checked. If two disagree, the one listed first below wins."""
    reasoning, thinking = checked.get("reasoning", {}), checked.get("thinking", {})
    think = checked.get("think")
    efforts = [checked.get("reasoning_effort"), reasoning.get("effort"), think]
    effort = next((each.lower() for each in efforts if each and isinstance(each, str)), None)
    switches = [
        checked.get("enable_thinking"),
        thinking["type"] != "disabled" if thinking else None,
        effort != "none" if effort else None,
        reasoning.get("enabled"),
        think,
    ]
    budgets = [thinking.get("budget_tokens"), reasoning.get("max_tokens"), *map(checked.get, BUDGET_FIELDS)]
    return Thinking(
        enabled=next((each for each in switches if isinstance(each, bool)), None),
        effort=effort or checked.get("output_config", {}).get("effort"),  # Anthropic's turns nothing on
        budget_tokens=next((each for each in budgets if each is not None and each >= 0), None),
    )
