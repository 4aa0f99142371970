"""Rewrites a command line that has other servers' flags, before it is parsed. So --help shows only ours.

No error here shows a value, which may be a secret.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence

from trunkline.errors import StartupError
from trunkline.frontend.foreign_flags import FOREIGN_FLAGS

_SINGLE_DASH_WORD = re.compile(r"-[a-zA-Z][a-zA-Z-]*")


def in_our_flags(arguments: Sequence[str], own_flags: Mapping[str, bool], *, takes_model: bool) -> list[str]:
    """`own_flags` says whether each of the command's takes a value. The parser refuses unknown long ones."""
    remaining, translated = deque(arguments), []
    others, refusals = [], []  # the words that are not our flags or their values, and the flags' errors
    first_by_ours: dict[str, tuple[str, str]] = {}
    while remaining and remaining[0] != "--":
        argument = remaining.popleft()
        flag, equals, value = argument.partition("=")
        flag = flag.replace("_", "-")  # vLLM takes either
        if flag in own_flags:
            translated.append(flag + equals + value)
            if own_flags[flag] and remaining and not equals:
                translated.append(remaining.popleft())
        elif (flag := flag.partition(".")[0]) in FOREIGN_FLAGS:  # as in vLLM's --speculative-config.method
            advice = FOREIGN_FLAGS[flag].advice
            ours = _translate(flag, deque([value]) if equals else remaining, has_value=bool(equals))
            if ours is None:
                refusals.append(f"{flag} is another server's flag: {advice}")
            for each in ours or ():
                first_flag, first = first_by_ours.setdefault(each.partition("=")[0], (flag, each))
                if first != each and first_flag != flag:
                    refusals.append(f"{first_flag} and {flag} disagree: {advice}")
                translated.append(each)
                others += [] if each.startswith("-") else [each]
        elif _SINGLE_DASH_WORD.fullmatch(flag) and flag != "-h" and flag[:2] not in own_flags:
            refusals.append(
                f"there is no flag {flag}: --help lists those that there are"
            )  # the parser would split it
        else:
            translated.append(argument)
            others.append(argument)
    if refusals:  # all at once, since a pasted command often has several
        raise StartupError("\n  ".join(dict.fromkeys(refusals)))
    if takes_model and len(others) > 1 and not any(word.startswith("-") for word in others):
        raise StartupError(
            "there is more than one MODEL, or a flag has more than one value: give --api-key, "
            "--allowed-origins or --extra-model once for each value, and --served-model-name one name"
        )
    return [*translated, *remaining]


def _translate(flag: str, following: deque[str], *, has_value: bool) -> list[str] | None:
    """None if it cannot be obeyed. Takes the flag's value off `following`, if it has one."""
    foreign, value = FOREIGN_FLAGS[flag], ""
    ours = None if has_value else foreign.alone
    for pattern, for_value in foreign.by_value.items():
        if following and re.fullmatch(pattern, following[0]):
            ours, value = for_value, following.popleft()
            break
    return None if ours is None else [argument.format(value) for argument in ours.split()]
