"""Every setting, declared once.

A field of `Settings` is also a flag with its help, a `TRUNKLINE_*` variable, a key of a config file and an
argument of `LLM`. To add all of them, add the field.
"""

import hashlib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from trunkline.errors import StartupError
from trunkline.origins import read_origins

MODEL_MARK = "prefix:"  # begins a `model` that names a pin, for the programs that can set nothing else


def parse_size(text: str) -> int:
    """Bytes in a size such as `20GiB`, `20 gb` or `512M`. Only kB, MB, GB and TB are powers of 1000."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b?)", text.strip().lower())
    if match is None:
        raise StartupError(f"{text!r} is not a size: write it like 20GiB, 20 GB or 512M")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** (" kmgt".index(prefix or " ")))


def _parse_context_length(text: str) -> int | None:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768, and auto or -1 leaves it to the server."""
    if text.strip().lower() in ("auto", "-1"):
        return None
    if not (match := re.fullmatch(r"(-?\d{1,18})([kKmM]?)", text.strip())):
        raise StartupError(f"--max-model-len takes a number of tokens, such as 32768 or 32K, not {text!r}")
    return int(match[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]


def _check_page_size(size: int) -> None:
    if size not in (1, 2, 4, 8, 16, 32, 64, 128):
        raise StartupError(f"--page-size must be a power of two from 1 to 128, not {size}")


def _check_revision(revision: str) -> None:
    # It is also the name of a file in the hub's cache.
    if not re.fullmatch(r"[^\s/]+(/[^\s/]+)*", revision) or ".." in revision:
        raise StartupError(f"--revision takes a branch, a tag or a commit, not {revision!r}")


def _check_store_url(url: str) -> None:
    with suppress(ValueError):  # its message may quote the password
        parts = urlsplit(url)
        rest_is_plain = re.fullmatch(r"(/\d*)?", parts.path) and "@" not in parts.query + parts.fragment
        if url.startswith(("redis://", "rediss://")) and parts.hostname and parts.port != 0 and rest_is_plain:
            return
    raise StartupError(
        "--shared-cache takes redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS; "
        "percent-encode any of / ? # [ ] in the password"
    )


def _tenant_by_key(entries: tuple[str, ...]) -> dict[str, str]:
    tenants: dict[str, str] = {}
    for entry in entries:
        tenant, _, key = entry.strip().rpartition(":")
        if not key:
            raise StartupError("--api-key takes KEY or TENANT:KEY, and the key cannot be empty")
        # A tenant's name reaches logs and the disk tier, so a bare key must not be its own name.
        tenant = tenant or "key-" + hashlib.sha256(key.encode()).hexdigest()[:16]
        if tenants.setdefault(key, tenant) != tenant:
            raise StartupError("--api-key gives one key to two tenants")
    return tenants


def _model_by_name(entries: tuple[str, ...]) -> dict[str, str]:
    models: dict[str, str] = {}
    for entry in entries:
        name, _, model = (part.strip() for part in entry.partition("="))
        if "=" not in entry:
            model = name
        if not (name and model and name.isprintable()):
            raise StartupError(f"--extra-model takes NAME=MODEL, not {entry!r}")
        if name.startswith(MODEL_MARK):
            raise StartupError(f"--extra-model cannot be named {name!r}: {MODEL_MARK}NAME names a pin")
        if name.casefold() in map(str.casefold, models):
            raise StartupError(f"--extra-model gives the name {name!r} to two models")
        models[name] = model
    return models


@dataclass(frozen=True)
class Flag:
    """A field of `Settings`, with what `flag` was told about it."""

    name: str
    annotation: Any
    default: Any
    help: str
    metavar: str = "N"
    shown: str | None = None  # what --help gives as the default, where the value itself would say little
    limits: tuple[float, float] | None = None
    parse: Callable[[str], Any] | None = None  # reads a value that is given as text
    check: Callable[[Any], object] | None = None
    scope: Literal["engine", "http", "fleet"] = "engine"  # `LLM` takes the first kind, and `serve` two
    secret: bool = False

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def choices(self) -> tuple[str, ...]:
        kinds = (self.annotation, *get_args(self.annotation))  # it may be optional
        return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())

    @property
    def repeatable(self) -> bool:
        return get_origin(self.annotation) is tuple

    @property
    def value_type(self) -> Any:
        """`int` for `int`, `int | None` and `tuple[int, ...]` alike."""
        return str if self.choices else next(iter(get_args(self.annotation)), self.annotation)

    def validate(self, value: Any) -> None:
        if self.choices and value not in (*self.choices, self.default):
            raise StartupError(f"{self.option} must be one of {', '.join(self.choices)}, not {value!r}")
        if value is not None and self.limits and not self.limits[0] <= value <= self.limits[1]:
            low, high = self.limits
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise StartupError(f"{self.option} must be {bounds}, not {value}")
        if value is not None and self.check:
            self.check(value)


def flag(default: Any, help: str, metavar: str = "N", **details: Any) -> Any:
    """`details` are further fields of `Flag`."""
    details |= {"help": help, "metavar": metavar}
    return field(default=default, repr=not details.get("secret"), metadata=details)


_SIZE: dict[str, Any] = {"metavar": "SIZE", "parse": parse_size, "limits": (1, math.inf)}  # in bytes


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = flag(MISSING, "A GGUF file, a folder, or a Hugging Face name: OWNER/REPO[:Q4_K_M].", "MODEL")
    config: Path | None = flag(None, "A TOML file with these flags' names as its keys.", "FILE")
    log_level: Literal["debug", "info", "warning", "error"] | None = flag(
        None, "info has a line for each request.", shown="info for a server, or else warning"
    )
    log_format: Literal["text", "json"] = flag("text", "json writes one object on each line.")
    replicas: int = flag(2, "Servers to start, at most 64.", limits=(1, 64), scope="fleet")

    host: str = flag("127.0.0.1", "The address to listen on.", "HOST", scope="http")
    port: int = flag(8000, "0 takes any free port.", "PORT", limits=(0, 65535), scope="http")
    served_model_name: str | None = flag(None, "The name in replies.", "NAME", shown="MODEL", scope="http")
    extra_model: tuple[str, ...] = flag(
        (),
        "A language, embedding or rerank model that a request may name.",
        "NAME=MODEL",
        check=_model_by_name,
        scope="http",
    )
    max_loaded_models: int | None = flag(
        None, "Models in memory at once.", shown="as many as fit", limits=(1, math.inf), scope="http"
    )
    api_key: tuple[str, ...] = flag(
        (), "Tenants share no cache.", "[TENANT:]KEY", check=_tenant_by_key, scope="http", secret=True
    )
    allowed_origins: tuple[str, ...] = flag(
        (), "A site whose pages may call (CORS), or *.", "ORIGIN", check=read_origins, scope="http"
    )
    max_queue: int = flag(1024, "Waiting requests, for each tenant.", limits=(1, math.inf), scope="http")
    # The default leaves the disk tier a third of the 30 s that Kubernetes allows.
    drain_seconds: float = flag(
        20.0, "How long open requests may go on after SIGTERM.", "SECONDS", limits=(0, 86400), scope="http"
    )

    revision: str | None = flag(
        None, "A branch, tag or commit of a model on the hub.", "REF", shown="main", check=_check_revision
    )
    device: Literal["auto", "cpu", "cuda"] = flag("auto", "Where the model runs.")
    threads: int | None = flag(None, "Compute threads.", shown="the usable cores", limits=(1, 1024))
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "auto takes what is fast on this hardware."
    )
    load_format: Literal["auto", "dummy"] = flag(
        "auto", "dummy makes random weights from config.json, for benchmarks."
    )
    max_model_len: int | None = flag(
        None,
        "Prompt plus output.",
        shown="the model's, or the cache's if less",
        limits=(2, math.inf),
        parse=_parse_context_length,
    )
    truncation: Literal["disabled", "auto"] = flag(
        "disabled", "auto drops the oldest turns of a chat that is too long."
    )
    tokenizer: str | None = flag(
        None, "For a GGUF file whose own cannot be rebuilt.", "NAME_OR_FOLDER", shown="the model's"
    )
    chat_template: Path | None = flag(None, "A Jinja template.", "FILE", shown="the model's")

    cache_size: int | None = flag(None, "The device tier, such as 4GiB.", shown="from free memory", **_SIZE)
    cache_tokens: int | None = flag(None, "The device tier, in tokens.", limits=(2, 2**31 - 1))
    kv_cache_dtype: Literal["auto", "int8"] = flag(
        "auto", "Of keys and values. auto is --dtype; int8 holds nearly twice the tokens."
    )
    page_size: int | None = flag(
        None, "Slots allocated together: 1, 2, 4 ... 128. Never limits reuse.", check=_check_page_size
    )
    pin_budget: float = flag(0.5, "The share of the device tier that pins may hold.", "F", limits=(0, 1))
    pin: tuple[Path, ...] = flag(
        (), "A text file or a folder to pin, or a /v1/prefixes body in a .json file.", "PATH"
    )
    host_cache_ratio: float = flag(
        0.0, "Adds a host tier of R times the device tier.", "R", shown="off", limits=(0, 1024)
    )
    disk_cache: Path | None = flag(None, "Adds a disk tier, which survives restarts.", "DIR", shown="off")
    disk_cache_size: int = flag(20 * 2**30, "The disk tier's limit.", shown="20GiB", **_SIZE)
    shared_cache: str | None = flag(
        None,
        "Adds a tier that replicas share.",
        "redis://...",
        shown="off",
        parse=str.strip,
        check=_check_store_url,
        secret=True,
    )
    eviction: Literal["adaptive", "lru"] = flag("adaptive", "What leaves a full cache first.")

    quantize: Literal["off", "int8", "int4"] = flag("off", "Rounds the weights at load.")
    speculate: Literal["off", "lookup", "draft", "eagle3", "mtp"] = flag("off", "What drafts tokens ahead.")
    draft_model: str | None = flag(
        None, "An EAGLE-3 head, or a small model with the same tokenizer.", "MODEL"
    )
    draft_steps: int | None = flag(
        None, "Fixes a draft's depth.", shown="whatever is fastest", limits=(1, 32)
    )
    draft_topk: int | None = flag(None, "Branches at each step of a head's draft.", shown="1", limits=(1, 16))
    draft_tokens: int | None = flag(
        None, "Fixes the tokens verified in a step: the draft and one more.", limits=(2, 64)
    )

    def __post_init__(self) -> None:
        for name, each in FLAGS.items():
            each.validate(getattr(self, name))
        if self.model_name.casefold() in map(str.casefold, self.extra_models()):
            raise StartupError(f"--extra-model gives the name {self.model_name!r}, which the first model has")
        if self.cache_size is not None and self.cache_tokens is not None:
            raise StartupError("give --cache-size or --cache-tokens, not both")
        has_weights = self.speculate in ("draft", "eagle3")
        if has_weights != (self.draft_model is not None):
            raise StartupError("--draft-model and --speculate draft or eagle3 go together")
        if self.speculate == "off" and (self.draft_steps or self.draft_topk or self.draft_tokens):
            raise StartupError("--draft-steps, --draft-topk and --draft-tokens need --speculate")
        topk = self.draft_topk or 1
        if topk > 1 and self.speculate not in ("eagle3", "mtp"):
            raise StartupError("--draft-topk above 1 needs --speculate eagle3 or mtp")
        if topk == 1 and self.draft_steps and self.draft_tokens not in (None, self.draft_steps + 1):
            raise StartupError(
                f"a chain of {self.draft_steps} --draft-steps is {self.draft_steps + 1} --draft-tokens, "
                f"not {self.draft_tokens}: give one of the two, or --draft-topk above 1 for a tree"
            )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def has_storage(self) -> bool:
        return bool(self.disk_cache or self.shared_cache)

    @property
    def most_loaded_models(self) -> int:
        models = 1 + len(self.extra_model)
        return min(self.max_loaded_models or models, models)

    def extra_models(self) -> dict[str, str]:
        return _model_by_name(self.extra_model)

    def tenant_by_key(self) -> dict[str, str]:
        return _tenant_by_key(self.api_key)

    def tenants(self) -> list[str]:
        """A server without keys has the one tenant ""."""
        return sorted(set(self.tenant_by_key().values())) or [""]


FLAGS = {each.name: Flag(each.name, each.type, each.default, **each.metadata) for each in fields(Settings)}
