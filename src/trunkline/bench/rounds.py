"""The multi-turn workload's figures by round, as a table and as a plot."""

import statistics
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from trunkline.bench.comparison import Comparison, ServerRuns
from trunkline.bench.images import save_image
from trunkline.bench.multiturn import MultiturnResult
from trunkline.bench.report import format_number, make_table


class _Round(NamedTuple):
    """Medians over the runs."""

    hit_rate: float | None
    first_token_seconds: float

    def __str__(self) -> str:
        hit_rate = "n/a" if self.hit_rate is None else f"{self.hit_rate:.3f}"
        return f"{hit_rate}  {format_number(self.first_token_seconds):>7} s"


def _rounds(server: ServerRuns[MultiturnResult]) -> list[_Round]:
    rounds = []
    for runs in zip(*(run.rounds for run in server.runs), strict=True):
        rates = [figures.hit_rate for figures in runs if figures.hit_rate is not None]
        seconds = statistics.median(figures.first_token_mean_seconds for figures in runs)
        rounds.append(_Round(statistics.median(rates) if rates else None, seconds))
    return rounds


def _ideal_hit_rates(comparison: Comparison[MultiturnResult]) -> list[float]:
    return [figures.ideal_hit_rate for figures in comparison.servers[0].runs[0].rounds]


def rounds_table(comparison: Comparison[MultiturnResult]) -> Table:
    headings = [f"{server.url}\nhit rate, mean first token" for server in comparison.servers]
    table = make_table("Round", "Ideal", *headings)
    by_round = zip(_ideal_hit_rates(comparison), *map(_rounds, comparison.servers), strict=True)
    for number, (ideal, *servers) in enumerate(by_round, start=1):
        table.add_row(str(number), f"{ideal:.3f}", *map(str, servers))
    return table


def plot_rounds(comparison: Comparison[MultiturnResult], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), dpi=150, layout="constrained")
    hits, waits = figure.subplots(1, 2, sharex=True)
    ideal = _ideal_hit_rates(comparison)
    numbers = range(1, len(ideal) + 1)
    for server in comparison.servers:
        rates, seconds = zip(*_rounds(server), strict=True)
        hits.plot(numbers, rates, marker="o", label=server.url)
        waits.plot(numbers, seconds, marker="o")
    hits.plot(numbers, ideal, "k--", linewidth=1, label="ideal")
    hits.set(xlabel="Round", ylabel="Hit rate", ylim=(0, 1))
    hits.locator_params("x", integer=True)
    hits.legend()
    waits.update_datalim([(1, 0)])
    waits.autoscale_view()
    waits.set(xlabel="Round", ylabel="Mean time to first token, s", ylim=(0, None))
    save_image(figure, path)
