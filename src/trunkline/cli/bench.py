"""`trunkline bench`."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from trunkline.bench.client import Server
    from trunkline.bench.comparison import Comparison

app = typer.Typer(
    no_args_is_help=True, help="Measure any OpenAI-compatible server. A second --url gives ratios."
)


def _count(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, metavar="N", help=text)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter("must be a finite number")
    return value


def _amount(metavar: str, text: str) -> Any:
    return typer.Option(min=0, metavar=metavar, help=text, callback=_finite)


Urls = Annotated[
    list[str], typer.Option("--url", metavar="URL", help="The server. Give a second to compare them.")
]
Keys = Annotated[list[str] | None, typer.Option("--api-key", metavar="KEY", help="Once, or for each URL.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="NAME", help="Once, or for each URL.", show_default="the first listed"),
]
Repeats = Annotated[int, _count("Runs on each server.")]
Seed = Annotated[int | None, _count("Of the prompts. New each time by default, so none is cached.", least=0)]
VocabSize = Annotated[int | None, _count("Bounds the prompts' ids, if the server does not say.", least=16)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with every run's figures.")]


@app.command()
def cold(
    context: typer.Context,
    urls: Urls,
    lengths: Annotated[str, typer.Option(metavar="N,N", help="Prompt lengths, in tokens.")] = "512,4096",
    output_tokens: Annotated[int, _count("Decoded after each prompt.", least=2)] = 64,
    repeats: Repeats = 3,
    seed: Seed = None,
    api_keys: Keys = None,
    models: Models = None,
    vocab_size: VocabSize = None,
    as_json: AsJson = False,
) -> None:
    """Prefill and decode speed of one request, with nothing cached."""
    from trunkline.bench.cold import Cold

    _measure(context, Cold(_numbers(lengths, "--lengths"), output_tokens), _connect(context))


@app.command()
def knowledge_base(
    context: typer.Context,
    urls: Urls,
    users: Annotated[int, _count("Each asks one question.")] = 8,
    gap: Annotated[float, _amount("SECONDS", "Between users.")] = 0.25,
    document_tokens: Annotated[int, _count("The prefix that they share.")] = 4096,
    question_tokens: Annotated[int, _count("Each user's own.")] = 32,
    answer_tokens: Annotated[int, _count("Decoded for each user.")] = 64,
    repeats: Repeats = 3,
    seed: Seed = None,
    api_keys: Keys = None,
    models: Models = None,
    vocab_size: VocabSize = None,
    as_json: AsJson = False,
) -> None:
    """Users arrive in quick succession and ask about one new document."""
    from trunkline.bench.knowledge_base import KnowledgeBase

    workload = KnowledgeBase(users, gap, document_tokens, question_tokens, answer_tokens)
    _measure(context, workload, _connect(context))


@app.command()
def pinned(
    context: typer.Context,
    urls: Urls,
    prefix_tokens: Annotated[int, _count("Pinned with prefix_length.")] = 180,
    question_tokens: Annotated[int, _count("Follow the prefix.")] = 32,
    traffic: Annotated[float, _amount("R", "Unrelated tokens, as a multiple of the cache.")] = 4.0,
    request_tokens: Annotated[int, _count("Of each unrelated prompt.")] = 512,
    cache_tokens: Annotated[int | None, _count("The cache's size, if /server_info does not say.")] = None,
    pin_seconds: Annotated[int, _count("The pin's prefix_ttl, which must outlast the traffic.")] = 3600,
    repeats: Repeats = 1,
    seed: Seed = None,
    api_keys: Keys = None,
    models: Models = None,
    vocab_size: VocabSize = None,
    as_json: AsJson = False,
) -> None:
    """What is left of a pinned prefix after the cache is flooded. Quickest on a server with a small cache."""
    from trunkline.bench.pinned import Pinned

    workload = Pinned(prefix_tokens, question_tokens, traffic, request_tokens, cache_tokens, pin_seconds)
    servers = _connect(context)
    for server in servers:
        workload.cache_tokens_of(server)  # fails now, not after the first server's run
    _measure(context, workload, servers)


@app.command()
def multiturn(
    context: typer.Context,
    urls: Urls,
    clients: Annotated[int, _count("Independent conversations.")] = 80,
    rounds: Annotated[int, _count("Turns in each.")] = 10,
    turn_tokens: Annotated[int, _count("New prompt tokens in each turn.")] = 2048,
    output_tokens: Annotated[int, _count("Of each reply, which joins the conversation.")] = 1,
    in_flight: Annotated[int, _count("The most requests at once.")] = 4,
    rate: Annotated[float, _amount("R", "Requests a second, with exponential gaps. 0: no gaps.")] = 16.0,
    shuffle: Annotated[bool, typer.Option(help="Take waiting clients in random order.")] = True,
    barrier: Annotated[bool, typer.Option(help="Finish each round before the next begins.")] = True,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Plot the rounds: .png, .svg or .pdf.")
    ] = None,
    repeats: Repeats = 1,
    seed: Seed = None,
    api_keys: Keys = None,
    models: Models = None,
    vocab_size: VocabSize = None,
    as_json: AsJson = False,
) -> None:
    """Hit rate and time to first token over many long conversations."""
    import rich

    from trunkline.bench.images import check_image
    from trunkline.bench.multiturn import Multiturn
    from trunkline.bench.rounds import plot_rounds, rounds_table

    if plot:
        check_image(plot)
    workload = Multiturn(clients, rounds, turn_tokens, output_tokens, in_flight, rate, shuffle, barrier)
    comparison = _measure(context, workload, _connect(context))
    if not as_json:
        rich.print(rounds_table(comparison))
    if plot:
        plot_rounds(comparison, plot)


@app.command()
def speculation(
    context: typer.Context,
    urls: Urls,
    work: Annotated[
        str, typer.Option(metavar="chat,edit", help="Varied chats; editing a document.")
    ] = "chat,edit",
    users: Annotated[str, typer.Option(metavar="N,N", help="Requests at once.")] = "1",
    output_tokens: Annotated[int, _count("The most in a reply.", least=2)] = 128,
    repeats: Repeats = 3,
    api_keys: Keys = None,
    models: Models = None,
    as_json: AsJson = False,
) -> None:
    """Decode speed and acceptance length on real text, best beside a server that does not speculate."""
    from trunkline.bench.speculation import WORK, SpeculationWorkload

    kinds = tuple(dict.fromkeys(part.strip().lower() for part in work.split(",")))
    if not set(kinds) <= set(WORK):
        raise typer.BadParameter(f"takes any of {', '.join(WORK)}", param_hint="--work")
    _measure(
        context, SpeculationWorkload(kinds, _numbers(users, "--users"), output_tokens), _connect(context)
    )


def _numbers(text: str, flag: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise typer.BadParameter("takes positive numbers, such as 512,4096", param_hint=flag)
    return tuple(dict.fromkeys(map(int, parts)))


def _connect(context: typer.Context) -> "list[Server]":
    from trunkline.bench.client import Server

    urls = context.params["urls"]
    if len(urls) > 2:
        raise typer.BadParameter("takes one server, or two to compare", param_hint="--url")
    keys = _for_each(urls, context.params["api_keys"], "--api-key")
    models = _for_each(urls, context.params["models"], "--model")
    return [context.with_resource(Server(*server)) for server in zip(urls, keys, models, strict=True)]


def _for_each(urls: list[str], values: list[str] | None, flag: str) -> list[str | None]:
    given: list[str | None] = [*values] if values else [None]
    if len(given) not in (1, len(urls)):
        raise typer.BadParameter("give it once, or once for each --url", param_hint=flag)
    return given * (len(urls) // len(given))


def _measure(context: typer.Context, workload: Any, servers: "list[Server]") -> "Comparison[Any]":
    """Runs and prints, by the options that all of the commands have."""
    import rich

    from trunkline.bench.comparison import compare
    from trunkline.bench.report import as_json, figures_table

    options: dict[str, Any] = {name: context.params.get(name) for name in ("repeats", "seed", "vocab_size")}
    comparison = compare(workload, servers, **options, progress=lambda line: typer.echo(line, err=True))
    if context.params["as_json"]:
        head = {"workload": context.info_name, "settings": asdict(workload)}
        print(json.dumps(head | as_json(comparison), indent=2))
    else:
        rich.print(figures_table(comparison))
    return comparison
