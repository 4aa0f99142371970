"""`trunkline fleet` and `trunkline route`."""

from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

import typer

from trunkline.cli.environment import refuse_blank_key
from trunkline.cli.serve import flag, serve
from trunkline.errors import StartupError
from trunkline.frontend.flags import make_settings
from trunkline.settings import Settings


def fleet(
    arguments: Annotated[
        list[str], typer.Argument(metavar="MODEL [FLAGS]", help="As for trunkline serve, for each replica.")
    ],
    replicas: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Servers to start.")] = 2,
) -> None:
    """Run a store, replicas and a router on this machine: the router on --port, the replicas after it."""
    reader = typer.Typer(add_completion=False)
    reader.command()(serve)
    flags = typer.main.get_command(reader).make_context("trunkline serve", list(arguments)).params

    from trunkline.fleet.launcher import run

    run(make_settings(**flags), arguments, replicas)


def route(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="The replicas: http://HOST:PORT.")],
    host: Annotated[str, flag("host", "HOST", "The address to listen on.")] = Settings.host,
    port: Annotated[int, flag("port", "PORT", "0 takes any free port.")] = Settings.port,
    api_key: Annotated[
        list[str] | None,
        flag("api_key", "[TENANT:]KEY", "The replicas' own keys.", callback=refuse_blank_key),
    ] = None,
    drain_seconds: Annotated[
        float, flag("drain_seconds", "SECONDS", "How long open requests may go on after SIGTERM.")
    ] = Settings.drain_seconds,
) -> None:
    """Put replicas that run elsewhere behind one port, which answers as one server does."""
    settings = make_settings("", host=host, port=port, api_key=api_key, drain_seconds=drain_seconds)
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
