"""`trunkline serve`, `trunkline fleet` and `trunkline route`."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from trunkline.cli.options import given_values, read_settings, start_log, with_flags
from trunkline.errors import StartupError
from trunkline.settings import FLAGS


@with_flags(*(flag for flag in FLAGS.values() if flag.scope != "fleet"))
def serve(context: typer.Context, **_: Any) -> None:
    """Serve a model over HTTP. Every flag can also be set as TRUNKLINE_<FLAG> in the environment.

    Flags win over the environment, and that over a --config file.
    The usual flags of llama.cpp, vLLM and SGLang work too, or their error says what to use.
    """
    settings = start_log(read_settings(context))

    from trunkline.server import run

    run.serve(settings)


@with_flags(*(flag for flag in FLAGS.values() if flag.scope == "fleet"))
def fleet(
    context: typer.Context,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL [FLAGS]", help="As for trunkline serve, for each replica."),
    ] = None,
    **_: Any,
) -> None:
    """Run a store, replicas and a router on this machine: the router on --port, the replicas after it."""
    parser = typer.Typer(add_completion=False)
    parser.command()(serve)
    parsed = typer.main.get_command(parser).make_context("trunkline serve", list(arguments or ()))
    settings = start_log(read_settings(parsed, **given_values(context)))

    from trunkline.fleet.launcher import run

    run(settings, arguments or ())


@with_flags(
    *(FLAGS[name] for name in ("config", "log_level", "log_format", "host", "port")),
    *(FLAGS[name] for name in ("allowed_origins", "drain_seconds")),
    replace(FLAGS["api_key"], help="The replicas' own keys."),
)
def route(
    context: typer.Context,
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="The replicas: http://HOST:PORT.")],
    **_: Any,
) -> None:
    """Put replicas that run elsewhere behind one port, which answers as one server does."""
    settings = start_log(read_settings(context, model=""))
    replicas = list(dict.fromkeys(map(_read_url, urls)))

    from trunkline.fleet import serving

    serving.route(settings, replicas)


def _read_url(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text.strip())
        has_more = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not has_more:
            return f"{url.scheme}://{url.netloc.lower()}"
    raise StartupError(f"a replica's URL is http://HOST:PORT, not {text!r}")
