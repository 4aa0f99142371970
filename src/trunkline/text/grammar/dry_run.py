"""Tries a grammar before the engine has to, where a slow one would hold up every stream.

llguidance cannot be interrupted, so a grammar that may be slow is tried in a process that can.
"""

import re
import signal
import subprocess
import sys

from llguidance import LLMatcher, LLTokenizer

from trunkline.text.grammar.rules import NO_FORCING

_CPU_SECONDS = 0.2  # not the clock's, which a busy machine would stretch
_REHEARSED_BYTES = 8


def find_problem(grammar: str) -> str:
    """Empty if a grammar without marker tokens can be enforced."""
    problem = _rehearse_apart(grammar) if grammar.startswith(NO_FORCING) else _rehearse(grammar)
    return re.sub(r"^at \d+\(\d+\): ", "", problem)[:250]


def _rehearse(grammar: str) -> str:
    """What is wrong with it, if anything. Some are valid, and still have no finite text."""
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    for _ in range(_REHEARSED_BYTES):
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped() or matcher.is_accepting():
            break
        matcher.consume_token(allowed.index(max(allowed)))
    return matcher.get_error().partition("\n")[0]


def _rehearse_apart(grammar: str) -> str:
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=grammar.encode(), capture_output=True
    )
    if child.returncode < 0:
        return "it is too complex"
    child.check_returncode()
    return child.stdout.decode()


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # its signal ends the process
    sys.stdout.buffer.write(_rehearse(sys.stdin.buffer.read().decode()).encode())
