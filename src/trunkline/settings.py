"""Every option, checked once. The command line's flags and `LLM`'s arguments mirror these fields."""

import hashlib
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from trunkline.errors import StartupError

CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "load_format": ("auto", "dummy"),
    "eviction": ("adaptive", "lru"),
    "quantize": ("off", "int8"),
    "speculate": ("off", "lookup", "draft", "eagle3"),
}
_RANGES = {
    "port": (0, 65535),
    "max_queue": (1, math.inf),
    "drain_seconds": (0, 86400),
    "threads": (1, 1024),
    "max_model_len": (2, math.inf),
    "cache_size": (1, math.inf),
    "cache_tokens": (2, 2**31 - 1),
    "pin_budget": (0, 1),
    "host_cache_ratio": (0, 1024),
    "disk_cache_size": (1, math.inf),
    "draft_steps": (1, 32),
    "draft_topk": (1, 16),
    "draft_tokens": (2, 64),
}
PAGE_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


def parse_size(text: str) -> int:
    """Bytes in a size such as `20GiB`, `20 gb` or `512M`. Only kB, MB, GB and TB are powers of 1000."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b?)", text.strip().lower())
    if match is None:
        raise StartupError(f"{text!r} is not a size: write it like 20GiB, 20 GB or 512M")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** (" kmgt".index(prefix or " ")))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_store_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:  # its message may quote the password
        return False
    rest_is_plain = re.fullmatch(r"(/\d*)?", parts.path) and "@" not in parts.query + parts.fragment
    return url.startswith(("redis://", "rediss://")) and has_address and bool(rest_is_plain)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | None = None
    api_key: tuple[str, ...] = field(default=(), repr=False)
    max_queue: int = 1024
    drain_seconds: float = 20.0  # leaves the disk tier a third of the 30 s that Kubernetes allows
    device: str = "auto"
    threads: int | None = None
    dtype: str = "auto"
    load_format: str = "auto"
    max_model_len: int | None = None
    chat_template: Path | None = None
    cache_size: int | None = None  # bytes
    cache_tokens: int | None = None
    page_size: int | None = None
    pin_budget: float = 0.5
    pin: tuple[Path, ...] = ()
    host_cache_ratio: float = 0.0
    disk_cache: Path | None = None
    disk_cache_size: int = 20 * 2**30  # bytes
    shared_cache: str | None = field(default=None, repr=False)  # a URL, which may hold a password
    eviction: str = "adaptive"
    quantize: str = "off"
    speculate: str = "off"
    draft_model: str | None = None
    draft_steps: int | None = None
    draft_topk: int | None = None
    draft_tokens: int | None = None  # rows that a verifying step runs: the draft, and the token before it

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise StartupError(f"{_flag(name)} must be one of {', '.join(choices)}, not {value!r}")
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise StartupError(f"{_flag(name)} must be {bounds}, not {value}")
        if self.page_size not in (None, *PAGE_SIZES):
            raise StartupError(f"--page-size must be a power of two from 1 to 128, not {self.page_size}")
        if self.cache_size is not None and self.cache_tokens is not None:
            raise StartupError("give --cache-size or --cache-tokens, not both")
        if self.shared_cache is not None and not _is_store_url(self.shared_cache):
            raise StartupError(
                "--shared-cache takes redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS; "
                "percent-encode any of / ? # [ ] in the password"
            )
        self.tenant_by_key()
        self._check_speculation()

    def _check_speculation(self) -> None:
        has_weights = self.speculate in ("draft", "eagle3")
        if has_weights != (self.draft_model is not None):
            raise StartupError("--draft-model and --speculate draft or eagle3 go together")
        if self.speculate == "off" and (self.draft_steps or self.draft_topk or self.draft_tokens):
            raise StartupError("--draft-steps, --draft-topk and --draft-tokens need --speculate")
        topk = self.draft_topk or 1
        if topk > 1 and self.speculate != "eagle3":
            raise StartupError("--draft-topk above 1 needs --speculate eagle3")
        if topk == 1 and self.draft_steps and self.draft_tokens not in (None, self.draft_steps + 1):
            raise StartupError(
                f"a chain of {self.draft_steps} --draft-steps is {self.draft_steps + 1} --draft-tokens, "
                f"not {self.draft_tokens}: give one of the two, or --draft-topk above 1 for a tree"
            )

    def tenant_by_key(self) -> dict[str, str]:
        tenants: dict[str, str] = {}
        for entry in self.api_key:
            tenant, _, key = entry.strip().rpartition(":")
            if not key:
                raise StartupError("--api-key takes KEY or TENANT:KEY, and the key cannot be empty")
            # A tenant's name reaches logs and the disk tier, so a bare key must not be its own name.
            tenant = tenant or "key-" + hashlib.sha256(key.encode()).hexdigest()[:16]
            if tenants.setdefault(key, tenant) != tenant:
                raise StartupError("--api-key gives one key to two tenants")
        return tenants

    def tenants(self) -> list[str]:
        """A server without keys has the one tenant ""."""
        return sorted(set(self.tenant_by_key().values())) or [""]
