"""`trunkline chat`."""

from typing import Annotated, Any

import typer

from trunkline.cli.environment import variable
from trunkline.cli.options import given_values, with_flags
from trunkline.errors import StartupError
from trunkline.frontend.flags import make_settings
from trunkline.settings import FLAGS

_FLAGS = {name: flag for name, flag in FLAGS.items() if flag.scope == "engine"}
_ALSO_FOR_A_SERVER = ("model", "truncation")


def _option(metavar: str, help: str, **details: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **details)


@with_flags(*_FLAGS.values())
def chat(
    context: typer.Context,
    url: Annotated[str | None, _option("ADDRESS", "A server, whose model MODEL then names.")] = None,
    api_key: Annotated[str | None, _option("KEY", "The server's key.", envvar=variable("api_key"))] = None,
    system: Annotated[str | None, _option("TEXT", "A system prompt.")] = None,
    prefix: Annotated[str | None, _option("NAME", "A pin to ask about. Default: a lone --pin.")] = None,
    temperature: Annotated[float | None, _option("T", "Default: the model's.", min=0, max=100)] = None,
    max_tokens: Annotated[int | None, _option("N", "In a reply. Default: no limit.", min=1)] = None,
    **_: Any,
) -> None:
    """Chat in the terminal, with a model or with a server at --url, and see what each turn reuses.

    A chat that outgrows the context loses its oldest turns, unless you give --truncation disabled.
    """
    flags = {name: value for name, value in given_values(context).items() if name in _FLAGS}
    truncation = make_settings("", truncation=flags["truncation"] or "auto").truncation
    given = {"prefix": prefix, "temperature": temperature, "max_tokens": max_tokens, "truncation": truncation}
    options = {name: value for name, value in given.items() if value is not None}
    if url is not None:
        _refuse_engine_flags(context)
    elif not (flags["model"] or flags["config"]):
        raise StartupError("give a MODEL to load, or the --url of a server")

    from trunkline.terminal.chat import run_chat

    if url is None:
        from trunkline.terminal.local import load

        raise typer.Exit(run_chat(load(flags, options), system))

    from trunkline.terminal.remote import connect

    raise typer.Exit(run_chat(connect(url, api_key, flags["model"], options), system))


def _refuse_engine_flags(context: typer.Context) -> None:
    """The environment's may be meant for the server."""
    for name, flag in _FLAGS.items():
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE" and name not in _ALSO_FOR_A_SERVER:
            raise StartupError(f"{flag.option} has no effect with --url: give it to the server")
