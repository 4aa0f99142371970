import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_a_very_short_soak_finds_no_fault():
    """It has every check but that of memory, and fails unless every feature was used."""
    command = [sys.executable, "-m", "tests.soak", "--minutes", "0.1", "--replicas", "1", "--json"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=False)
    assert json.loads(run.stdout)["faults"] == []
    assert run.returncode == 0
