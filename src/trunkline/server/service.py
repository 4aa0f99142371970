"""What the routes share, and how a route learns who is calling and with what."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, TypeVar

from fastapi import Depends, HTTPException
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import Request as HTTPRequest

from trunkline.errors import RequestError
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import Request, check_batch
from trunkline.frontend.startup import Frontend
from trunkline.server.http.body import BodyReader
from trunkline.server.http.keys import ApiKeys
from trunkline.server.metrics import Metrics

_T = TypeVar("_T")


class Service:
    def __init__(self, frontend: Frontend) -> None:
        settings = frontend.settings
        self.frontend = frontend
        self.metrics = Metrics(frontend)
        self.bodies = BodyReader()
        self.model_name = settings.served_model_name or settings.model
        self.started_at = int(time.time())
        self.keys = ApiKeys(settings)

    def check_queue(self, tenant: str, prompts: int) -> None:
        limit = self.frontend.settings.max_queue
        if prompts > limit:
            raise RequestError(f"{prompts} prompts can never fit a queue of {limit} (--max-queue)", "prompt")
        if self.frontend.router.waiting_by_tenant[tenant] + prompts > limit:
            raise HTTPException(429, f"the queue of {limit} waiting requests is full", {"Retry-After": "1"})


@dataclass(frozen=True)
class HttpCall:
    """An authorized HTTP request."""

    service: Service
    tenant: str
    http: HTTPRequest
    arrival_time: float = field(default_factory=time.monotonic)

    async def translate(self, read: Callable[[Any], _T]) -> _T:
        """What `read` makes of the JSON body. It may run on another thread."""
        return await self.service.bodies.read(self.http, self.tenant, read)

    def prepare(self, request: Request) -> PreparedRequest:
        (job,) = self.prepare_each([request])
        return job

    def prepare_each(self, requests: Sequence[Request]) -> Iterator[PreparedRequest]:
        """What can be refused without tokenizing is refused first."""
        self.service.check_queue(self.tenant, len(requests))
        check_batch(requests)
        return self.service.frontend.prepare_each(requests)


async def _get_service(http: HTTPRequest) -> Service:
    service: Service = http.app.state.service
    return service


async def _authorize(
    http: HTTPRequest,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    key: Annotated[str | None, Depends(APIKeyHeader(name="x-api-key", auto_error=False))],
) -> HttpCall:
    service = await _get_service(http)
    return HttpCall(service, service.keys.find_tenant(bearer.credentials if bearer else None, key), http)


# A route takes one of these two, and so states whether it needs a key.
Authorized: TypeAlias = Annotated[HttpCall, Depends(_authorize)]
Public: TypeAlias = Annotated[Service, Depends(_get_service)]
