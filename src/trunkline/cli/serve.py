"""`trunkline serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trunkline.cli.environment import PREFIX, refuse_blank_key
from trunkline.frontend.flags import make_settings
from trunkline.settings import CHOICES, Settings


def flag(name: str, metavar: str | None, text: str, default: str | None = None, **options: Any) -> Any:
    text += f" Default: {default}." if default else ""
    return typer.Option(
        "--" + name.replace("_", "-"),
        envvar=PREFIX + name.upper(),
        show_envvar=False,
        metavar=metavar or "|".join(CHOICES[name]),
        help=text,
        **options,
    )


def serve(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", envvar="TRUNKLINE_MODEL", help="A Hugging Face name or a folder."),
    ],
    host: Annotated[str, flag("host", "HOST", "The address to listen on.")] = Settings.host,
    port: Annotated[int, flag("port", "PORT", "0 takes any free port.")] = Settings.port,
    served_model_name: Annotated[
        str | None, flag("served_model_name", "NAME", "The name in replies.", "MODEL")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        flag("api_key", "[TENANT:]KEY", "Repeatable. Tenants share no cache.", callback=refuse_blank_key),
    ] = None,
    max_queue: Annotated[
        int, flag("max_queue", "N", "Waiting requests, for each tenant.")
    ] = Settings.max_queue,
    drain_seconds: Annotated[
        float, flag("drain_seconds", "SECONDS", "How long open requests may go on after SIGTERM.")
    ] = Settings.drain_seconds,
    device: Annotated[str, flag("device", None, "Where the model runs.")] = Settings.device,
    threads: Annotated[int | None, flag("threads", "N", "Compute threads.", "the usable cores")] = None,
    dtype: Annotated[str, flag("dtype", None, "auto takes what is fast on this hardware.")] = Settings.dtype,
    load_format: Annotated[
        str, flag("load_format", None, "dummy makes random weights from config.json, for benchmarks.")
    ] = Settings.load_format,
    max_model_len: Annotated[
        int | None, flag("max_model_len", "N", "Prompt plus output.", "the model's, or the cache's if less")
    ] = None,
    chat_template: Annotated[
        Path | None, flag("chat_template", "FILE", "A Jinja template.", "the model's")
    ] = None,
    cache_size: Annotated[
        str | None, flag("cache_size", "SIZE", "The device tier, such as 4GiB.", "from free memory")
    ] = None,
    cache_tokens: Annotated[int | None, flag("cache_tokens", "N", "The device tier, in tokens.")] = None,
    page_size: Annotated[
        int | None, flag("page_size", "N", "Slots allocated together: 1, 2, 4 ... 128. Never limits reuse.")
    ] = None,
    pin_budget: Annotated[
        float, flag("pin_budget", "F", "The share of the device tier that pins may hold.")
    ] = Settings.pin_budget,
    pin: Annotated[
        list[Path] | None,
        flag("pin", "FILE", "Repeatable. A system message to pin, or a /v1/prefixes body in a .json file."),
    ] = None,
    host_cache_ratio: Annotated[
        float | None, flag("host_cache_ratio", "R", "Adds a host tier of R times the device tier.", "off")
    ] = None,
    disk_cache: Annotated[
        Path | None, flag("disk_cache", "DIR", "Adds a disk tier, which survives restarts.", "off")
    ] = None,
    disk_cache_size: Annotated[
        str | None,
        flag("disk_cache_size", "SIZE", "The disk tier's limit.", f"{Settings.disk_cache_size >> 30}GiB"),
    ] = None,
    shared_cache: Annotated[
        str | None, flag("shared_cache", "redis://...", "Adds a tier that replicas share.", "off")
    ] = None,
    eviction: Annotated[str, flag("eviction", None, "What leaves a full cache first.")] = Settings.eviction,
    quantize: Annotated[str, flag("quantize", None, "Rounds the weights at load.")] = Settings.quantize,
    speculate: Annotated[str, flag("speculate", None, "What drafts tokens ahead.")] = Settings.speculate,
    draft_model: Annotated[
        str | None,
        flag("draft_model", "MODEL", "An EAGLE-3 head, or a small model with the same tokenizer."),
    ] = None,
    draft_steps: Annotated[
        int | None, flag("draft_steps", "N", "Fixes a draft's depth.", "whatever is fastest")
    ] = None,
    draft_topk: Annotated[
        int | None, flag("draft_topk", "N", "Branches at each step of an EAGLE-3 draft.", "1")
    ] = None,
    draft_tokens: Annotated[
        int | None,
        flag("draft_tokens", "N", "Fixes the tokens verified in a step: the draft and one more."),
    ] = None,
) -> None:
    """Serve a model over HTTP. Every flag can also be set as TRUNKLINE_<FLAG> in the environment."""
    settings = make_settings(**locals())

    from trunkline.server import run

    run.serve(settings)
