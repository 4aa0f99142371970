"""Builds the FastAPI application from each module's routes."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from trunkline import __version__
from trunkline.errors import TrunklineError
from trunkline.server.errors import ErrorBoundary, answer_error
from trunkline.server.models.served import ServedModels
from trunkline.server.openapi import serve_spec
from trunkline.server.routes import ROUTERS
from trunkline.server.service import Service


def create_app(models: ServedModels) -> FastAPI:
    # FastAPI's pages for browsing the spec load their scripts from a CDN, so only /openapi.json is served.
    app = FastAPI(title="Trunkline", version=__version__, openapi_url=None)
    app.state.service = Service(models)
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(TrunklineError, answer_error)
    app.add_exception_handler(HTTPException, answer_error)
    app.add_middleware(ErrorBoundary)
    serve_spec(app, has_keys=bool(models.first.settings.api_key))
    return app
