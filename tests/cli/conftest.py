import os

import pytest
from typer.testing import CliRunner

from trunkline.cli import app


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """A command that is run inside the tests' process must not take over its log."""
    monkeypatch.setattr("trunkline.cli.options.log_as_server", lambda settings: None)


@pytest.fixture
def start(monkeypatch):
    """Gives the settings that a command would start with."""
    started = []
    for runner in (
        "trunkline.server.run.serve",
        "trunkline.fleet.launcher.run",
        "trunkline.fleet.serving.route",
    ):
        monkeypatch.setattr(runner, lambda settings, *_: started.append(settings))

    def start(command, variables, *flags, first=("model",)):
        monkeypatch.setattr(os, "environ", os.environ | variables)
        result = CliRunner().invoke(app, [command, *first, *map(str, flags)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started.pop()

    return start
