import os
from collections import Counter

import pytest
import torch

from tests.programs import MISSING, find_program

# The models here are tiny, and torch's threads would fight the kernels' and the servers' for the cores.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """Keeps the remembered file hashes out of the home folder. Downloaded models stay where they are."""
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(usual, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user-cache"))


@pytest.fixture(scope="session")
def chromium():
    return find_program("chromium")


@pytest.fixture(scope="session")
def redis_server():
    return find_program("redis-server")


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs", action="store_true", help="fail the tests that lack chromium or redis-server"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.config.getoption("--require-programs") and (program := _missing_program(report)):
        report.outcome, report.longrepr = "failed", f"{program} {MISSING}"
    return report


def pytest_terminal_summary(terminalreporter):
    skipped = Counter(filter(None, map(_missing_program, terminalreporter.stats.get("skipped", ()))))
    for program, count in skipped.items():
        line = f"NOT RUN: {count} of the tests, because {program} {MISSING}. Install it and run them again."
        terminalreporter.write_line(line, yellow=True, bold=True)


def _missing_program(report):
    if report.skipped and isinstance(report.longrepr, tuple):
        _, _, reason = report.longrepr
        if reason.endswith(MISSING):
            return reason.removesuffix(MISSING).split()[-1]
    return None
