import json
import subprocess
import sys

from benchmarks import peaks

# In a process of its own, since the rig changes how Python collects garbage.
_SMALL_RUN = """
from benchmarks.growth import __main__ as growth

sizes = {"Prompt": 2000, "Nodes,": 2000, "Remembered": 50, "Waiting": 5, "Decoding": 3, "Segments": 80}
sizes |= {"Pinned": 4000, "Pins": 3}
growth.CASES = [case._replace(sizes=(sizes[case.name.split()[0]],) * 2) for case in growth.CASES]
growth.main(as_json=True)
"""


def test_every_case_of_growth_runs_on_the_real_engine():
    run = subprocess.run([sys.executable, "-c", _SMALL_RUN], stdout=subprocess.PIPE, check=True)
    rows = json.loads(run.stdout)
    assert len({row["case"] for row in rows}) == 12
    assert all(min(row["values"]) > 0 for row in rows if row["figure"].endswith("ms"))


def test_both_of_the_processors_peaks_are_measured(monkeypatch):
    monkeypatch.setattr(peaks, "_RUNS", 1)
    monkeypatch.setattr(peaks, "_READ_BYTES", 2**22)
    monkeypatch.setattr(peaks, "_LOOP_REPEATS", 1000)
    assert set(peaks.measure(2)) == {"billion_operations_per_second", "gigabytes_read_per_second"}
