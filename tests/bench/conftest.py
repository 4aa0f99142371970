import json

import pytest
from typer.testing import CliRunner

from tests.bench.mock_server import MockServer
from trunkline.cli.bench import app


@pytest.fixture
def start_mock():
    mocks = []

    def start(*arguments, **options):
        mocks.append(MockServer(*arguments, **options))
        return mocks[-1]

    yield start
    for mock in mocks:
        mock.shutdown()
        mock.server_close()


@pytest.fixture
def bench():
    """Runs a command line against some URLs. With --json it returns the parsed report."""

    def run(command, *urls):
        arguments = [*command.split(), *(word for url in urls for word in ("--url", url))]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": "200"})
        return json.loads(result.stdout) if "--json" in arguments else result

    return run


@pytest.fixture
def medians():
    def of(report, server=0):
        figures = report["servers"][server]["figures"]
        return {key: spread and spread["median"] for key, spread in figures.items()}

    return of
