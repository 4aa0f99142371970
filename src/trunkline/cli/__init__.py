"""The `trunkline` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from trunkline import __version__
from trunkline.cli.batch import batch
from trunkline.cli.chat import chat
from trunkline.cli.environment import check_environment
from trunkline.cli.serve import fleet, route, serve
from trunkline.cli.simulate import simulate
from trunkline.cli.train_eagle import train_eagle
from trunkline.cli.translation import in_our_flags
from trunkline.errors import StartupError, TrunklineError
from trunkline.logs.setup import report_fatal

BENCH_HELP = "Measure any OpenAI-compatible server. A second --url gives ratios."
APP_OPTIONS: dict[str, Any] = {
    "context_settings": {"help_option_names": ["-h", "--help"]},
    "no_args_is_help": True,
    "add_completion": False,
    "pretty_exceptions_enable": False,
}
_TAKE_SETTINGS = ("serve", "fleet", "route", "batch", "chat")
_OLLAMA_COMMANDS = {
    "run": "use `trunkline chat MODEL`",
    "pull": "a model is downloaded when `trunkline serve` or `trunkline chat` first names it",
    **dict.fromkeys(["list", "ps"], "GET /v1/models lists a server's models"),
}


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _OLLAMA_COMMANDS:
            raise StartupError(f"{args[0]} is Ollama's command: {_OLLAMA_COMMANDS[args[0]]}")
        name, command, arguments = super().resolve_command(ctx, args)
        if name in _TAKE_SETTINGS:
            # A fleet takes serve's flags too, and hands them on.
            parameters = [*self.commands[name].params, *self.commands["serve"].params]
            options = (each for each in parameters if isinstance(each, TyperOption))
            own_flags = {flag: not option.is_flag for option in options for flag in option.opts}
            arguments = in_our_flags(arguments, own_flags, takes_model=name != "route")
        return name, command, arguments


app = typer.Typer(cls=_Commands, **APP_OPTIONS)
app.command()(serve)
app.command(context_settings={"ignore_unknown_options": True})(fleet)
app.command()(route)
app.command()(batch)
app.command()(chat)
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
    if context.invoked_subcommand in _TAKE_SETTINGS:
        check_environment()


def main() -> None:
    try:
        app(prog_name="trunkline")
    except TrunklineError as error:
        report_fatal(str(error))
        sys.exit(1)
