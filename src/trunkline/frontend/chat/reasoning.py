"""Each protocol's and server's fields for controlling reasoning. Every route with a chat takes them all."""

from collections.abc import Mapping
from typing import Any

from trunkline.frontend.fields import BOOLEAN, STRING, boolean_or, integer, one_of, record, unsupported
from trunkline.text.chat import Thinking

_BUDGET = integer(-1)  # -1 is no limit
# llama.cpp's, vLLM's and SGLang's names.
BUDGET_FIELDS = dict.fromkeys(
    [
        *("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"),
        *("thinking_token_budget", "max_thinking_tokens"),
    ],
    _BUDGET,
)
THINKING_FIELDS = {
    "reasoning_effort": STRING,
    "reasoning": record(
        {
            "effort": STRING,
            "enabled": BOOLEAN,
            "max_tokens": _BUDGET,
            "context": one_of("auto", "current_turn", "all_turns"),
            "mode": unsupported("standard"),
            "experimental": unsupported({}),
        }
    ),
    "thinking": record({"type": STRING, "budget_tokens": _BUDGET}, ["type"]),
    "enable_thinking": BOOLEAN,
    "think": boolean_or(STRING),
    **BUDGET_FIELDS,
}


def read_thinking(checked: Mapping[str, Any]) -> Thinking:
    """From fields that `THINKING_FIELDS` has checked. Of two that disagree, the first below counts."""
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
        effort=effort or checked.get("output_config", {}).get("effort"),  # Anthropic's, which is no switch
        budget_tokens=next((each for each in budgets if each is not None and each >= 0), None),
    )
