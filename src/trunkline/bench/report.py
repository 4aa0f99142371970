"""A comparison as a table for people, and as JSON for scripts."""

from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from trunkline.bench.comparison import Comparison, Spread


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:#.3g}".rstrip(".")


def make_table(first_heading: str, *headings: str, caption: str | None = None) -> Table:
    texts = [Text(heading.removeprefix("http://")) for heading in headings]
    columns = [Column(text, justify="right", overflow="fold") for text in texts]
    return Table(first_heading, *columns, box=box.SIMPLE_HEAD, caption=caption)


def figures_table(comparison: Comparison[Any], *, has_random_prompts: bool) -> Table:
    runs, ratios = comparison.servers[0].runs, comparison.ratios()
    headings = [server.url for server in comparison.servers]
    notes = [f"Median (least to most) of {len(runs)} runs." if len(runs) > 1 else "One run."]
    if ratios:
        headings.append("Ratio")
        notes.append("A ratio above 1 favours the first.")
    if has_random_prompts:
        notes.append(f"Seed {comparison.seed}.")
    table = make_table("", *headings, caption=" ".join(notes))
    spreads = [server.spreads() for server in comparison.servers]
    for figure in runs[0].figures():
        ratio = [f"{ratios[figure.key]:.2f}x"] if figure.key in ratios else []
        table.add_row(figure.label, *(_format_spread(server[figure.key]) for server in spreads), *ratio)
    return table


def as_json(comparison: Comparison[Any]) -> dict[str, Any]:
    servers = [
        {
            "url": server.url,
            "model": server.model,
            "figures": {key: spread and asdict(spread) for key, spread in server.spreads().items()},
            "runs": [asdict(run) for run in server.runs],
        }
        for server in comparison.servers
    ]
    return {"seed": comparison.seed, "servers": servers, "ratios": comparison.ratios()}


def _format_spread(spread: Spread | None) -> str:
    if spread is None:
        return "n/a"
    if spread.min == spread.max:
        return format_number(spread.median)
    return f"{format_number(spread.median)} ({format_number(spread.min)} to {format_number(spread.max)})"
