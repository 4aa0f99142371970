import json
import logging
import sys

import pytest

from trunkline.logs.formats import FORMATTERS

HOSTILE = 'x" status=200\n2027-01-01T00:00:00.000Z INFO request\r\x1b[2J\x9b\u2028\u202e\x85\udc80\\'


def formatted(kind, message, *, level=logging.INFO, error=None, handles_prompts=True, **fields):
    record = logging.LogRecord("trunkline.x", level, "", 0, "%s", (message,), error)
    record.created, record.fields = 86400.25, fields
    return FORMATTERS[kind]({"model": "m"}, handles_prompts=handles_prompts).format(record)


def failure(message):
    try:
        raise ValueError(message)
    except ValueError:
        return sys.exc_info()


def test_both_formats_have_the_same_fields():
    text, as_json = (formatted(kind, "request", status=200, tenant="a b") for kind in FORMATTERS)
    assert text == '1970-01-02T00:00:00.250Z INFO request model=m status=200 tenant="a b"'
    assert json.loads(as_json) == {
        **{"time": "1970-01-02T00:00:00.250Z", "level": "info", "logger": "trunkline.x"},
        **{"message": "request", "model": "m", "status": 200, "tenant": "a b"},
    }


@pytest.mark.parametrize("kind", FORMATTERS)
def test_no_text_starts_a_line_or_reaches_a_terminal(kind):
    line = formatted(kind, HOSTILE, path=HOSTILE)
    assert line.isprintable()
    assert (json.loads(line)["path"] if kind == "json" else json.loads(line.split(" path=")[1])) == HOSTILE


def test_a_tracebacks_lines_are_indented_so_that_none_passes_for_a_record():
    _, *trace = formatted("text", "failed", error=failure(HOSTILE), handles_prompts=False).splitlines()
    assert any("INFO request" in line for line in trace)
    assert all(line.startswith("    ") and line.isprintable() for line in trace)


@pytest.mark.parametrize("kind", FORMATTERS)
def test_an_exceptions_message_is_left_out_where_it_might_quote_a_prompt(kind):
    error = failure("the launch code")
    line = formatted(kind, "failed", error=error)
    assert ("ValueError" in line, "in failure" in line, "launch code" in line) == (True, True, False)
    assert "launch code" in formatted(kind, "failed", error=error, handles_prompts=False)
    assert "launch code" in formatted(kind, "crashed", error=error, level=logging.CRITICAL)
