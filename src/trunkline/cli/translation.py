"""Rewrites a command line that has other servers' flags, before it is parsed. So --help shows only ours."""

import re
from collections import deque
from collections.abc import Mapping, Sequence

from trunkline.errors import StartupError
from trunkline.frontend.foreign_flags import FOREIGN_FLAGS


def in_our_flags(arguments: Sequence[str], own_flags: Mapping[str, bool]) -> list[str]:
    """`own_flags` says whether each of the command's takes a value. Unknown ones are left alone."""
    remaining, translated = deque(arguments), []
    first_by_ours: dict[str, tuple[str, str]] = {}
    while remaining and remaining[0] != "--":
        argument = remaining.popleft()
        flag, equals, value = argument.partition("=")
        flag = flag.replace("_", "-")  # vLLM takes either
        if flag in own_flags:
            translated.append(flag + equals + value)
            if own_flags[flag] and remaining and not equals:
                translated.append(remaining.popleft())
        elif flag in FOREIGN_FLAGS:
            for ours in _translate(flag, deque([value]) if equals else remaining, has_value=bool(equals)):
                first_flag, first = first_by_ours.setdefault(ours.partition("=")[0], (flag, ours))
                if first != ours and first_flag != flag:
                    raise StartupError(f"{first_flag} and {flag} disagree: {FOREIGN_FLAGS[flag].advice}")
                translated.append(ours)
        else:
            translated.append(argument)
    return [*translated, *remaining]


def _translate(flag: str, following: deque[str], *, has_value: bool) -> list[str]:
    """Takes the flag's value off `following`, if it has one. No error shows it, as it may be a secret."""
    foreign, value = FOREIGN_FLAGS[flag], ""
    ours = None if has_value else foreign.alone
    for pattern, for_value in foreign.by_value.items():
        if following and re.fullmatch(pattern, following[0]):
            ours, value = for_value, following.popleft()
            break
    if ours is None:
        raise StartupError(f"{flag} is another server's flag: {foreign.advice}")
    return [argument.format(value) for argument in ours.split()]
