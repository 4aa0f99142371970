import json
import logging
import os

import pytest

from trunkline.logs import writer
from trunkline.logs.formats import JsonFormatter
from trunkline.logs.writer import BackgroundHandler

LINES = 5000  # several times what a pipe holds


def log_through(descriptor):
    logger = logging.Logger("test")
    logger.addHandler(BackgroundHandler(descriptor, JsonFormatter({}, handles_prompts=True)))
    return logger


@pytest.mark.parametrize("blocking", [True, False])
def test_lines_that_nobody_reads_are_dropped_and_then_counted(monkeypatch, blocking):
    monkeypatch.setattr(writer, "MAX_QUEUED_BYTES", 2**14)
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    logger = log_through(writing)
    for number in range(LINES):
        logger.info("%d", number)
    kept, dropped = [], 0
    with open(reading) as pipe:
        while len(kept) + dropped < LINES:
            if "dropped" in (line := json.loads(pipe.readline())):
                dropped += line["dropped"]
            else:
                kept.append(int(line["message"]))
    assert (len(kept) + dropped, kept[0], kept) == (LINES, 0, sorted(set(kept)))
    assert dropped > LINES // 2


def test_the_lines_of_two_writers_to_one_pipe_stay_whole():
    reading, writing = os.pipe()
    for logger in (log_through(writing), log_through(writing)):
        for number in range(LINES):
            logger.info("%d", number)
    with open(reading) as pipe:
        numbers = [int(json.loads(pipe.readline())["message"]) for _ in range(2 * LINES)]
    assert sorted(numbers) == sorted([*range(LINES)] * 2)
