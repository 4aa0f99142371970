"""What `make test` does about a program that the machine lacks."""

import subprocess

import pytest

from scripts import fetch_programs
from scripts.fetch_programs import Source
from tests import conftest


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """A virtual environment's commands, on a machine that has no program at all."""
    (commands := tmp_path / "an env's bin").mkdir()
    monkeypatch.setattr(fetch_programs, "_COMMANDS", commands)
    monkeypatch.setattr(fetch_programs, "_PROGRAMS", tmp_path / "an env's programs")
    monkeypatch.setenv("PATH", str(tmp_path))
    return commands


def source_of(script):
    def fetch(folder):
        (folder / "usr/lib/any-linux-gnu").mkdir(parents=True)
        (program := folder / "program").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return program

    return Source("a test", fetch)


def test_the_first_source_whose_program_runs_is_kept_with_its_libraries(commands):
    unreachable = Source("nowhere", lambda folder: (folder / "absent").read_bytes())
    sources = [unreachable, source_of("exit 127"), source_of('echo "$1 $LD_LIBRARY_PATH"')]
    assert fetch_programs.provide("redis-server", sources)
    assert fetch_programs.provide("redis-server", [])  # it is not fetched again
    output = subprocess.check_output([commands / "redis-server", "a  b"], text=True)
    assert output == f"a  b {fetch_programs._PROGRAMS}/redis-server/usr/lib/any-linux-gnu\n"


def test_a_program_that_does_not_run_leaves_nothing_behind(commands):
    assert not fetch_programs.provide("redis-server", [source_of("exit 127")])
    assert [*commands.iterdir(), *fetch_programs._PROGRAMS.iterdir()] == []


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--require-programs"], 1)])
def test_a_missing_program_skips_its_tests_and_says_so_but_fails_in_ci(tmp_path, capsys, flags, status):
    test = "from tests.programs import find_program\ndef test_it(): find_program('no-such-program')"
    (path := tmp_path / f"test_needy_{status}.py").write_text(test)
    isolated = [
        "--disable-plugin-autoload",
        "--import-mode=importlib",
        "--capture=no",
        "-p",
        "no:cacheprovider",
    ]
    assert pytest.main([str(path), *isolated, *flags], plugins=[conftest]) == status
    assert ("NOT RUN: 1 of the tests, because no-such-program" in capsys.readouterr().out) == (status == 0)
