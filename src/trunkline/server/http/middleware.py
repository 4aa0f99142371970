"""What every request passes through on its way to the routes, of a server or of a fleet's router."""

import logging

from prometheus_client import Counter
from starlette.types import ASGIApp

from trunkline.origins import read_origins
from trunkline.server.http.cors import AllowedOrigins
from trunkline.server.http.cross_site import CrossSiteGuard
from trunkline.server.http.drain import Drain, DrainGate
from trunkline.server.http.keys import ApiKeys
from trunkline.server.http.request_log import RequestLog
from trunkline.server.routes import route_of
from trunkline.settings import Settings

logger = logging.getLogger(__name__)


def with_middleware(app: ASGIApp, drain: Drain, settings: Settings, request_counter: Counter) -> RequestLog:
    """From the inside out."""
    origins = read_origins(settings.allowed_origins)
    app = DrainGate(app, drain)
    if not settings.api_key:  # a key is proof enough, since no browser adds one by itself
        app = CrossSiteGuard(app, settings.host)
        if "*" in origins:
            logger.warning("with --allowed-origins * and no --api-key, any page can read the cached prompts")
    app = AllowedOrigins(app, origins)
    return RequestLog(app, ApiKeys(settings), request_counter, route_of)
