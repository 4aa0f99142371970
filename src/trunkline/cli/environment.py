"""Checks the `TRUNKLINE_*` variables: a misspelled one must not leave a server without its key.

No message here shows a value, which may be a secret.
"""

import os
import re

from trunkline.errors import StartupError
from trunkline.frontend.flags import advice_on
from trunkline.settings import FLAGS

_PREFIX = "TRUNKLINE_"
_OURS = re.compile(r"trunkline.+", re.IGNORECASE)
# Kubernetes gives every pod these for each service in its namespace, such as one named trunkline.
_SERVICE_NAME = re.compile(
    r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://.+")


def variable(setting: str) -> str:
    return _PREFIX + setting.upper()


def check_environment() -> None:
    for name, value in sorted(os.environ.items()):
        if not _OURS.fullmatch(name) or _SERVICE_NAME.fullmatch(name):
            continue
        if name.endswith("_PORT") and _SERVICE_ADDRESS.fullmatch(value):
            del os.environ[name]  # Kubernetes sets this too, and it would be read as --port
        elif name not in map(variable, FLAGS):
            advice = advice_on(name.upper().removeprefix(_PREFIX), variable)
            raise StartupError(f"the environment has {name}, which is not a setting; {advice}")
