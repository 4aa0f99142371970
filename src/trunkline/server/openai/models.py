"""OpenAI's models routes. They need no key, so they load nothing."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from trunkline.server.models.extras import Model
from trunkline.server.models.language import LanguageModel
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.encoding import json_response
from trunkline.server.service import Public, Service
from trunkline.settings import MODEL_MARK

router = APIRouter(tags=["OpenAI"])


@router.get("/v1/models", openapi_extra=operation(schemas.MODELS))
def list_models(service: Public, http: Request) -> Response:
    """Lists this server's models, and then each of the caller's pins on the first as `prefix:NAME`."""
    tenant, first = service.find_tenant(http), service.models.first
    pins = [] if tenant is None else first.pins.of(tenant)
    models = service.models.by_name() | {MODEL_MARK + pin.name: first for pin in pins}
    described = [_describe(service, name, model) for name, model in models.items()]
    return json_response({"object": "list", "data": described})


@router.get("/v1/models/{model:path}", openapi_extra=operation(schemas.MODEL, errors=[404]))
async def retrieve_model(model: str, service: Public, http: Request) -> dict[str, Any]:
    """Describes a model or one of the caller's pins. As in a request, any other name is the first model."""
    models = service.models
    if not model.startswith(MODEL_MARK):
        name = (models.named(model) or models.first).settings.model_name
        return _describe(service, name, models.by_name()[name])
    tenant = service.find_tenant(http)
    if tenant is None or not models.first.pins.get(tenant, model.removeprefix(MODEL_MARK)):
        raise HTTPException(404, f"there is no model named {model!r}")
    return _describe(service, model, models.first)


def _describe(service: Service, name: str, model: Model | None) -> dict[str, Any]:
    info = model.info if isinstance(model, LanguageModel) else None
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "trunkline",
        "max_model_len": info and info.max_model_len,
        "loaded": bool(model and model.is_running),
    }
