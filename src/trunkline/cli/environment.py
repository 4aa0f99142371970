"""Checks the `TRUNKLINE_*` variables: a misspelled one must not leave a server without its key.

No message here shows a value, which may be a secret.
"""

import difflib
import os
import re
from collections.abc import Collection

from trunkline.errors import StartupError

PREFIX = "TRUNKLINE_"
_OURS = re.compile(r"trunkline.+", re.IGNORECASE)
# Kubernetes gives every pod these for each service in its namespace, such as one named trunkline.
_SERVICE_NAME = re.compile(
    r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://.+")


def check_environment(known: Collection[str]) -> None:
    for name, value in sorted(os.environ.items()):
        if not _OURS.fullmatch(name) or _SERVICE_NAME.fullmatch(name):
            continue
        if name.endswith("_PORT") and _SERVICE_ADDRESS.fullmatch(value):
            del os.environ[name]  # Kubernetes' too, and it would be read as --port
        elif name not in known:
            advice = f"the nearest is {_nearest(name, known)}"
            raise StartupError(f"the environment has {name}, which is not a setting; {advice}")


def refuse_blank_key(keys: list[str] | None) -> list[str] | None:
    """A secret that failed to load leaves the variable blank, which the parser takes for unset."""
    if not keys and PREFIX + "API_KEY" in os.environ:
        raise StartupError(f"{PREFIX}API_KEY is blank: give it a key, or unset it to serve without keys")
    return keys


def _nearest(name: str, known: Collection[str]) -> str:
    settings = [each.removeprefix(PREFIX) for each in known]
    (nearest,) = difflib.get_close_matches(name.upper().removeprefix(PREFIX), settings, n=1, cutoff=0)
    return PREFIX + nearest
