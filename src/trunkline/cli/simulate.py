"""`trunkline simulate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from trunkline.settings import FLAGS, Settings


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
        Path | None, typer.Option(metavar="FILE", help="Also plot hit rate against size. Needs matplotlib.")
    ] = None,
) -> None:
    """Hit rates of a trace through the real cache, with no model."""
    from rich.console import Console
    from rich.progress import track

    from trunkline.bench import simulate_report as report
    from trunkline.bench.images import check_image
    from trunkline.bench.simulate import parse_tokens, read_trace, replay

    FLAGS["eviction"].validate(eviction)
    sizes = sorted({parse_tokens(text) for text in cache_tokens})
    if plot:
        check_image(plot)
    prompts = read_trace(trace, block_size)
    total_tokens, outcomes = sum(prompt.length for prompt in prompts), []
    for size in sizes:
        tracked = track(prompts, f"{size:,} tokens", console=Console(stderr=True), refresh_per_second=4)
        outcomes.append(replay(tracked, total_tokens, size, eviction))
        if oversized := outcomes[-1].oversized_requests:
            note = f"requests longer than {size:,} tokens, counted as misses: {oversized:,}"
            typer.echo(f"trunkline: warning: {note}", err=True)
    title = f"{trace.name}: {len(prompts):,} requests, {eviction} eviction"
    if as_json:
        print(json.dumps(report.as_json(prompts, eviction, outcomes), indent=2))
    else:
        typer.echo(title)
        Console().print(report.as_table(outcomes))
    if plot:
        report.plot(outcomes, title, plot)
