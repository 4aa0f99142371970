"""Keeps other sites' pages away from a server that has no API keys.

A browser sends any page's requests to any address that its user can reach. It marks them with headers that a
page can neither forge nor remove, and that other clients do not send.
"""

import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.server.errors import answer_error

IS_FOREIGN = "trunkline.is_foreign"  # in the scope of such a page's request for a public path
# The paths that need no key even on a server with keys.
_PUBLIC = re.compile(r"/(|static/.*|health|ready|metrics|server_info|openapi\.json|v1/models(/.*)?)")
_BROWSER = re.compile(r"AppleWebKit/|Gecko/")
_WEB_ORIGINS = ("http://", "https://", "file://", "null")  # extensions and desktop apps have other schemes
# No attacker can point these at this machine: names without a dot, and names in private zones.
_PRIVATE_NAME = re.compile(r"[^.]+|.+\.(localhost|local|internal|home\.arpa)")


class CrossSiteGuard:
    def __init__(self, app: ASGIApp, host: str) -> None:
        self._app = app
        self._own_names = {host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        public = scope["method"] in ("GET", "HEAD") and _PUBLIC.fullmatch(scope["path"])
        if not (problem := self._problem(Headers(scope=scope))):
            return await self._app(scope, receive, send)
        if public:
            return await self._app({**scope, IS_FOREIGN: True}, receive, send)
        advice = "If the page is yours, name its origin with --allowed-origins"
        refusal = HTTPException(
            403, f"{problem}, and this server has no --api-key to tell it from an attack. {advice}"
        )
        await (await answer_error(Request(scope), refusal))(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        origin, site = headers.get("origin", "").lower(), headers.get("sec-fetch-site")
        host = headers.get("host", "").lower()
        if origin and not origin.startswith(_WEB_ORIGINS):
            return None
        if site is not None:  # only sent to HTTPS and loopback addresses, and reliable behind any proxy
            foreign = site not in ("same-origin", "none")
        else:
            foreign = bool(origin) and origin.partition("://")[2] != host
        if foreign:
            return "the request comes from another site's page"
        # DNS rebinding: an attacker's name now resolves to this machine. A TLS certificate rules that out.
        uses_tls = origin.startswith("https://") if origin else site is not None
        from_browser = origin or _BROWSER.search(headers.get("user-agent", ""))
        if from_browser and not uses_tls and not self._is_ours(host):
            return f"a browser calls this machine {host!r} over plain HTTP, not by its address or localhost"
        return None

    def _is_ours(self, host: str) -> bool:
        name = re.sub(r":\d*$", "", host).strip("[]")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._own_names or bool(_PRIVATE_NAME.fullmatch(name))
        return True
