"""Reads `--allowed-origins` as people type it, and spells each origin as a browser sends it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from trunkline.errors import StartupError

_DEFAULT_PORTS = {"http": 80, "https": 443}


def read_origins(entries: Iterable[str]) -> frozenset[str]:
    """An entry may be a list, with commas or in JSON, or the part of one that a shell has left of it."""
    words = (_without_list_brackets(word) for entry in entries for word in re.split(r"""[\s,"']+""", entry))
    return frozenset(_read_origin(word) for word in words if word)


def _without_list_brackets(word: str) -> str:
    word = word.removeprefix("[")
    return word.removesuffix("]") if word.count("]") > word.count("[") else word  # or it ends an IPv6 address


def _read_origin(text: str) -> str:
    if text == "*":
        return text
    if "*" in text:
        raise StartupError(
            f"--allowed-origins takes no pattern such as {text!r}: name each origin, or give *"
        )
    if text.lower() == "null" or text.lower().startswith("file:"):
        raise StartupError(
            f"--allowed-origins cannot take {text!r}, since any site can pose as a page opened from a file: "
            "serve the page from localhost, or give *"
        )
    with suppress(ValueError):
        url = urlsplit(text)
        has_more = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        if url.scheme and url.hostname and not has_more:
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname.encode("idna").decode()
            port = "" if url.port in (None, _DEFAULT_PORTS.get(url.scheme)) else f":{url.port}"
            return f"{url.scheme}://{host}{port}"
    raise StartupError(
        f"--allowed-origins takes SCHEME://HOST[:PORT], such as http://localhost:3000, not {text!r}"
    )
