"""`trunkline fleet`."""

from typing import Annotated

import typer

from trunkline.cli.serve import serve
from trunkline.frontend.flags import make_settings


def fleet(
    arguments: Annotated[
        list[str], typer.Argument(metavar="MODEL [FLAGS]", help="As for trunkline serve, for each replica.")
    ],
    replicas: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Servers to start.")] = 2,
) -> None:
    """Run a store, replicas and the smg router on loopback: the router on --port, the replicas after it."""
    reader = typer.Typer(add_completion=False)
    reader.command()(serve)
    flags = typer.main.get_command(reader).make_context("trunkline serve", list(arguments)).params

    from trunkline.fleet import run

    run(make_settings(**flags), arguments, replicas)
