"""Translates a request's reasoning settings into the variables that one template understands."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from trunkline.text.chat import Thinking

Render: TypeAlias = Callable[[Mapping[str, Any]], str]  # renders a short chat with these variables, or ""

_LEVELS = {"none": 0, "no_think": 0, "minimal": 1, "low": 2, "medium": 3, "high": 4, "xhigh": 5, "max": 6}
# For templates that ignore `enable_thinking`: other variables, with their values for off and on.
_SWITCHES = {"thinking": (False, True), "thinking_mode": ("disabled", "enabled"), "thinking_budget": (0, -1)}
_UNKNOWN = "probe-effort"


class ReasoningControls:
    def __init__(self, render: Render, source: str) -> None:
        def is_switch(name: str, values: tuple[Any, Any]) -> bool:
            off, on = (render({name: value}) for value in values)
            return bool(off and on and off != on)

        has_usual_switch = is_switch("enable_thinking", (False, True))
        others = (item for item in _SWITCHES.items() if item[0] in source and is_switch(*item))
        self._switch = None if has_usual_switch else next(others, None)
        on = self._switch_to(True)
        # "medium" stands for a template's own default. One that prints any word is given the usual three.
        prints_any_word = _UNKNOWN in render({"reasoning_effort": _UNKNOWN})
        usual = ["low", "medium", "high"] if prints_any_word else ["medium"]
        named = [each for each in _LEVELS if each in usual or re.search(rf"""['"]{each}['"]""", source)]
        reads_effort = "reasoning_effort" in source
        self._efforts = [each for each in named if reads_effort and render({**on, "reasoning_effort": each})]
        self.has_levels = bool(self._efforts)
        self._is_off_by_effort = not (has_usual_switch or self._switch)

    def variables(self, thinking: Thinking) -> dict[str, Any]:
        variables = {} if thinking.enabled is None else self._switch_to(thinking.enabled)
        effort, has_none = thinking.effort, any(_LEVELS[each] == 0 for each in self._efforts)
        if thinking.enabled is False:
            effort = "none" if self._is_off_by_effort else None
        elif thinking.enabled and has_none and self._is_off_by_effort:
            effort = effort or "medium"
        if effort and self._efforts:
            variables["reasoning_effort"] = self._nearest(effort)
        return variables

    def _switch_to(self, enabled: bool) -> dict[str, Any]:
        other = {self._switch[0]: self._switch[1][enabled]} if self._switch else {}
        return {"enable_thinking": enabled, **other}

    def _nearest(self, effort: str) -> str:
        """Picks the nearest effort that the template has: the higher of two, and never "none" for "low"."""
        wanted = _LEVELS.get(effort, _LEVELS["medium"])
        candidates = [each for each in self._efforts if _LEVELS[each] or not wanted] or self._efforts
        return min(candidates, key=lambda each: (abs(_LEVELS[each] - wanted), -_LEVELS[each]))
