"""Puts the routes together."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from trunkline import __version__
from trunkline.errors import TrunklineError
from trunkline.frontend.startup import Frontend
from trunkline.server import openai, operations, prefixes, sglang
from trunkline.server.errors import answer_error
from trunkline.server.service import Service


def create_app(frontend: Frontend) -> FastAPI:
    # FastAPI's pages for browsing the spec load their scripts from a CDN, so only /openapi.json is served.
    app = FastAPI(title="Trunkline", version=__version__, docs_url=None, redoc_url=None)
    app.state.service = Service(frontend)
    for module in (openai, sglang, prefixes, operations):
        app.include_router(module.router)
    app.add_exception_handler(TrunklineError, answer_error)
    app.add_exception_handler(HTTPException, answer_error)
    return app
