"""Each test has a process of its own, since it takes over that process's logging."""

import json
import subprocess
import sys

import pytest

PRELUDE = """
import logging, sys, threading, warnings
from trunkline.logs.setup import *
from trunkline.settings import Settings
ours = logging.getLogger("trunkline.part")
"""
OTHER_WRITERS = """
library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
library.propagate = False
hold_log()
warnings.warn("while importing")
log_as_engine(Settings(model="m", log_format="json", log_level="debug"))
logging.getLogger("http_client").debug("Authorization: secret")
ours.debug("a detail")
library.warning("from a handler")
warnings.warn("a warning")
print("10%\\r100%", file=sys.stderr)
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise KeyError("the end")
"""


def stderr_of(program, *arguments):
    command = [sys.executable, *(["-c", PRELUDE + program] if program else []), *arguments]
    return subprocess.run(command, capture_output=True, text=True).stderr.splitlines()


def test_whatever_python_writes_to_stderr_becomes_a_line_of_json():
    lines = list(map(json.loads, stderr_of(OTHER_WRITERS)))
    expected = ["while importing", "a detail", "from a handler", "a warning", "100%", "thread", "crashed"]
    assert all(words in line["message"] for words, line in zip(expected, lines, strict=True))
    assert {line["model"] for line in lines} == {"m"}
    assert "KeyError: 'the end'" in lines[-1]["traceback"]


def test_a_failed_start_is_a_line_of_json_too(tmp_path):
    (line,) = stderr_of(
        "", "-m", "trunkline", "serve", tmp_path / "no", "--port", "0", "--log-format", "json"
    )
    assert (json.loads(line)["level"], "does not exist" in line) == ("error", True)


@pytest.mark.parametrize(
    ("arguments", "endings"),
    [
        ("", ["host: a warning", "host: the host's"]),
        ("log_level='info'", ["INFO progress", "WARNING a warning", "host: the host's"]),
        ("log_level='error'", ["host: the host's"]),
        ("log_format='json'", ['"message": "a warning"}', "host: the host's"]),
    ],
)
def test_the_library_is_quiet_unless_asked_and_leaves_the_root_logger_alone(arguments, endings):
    lines = stderr_of(f"""
logging.basicConfig(format="host: %(message)s")
before = logging.root.level, [*logging.root.handlers], sys.stderr, sys.excepthook, warnings.showwarning
for _ in range(2):
    log_as_library(Settings(model="m", {arguments}))
assert before == (logging.root.level, logging.root.handlers, sys.stderr, sys.excepthook, warnings.showwarning)
ours.info("progress")
ours.warning("a warning")
logging.warning("the host's")
""")
    assert len(lines) == len(endings)
    assert all(any(line.endswith(ending) for line in lines) for ending in endings)
