"""`trunkline bench`. Each workload is a command, and its fields are that command's own flags."""

import json
import math
from dataclasses import Field, asdict, fields
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any, get_args, get_origin

import rich
import typer

from trunkline.bench import report
from trunkline.bench.agent import Agent
from trunkline.bench.client import Server
from trunkline.bench.cold import Cold
from trunkline.bench.comparison import compare
from trunkline.bench.concurrent import Concurrent
from trunkline.bench.consistency import Consistency
from trunkline.bench.images import check_image
from trunkline.bench.knowledge_base import KnowledgeBase
from trunkline.bench.multiturn import Multiturn
from trunkline.bench.pinned import Pinned
from trunkline.bench.rounds import plot_rounds, rounds_table
from trunkline.bench.speculation import WORK, SpeculationWorkload
from trunkline.cli import APP_OPTIONS, BENCH_HELP
from trunkline.cli.options import with_parameters

app = typer.Typer(help=BENCH_HELP, **APP_OPTIONS)


def _option(name: str, kind: Any, default: Any, text: str, *flags: str, **details: Any) -> Parameter:
    option = typer.Option(default, *flags, help=text, **details)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=kind)


_count = partial(_option, metavar="N", min=1)
_URLS = _option("urls", list[str], ..., "The server. Give a second to compare them.", "--url", metavar="URL")
_COMMON = [
    _option("api_key", list[str], None, "Once, or for each URL.", metavar="KEY"),
    _option(
        "model", list[str], None, "Once, or for each URL.", metavar="NAME", show_default="the first listed"
    ),
    _option("as_json", bool, False, "Print JSON, with every run's figures.", "--json"),
]
_RANDOM_PROMPTS = [
    _count("seed", int, None, "Of the prompts. New each time by default, so none is cached.", min=0),
    _count("vocab_size", int, None, "Bounds the prompts' ids, if the server does not say.", min=16),
]
_PLOT = _option("plot", Path, None, "Plot the rounds: .png, .svg or .pdf.", metavar="FILE", dir_okay=False)


def _workload_option(field: "Field[Any]") -> Parameter:
    details = dict(field.metadata)
    text, flags, kind, default = details.pop("help"), details.pop("flags", ()), field.type, field.default
    if get_origin(kind) is tuple:  # written with commas
        details["callback"] = _numbers if int in get_args(kind) else _kinds_of_work
        kind, default = str, ",".join(map(str, default))  # type: ignore[arg-type]
    elif kind is float:
        details |= {"min": 0, "callback": _finite}
    elif kind is not bool:
        details = {"min": 1, "metavar": "N"} | details
    return _option(field.name, kind, default, text, *flags, **details)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter("must be a finite number")
    return value


def _numbers(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise typer.BadParameter("takes positive numbers, such as 512,4096")
    return tuple(dict.fromkeys(map(int, parts)))


def _kinds_of_work(text: str) -> tuple[str, ...]:
    kinds = tuple(dict.fromkeys(part.strip().lower() for part in text.split(",")))
    if not set(kinds) <= set(WORK):
        raise typer.BadParameter(f"takes any of {', '.join(WORK)}")
    return kinds


def _one_for_each(urls: list[str], values: list[Any] | None, flag: str) -> list[Any]:
    values = values or [None]
    if len(values) not in (1, len(urls)):
        raise typer.BadParameter("give it once, or once for each --url", param_hint=flag)
    return values * (len(urls) // len(values))


def _measure(context: typer.Context, workload: Any, options: dict[str, Any]) -> None:
    urls, plot = options["urls"], options.get("plot")
    if plot:
        check_image(plot)
    if len(urls) > 2:
        raise typer.BadParameter("takes one server, or two to compare", param_hint="--url")
    keys = _one_for_each(urls, options["api_key"], "--api-key")
    models = _one_for_each(urls, options["model"], "--model")
    servers = [context.with_resource(Server(*server)) for server in zip(urls, keys, models, strict=True)]
    if isinstance(workload, Pinned):
        for server in servers:
            workload.cache_tokens_of(server)  # fails now, not after the first server's run
    runs = {name: options[name] for name in ("repeats", "seed", "vocab_size") if name in options}
    comparison = compare(workload, servers, **runs, progress=partial(typer.echo, err=True))
    if options["as_json"]:
        head = {"workload": context.info_name, "settings": asdict(workload)}
        print(json.dumps(head | report.as_json(comparison), indent=2))
    else:
        rich.print(report.figures_table(comparison, has_random_prompts="seed" in options))
        if isinstance(workload, Multiturn):
            rich.print(rounds_table(comparison))
    if plot:
        plot_rounds(comparison, plot)


def _add_command(name: str, workload: Any, *extra: Parameter, repeats: int) -> None:
    own = [_workload_option(field) for field in fields(workload)]

    @app.command(name, help=workload.__doc__)
    @with_parameters([_URLS, *own, _count("repeats", int, repeats, "Runs on each server."), *extra, *_COMMON])
    def command(context: typer.Context, **options: Any) -> None:
        _measure(context, workload(**{each.name: options[each.name] for each in own}), options)


_add_command("cold", Cold, *_RANDOM_PROMPTS, repeats=3)
_add_command("concurrent", Concurrent, *_RANDOM_PROMPTS, repeats=3)
_add_command("knowledge-base", KnowledgeBase, *_RANDOM_PROMPTS, repeats=3)
_add_command("pinned", Pinned, *_RANDOM_PROMPTS, repeats=1)
_add_command("multiturn", Multiturn, _PLOT, *_RANDOM_PROMPTS, repeats=1)
_add_command("speculation", SpeculationWorkload, repeats=3)
_add_command("agent", Agent, repeats=1)
_add_command("consistency", Consistency, repeats=1)
