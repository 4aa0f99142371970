"""A simulation's outcomes as JSON, as a table with bars, and as an image."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.bar import Bar
from rich.table import Column, Table

from trunkline.bench.images import save_image
from trunkline.bench.simulate import SimulationOutcome, TracedPrompt


def as_json(prompts: list[TracedPrompt], eviction: str, outcomes: list[SimulationOutcome]) -> dict[str, Any]:
    return {
        "eviction": eviction,
        "requests": len(prompts),
        "prompt_tokens": sum(prompt.length for prompt in prompts),
        **(asdict(outcomes[0]) if len(outcomes) == 1 else {}),
        "results": [asdict(outcome) for outcome in outcomes],
    }


def as_table(outcomes: list[SimulationOutcome]) -> Table:
    """With several sizes, each has a bar, and the best one's is full."""
    columns = [Column(heading, justify="right") for heading in ("Cache, tokens", "Reused", "Hit rate")]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    best = max(outcome.hit_rate for outcome in outcomes)
    for outcome in outcomes:
        figures = f"{outcome.cache_tokens:,}", f"{outcome.cached_tokens:,}", f"{outcome.hit_rate:.3f}"
        bars = [Bar(best, 0, outcome.hit_rate, width=32, color="cyan")] if len(outcomes) > 1 else []
        table.add_row(*figures, *bars)
    return table


def plot(outcomes: list[SimulationOutcome], title: str, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    sizes = [outcome.cache_tokens for outcome in outcomes]
    rates = [outcome.hit_rate for outcome in outcomes]
    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.plot(sizes, rates, marker="o")
    for size, rate in zip(sizes, rates, strict=True):
        axes.annotate(f"{rate:.3f}", (size, rate), (2, 7), textcoords="offset points", ha="right")
    axes.set(xscale="log", xlabel="Cache size, tokens", ylabel="Share of prompt tokens reused")
    axes.set_title(title, parse_math=False)
    axes.set_ylim(0, 1.15 * max(rates) or 1)
    axes.set_xticks(sizes, [EngFormatter(sep="")(size) for size in sizes])
    axes.margins(x=0.1)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    save_image(figure, file)
