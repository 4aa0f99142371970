import json

import pytest
import typer
from typer.testing import CliRunner

from benchmarks import plot


def run(*arguments):
    app = typer.Typer()
    app.command()(plot.main)
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def save(path, workload="cold", encoding="utf-8", **figures):
    servers = [
        {"figures": {key: pair[at] and {"median": pair[at]} for key, pair in figures.items()}}
        for at in (0, 1)
    ]
    settings = {"users": 8, "document_tokens": 4096}
    path.write_text(json.dumps({"workload": workload, "settings": settings, "servers": servers}), encoding)
    return path


def test_each_figure_comes_whole_from_the_file_where_the_peer_did_best(tmp_path):
    files = [
        save(tmp_path / "a", "knowledge-base", seconds=(2, 30)),
        save(tmp_path / "b", "knowledge-base", "utf-16", seconds=(3, 24)),  # as PowerShell redirects
        save(tmp_path / "c", decode_512=(150, 90), prefill_4096=(800, 200), prefill_512=(1200, 400)),
        save(tmp_path / "d", "cold", "utf-8-sig", prefill_512=(1000, 500), decode_512=(160, 80)),
        save(tmp_path / "e", decode_4096=(70, None), prefill_512=(9000, 100)),
    ]
    for order in (files, files[::-1]):
        pairs = plot.read_pairs(order)
        assert [pair.values for pair in pairs] == [(1000, 500), (800, 200), (150, 90), (3, 24)]
    assert run(*files, "--out", tmp_path / "plot.svg", "--names", "_Ours, $theirs$").exit_code == 0
    image, times = (tmp_path / "plot.svg").read_text(), "\N{MULTIPLICATION SIGN}"
    labels = ["_Ours", "$theirs$", "Prefill of 4,096 tokens", "1,000 tokens/s", "24 s", f"8.00{times}"]
    assert [label for label in [*labels, f"1.67{times}"] if f"<!-- {label} -->" not in image] == []


def test_the_benchmarks_own_reports_make_a_small_image(start_mock, bench, tmp_path):
    urls = start_mock().url, start_mock("llama.cpp").url
    for command in ("cold", "concurrent", "knowledge-base --gap 0"):
        report = bench(f"{command} --repeats 1 --json", *urls)
        (tmp_path / f"{report['workload']}.json").write_text(json.dumps(report))
    files = list(tmp_path.glob("*.json"))
    assert [pair.unit for pair in plot.read_pairs(files)] == [*["tokens/s"] * 5, "s"]
    assert run(*files, "--out", tmp_path / "plot.png").exit_code == 0
    assert (tmp_path / "plot.png").stat().st_size < 60_000


@pytest.mark.parametrize("fault", ["missing", "table", "one server", "pinned", "zero"])
def test_a_file_with_nothing_to_plot_is_named(start_mock, bench, tmp_path, fault):
    good, bad = save(tmp_path / "good.json", prefill_8=(2, 1)), tmp_path / "bad.json"
    if fault in ("table", "one server"):
        report = bench(f"cold --lengths 8 --repeats 1 {'--json' * (fault != 'table')}", start_mock().url)
        bad.write_text(report.stdout if fault == "table" else json.dumps(report))
    elif fault != "missing":
        save(bad, "pinned" if fault == "pinned" else "knowledge-base", seconds=(fault == "pinned", 1))
    result = run(good, bad, "--out", tmp_path / "plot.png")
    assert (result.exit_code, "bad.json" in result.output) == (1, True)
    assert not (tmp_path / "plot.png").exists()
