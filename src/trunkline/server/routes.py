"""Every route of the server."""

from starlette.routing import Route

from trunkline.server import inspection, operations, pins, sglang
from trunkline.server.anthropic import routes as anthropic
from trunkline.server.dashboard import routes as dashboard
from trunkline.server.openai import models
from trunkline.server.openai import routes as openai
from trunkline.server.responses import routes as responses
from trunkline.server.retrieval import routes as retrieval

_PROTOCOLS = (openai, models, responses, anthropic, sglang, retrieval)
ROUTERS = [module.router for module in (*_PROTOCOLS, pins, inspection, operations, dashboard)]
_ROUTES = [route for router in ROUTERS for route in router.routes if isinstance(route, Route)]
_WITH_PARAMETERS = [route for route in _ROUTES if route.param_convertors]
_PLAIN_PATHS = {route.path for route in _ROUTES if not route.param_convertors}
_PLAIN_PATHS |= {"/openapi.json", "/readiness"}  # the second is only a fleet's


def route_of(path: str) -> str | None:
    """The template that a path matches, such as /v1/prefixes/{name}."""
    if path in _PLAIN_PATHS:
        return path
    return next((route.path_format for route in _WITH_PARAMETERS if route.path_regex.match(path)), None)
