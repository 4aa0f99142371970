"""The `trunkline` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from trunkline import __version__
from trunkline.cli.batch import batch
from trunkline.cli.environment import check_environment
from trunkline.cli.serve import fleet, route, serve
from trunkline.cli.simulate import simulate
from trunkline.cli.train_eagle import train_eagle
from trunkline.errors import TrunklineError
from trunkline.logs.setup import report_fatal

BENCH_HELP = "Measure any OpenAI-compatible server. A second --url gives ratios."

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command(context_settings={"ignore_unknown_options": True})(fleet)
app.command()(route)
app.command()(batch)
app.command()(simulate)
app.command()(train_eagle)


@app.command(help=BENCH_HELP, add_help_option=False, context_settings={"ignore_unknown_options": True})
def bench(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    from trunkline.cli.bench import app as workloads

    workloads(arguments or [], prog_name="trunkline bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trunkline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """An LLM server that computes each token's state once."""
    if context.invoked_subcommand in (
        "serve",
        "fleet",
        "route",
        "batch",
    ):  # the commands that read the environment
        check_environment()


def main() -> None:
    try:
        app(prog_name="trunkline")
    except TrunklineError as error:
        report_fatal(str(error))
        sys.exit(1)
