"""Tries a grammar before the engine gets it, where a slow one would hold up every stream.

llguidance cannot be interrupted, so a grammar that may be slow is tried in a child process that can be.
"""

import re
import signal
import subprocess
import sys

from llguidance import LLMatcher, LLTokenizer

from trunkline.text.grammar.rules import NO_FORCING

_CPU_SECONDS = 0.2  # CPU time, since a busy machine would stretch wall-clock time
_SAMPLED_BYTES = 8
_TOKEN_IDS = re.compile(r"<\[\^?[\d,-]+\]>")


def find_problem(grammar: str) -> str:
    """Returns why a grammar without marker tokens cannot be enforced, or "" if it can."""
    grammar = _TOKEN_IDS.sub("<[0]>", grammar)  # the dry run's only tokens are bytes
    problem = _dry_run_in_child(grammar) if grammar.startswith(NO_FORCING) else _dry_run(grammar)
    return re.sub(r"^(at )?\d+\(\d+\): ", "", problem)[:250]


def _dry_run(grammar: str) -> str:
    """Generates a few bytes, since a grammar can be valid and still have no finite text."""
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    for _ in range(_SAMPLED_BYTES):
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped() or matcher.is_accepting():
            break
        matcher.consume_token(allowed.index(max(allowed)))
    first, *others = matcher.get_error().split("\n")
    if first == "NoExtensionBias":
        return "no text can match it"
    # A regex's fault comes after some lines that quote it.
    return next((line.removeprefix("error: ") for line in others if line.startswith("error: ")), first)


def _dry_run_in_child(grammar: str) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if child.returncode < 0:
        return "it is too complex"
    child.check_returncode()
    return child.stdout.decode()


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # its signal ends the process
    sys.stdout.buffer.write(_dry_run(sys.stdin.buffer.read().decode()).encode())
