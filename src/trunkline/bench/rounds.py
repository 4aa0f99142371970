"""The multi-turn workload's figures by round, as a table and as a plot."""

import statistics
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from trunkline.bench.comparison import Comparison, Measured
from trunkline.bench.images import save_image
from trunkline.bench.multiturn import MultiturnResult
from trunkline.bench.report import format_number, make_table


class _Round(NamedTuple):
    """Medians over the runs."""

    hit_rate: float | None
    first_token_seconds: float


def _rounds(server: Measured[MultiturnResult]) -> list[_Round]:
    rounds = []
    for runs in zip(*(run.rounds for run in server.runs), strict=True):
        rates = [turns.hit_rate for turns in runs if turns.hit_rate is not None]
        seconds = statistics.median(turns.first_token_mean_seconds for turns in runs)
        rounds.append(_Round(statistics.median(rates) if rates else None, seconds))
    return rounds


def _ideal_hit_rates(comparison: Comparison[MultiturnResult]) -> list[float]:
    return [turns.ideal_hit_rate for turns in comparison.servers[0].runs[0].rounds]


def rounds_table(comparison: Comparison[MultiturnResult]) -> Table:
    headings = [f"{server.url}\nhit rate, mean first token" for server in comparison.servers]
    table = make_table("Round", "Ideal", *headings)
    by_round = zip(_ideal_hit_rates(comparison), *map(_rounds, comparison.servers), strict=True)
    for number, (ideal, *servers) in enumerate(by_round, start=1):
        cells = [f"{'n/a' if hit is None else f'{hit:.3f}'}  {format_number(s):>7} s" for hit, s in servers]
        table.add_row(str(number), f"{ideal:.3f}", *cells)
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
