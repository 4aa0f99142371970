"""`trunkline simulate`."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trunkline.settings import FLAGS, Settings

if TYPE_CHECKING:
    from trunkline.bench.simulate import SimulationOutcome
    from trunkline.bench.simulate_trace import TracedPrompt


def simulate(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="A JSON Lines file in Mooncake's format.")],
    cache_tokens: Annotated[
        list[str], typer.Option(metavar="N", help="Such as 1M or 1,000,000. Repeat it to compare sizes.")
    ],
    eviction: Annotated[
        str, typer.Option(metavar="|".join(FLAGS["eviction"].choices), help="The policy.")
    ] = Settings.eviction,
    block_size: Annotated[int, typer.Option(min=1, metavar="N", help="Tokens for each hash id.")] = 512,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw hit rate against size. Needs matplotlib.")
    ] = None,
) -> None:
    """Hit rates of a trace through the real cache, with no model."""
    from rich.console import Console

    from trunkline.bench import simulate_report as report
    from trunkline.bench.images import check_image
    from trunkline.bench.simulate import parse_tokens
    from trunkline.bench.simulate_trace import read_trace

    FLAGS["eviction"].validate(eviction)
    sizes = sorted({parse_tokens(text) for text in cache_tokens})
    if plot:
        check_image(plot)
    prompts = read_trace(trace, block_size)
    outcomes = [_replay_with_progress(prompts, size, eviction) for size in sizes]
    title = f"{trace.name}: {len(prompts):,} requests, {eviction} eviction"
    if as_json:
        print(json.dumps(report.as_json(prompts, eviction, outcomes), indent=2))
    else:
        typer.echo(title)
        Console().print(report.as_table(outcomes))
    if plot:
        report.plot(outcomes, title, plot)


def _replay_with_progress(prompts: "list[TracedPrompt]", size: int, eviction: str) -> "SimulationOutcome":
    from rich.console import Console
    from rich.progress import Progress

    from trunkline.bench.simulate import replay

    with Progress(console=Console(stderr=True), refresh_per_second=4) as progress:
        task = progress.add_task(f"{size:,} tokens", total=len(prompts))
        outcome = replay(prompts, size, eviction, partial(progress.advance, task))
    if outcome.oversized_requests:
        note = f"requests longer than {size:,} tokens, counted as misses: {outcome.oversized_requests:,}"
        typer.echo(f"trunkline: warning: {note}", err=True)
    return outcome
