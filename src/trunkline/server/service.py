"""The state that routes share (`Service`), and what a route knows of the request it serves (`HttpCall`)."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, TypeVar

from fastapi import Depends, HTTPException, Response
from fastapi.security import APIKeyHeader, HTTPBearer
from starlette.requests import Request as HTTPRequest

from trunkline.errors import RequestError
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.request import Request, check_batch
from trunkline.frontend.startup import Frontend
from trunkline.messages import Event
from trunkline.retrieval.client import RetrievalClient
from trunkline.server.http.body import BodyReader
from trunkline.server.http.cross_site import IS_FOREIGN
from trunkline.server.http.drain import Drain
from trunkline.server.http.keys import ApiKeys
from trunkline.server.http.request_record import RequestRecord, record_of
from trunkline.server.metrics import Metrics
from trunkline.server.models.language import LanguageModel
from trunkline.server.models.loadable import Loadable
from trunkline.server.models.served import ServedModels
from trunkline.server.retrieval.queue import RetrievalQueue
from trunkline.sources.kinds import RetrievalKind

_T = TypeVar("_T")
_Event = TypeVar("_Event", bound=Event)
# One protocol's reader. It takes a JSON body and its tenant, and returns the checked fields and the requests.
RequestReader: TypeAlias = Callable[[Any, str], tuple[dict[str, Any], list[Request]]]

_MAX_COUNTED_TOKENS = 2**20  # agents count a prompt to learn how far past the context they are


class Service:
    def __init__(self, models: ServedModels) -> None:
        self.settings = settings = models.first.settings
        self.models = models
        self.waiting_for_model: Counter[str] = Counter()  # requests, by tenant
        self.retrieval_queue = RetrievalQueue(settings.max_queue)
        self.metrics = Metrics(models)
        self.bodies = BodyReader()
        self.drain = Drain()
        self.started_at = int(time.time())
        self.keys = ApiKeys(settings)

    def find_tenant(self, http: HTTPRequest) -> str | None:
        """For a route that needs no key. None if the caller would be refused on the others."""
        with contextlib.suppress(HTTPException):
            return None if http.scope.get(IS_FOREIGN) else self.keys.find_tenant(http.headers)
        return None


@dataclass
class HttpCall:
    """An authorized HTTP request. A model that it holds stays loaded until it ends, or lets go."""

    service: Service
    tenant: str
    http: HTTPRequest
    frontend: Frontend = field(init=False)  # set by `hold_language_model`, which `read_body` calls
    _holds: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def record(self) -> RequestRecord:
        """What the request's log line will say."""
        return record_of(self.http.scope)

    async def language_model(self, name: str | None = None) -> LanguageModel:
        """The one that a body's `model` names, or else the query's, or else the first. It may be unloaded."""
        models = self.service.models
        if models.extras and not models.named(name):
            name = self.http.query_params.get("model")
            if name and not models.named(name):  # or a typo could delete the first model's pins
                raise HTTPException(404, f"there is no model named {name!r}: GET /v1/models lists them")
        return await models.language_model(name)

    async def hold_language_model(self, name: str | None = None) -> Frontend:
        await self._hold(model := await self.language_model(name))
        self.frontend = model.frontend
        return self.frontend

    async def hold_retrieval_model(self, name: str | None, kind: RetrievalKind) -> RetrievalClient:
        await self._hold(model := await self.service.models.retrieval_model(name, kind))
        return model.client

    def release_models(self) -> None:
        self._holds.close()

    async def _hold(self, model: Loadable) -> None:
        pool, waiting = self.service.models.pool, self.service.waiting_for_model
        self.record.model = model.settings.model_name
        if not pool.is_ready(model):
            self._check_room(waiting[self.tenant] + 1)
        waiting[self.tenant] += 1
        try:
            self._holds.callback(await pool.hold(model))
        finally:
            waiting[self.tenant] -= 1

    def check_queue(self, prompts: int) -> None:
        limit = self.service.settings.max_queue
        if prompts > limit:
            raise RequestError(f"{prompts} prompts can never fit a queue of {limit} (--max-queue)", "prompt")
        self._check_room(self.frontend.dispatcher.waiting_by_tenant[self.tenant] + prompts)

    def _check_room(self, waiting: int) -> None:
        if waiting > (limit := self.service.settings.max_queue):
            raise HTTPException(429, f"the queue of {limit} waiting requests is full", {"Retry-After": "1"})

    async def read_body(self, handle: Callable[[Any], _T]) -> _T:
        """Parses the JSON body and returns what `handle` makes of it. That may run on a worker thread."""
        if self.service.models.extras:
            return await self.service.bodies.read(self.http, self.tenant, handle, self.hold_language_model)
        self.frontend = self.service.models.first.frontend  # which is never unloaded
        self.record.model = self.frontend.settings.model_name
        return await self.service.bodies.read(self.http, self.tenant, handle)

    def prepare(self, requests: Sequence[Request]) -> Iterator[PreparedRequest]:
        """Tokenizes the requests one by one, after the checks that need no tokenizing."""
        self.check_queue(len(requests))
        check_batch(requests)
        return self.frontend.prepare_each(requests)

    async def count_prompt(self, read: RequestReader) -> int:
        def count(body: Any) -> int:
            _, (request,) = read(body, self.tenant)
            return self.frontend.preparer.count(
                request, max(self.frontend.info.max_model_len, _MAX_COUNTED_TOKENS)
            )

        return await self.read_body(count)

    async def ask_engine(self, command: Any, answer_type: type[_Event]) -> _Event:
        return await asyncio.wrap_future(self.frontend.dispatcher.ask(command, answer_type))


async def _get_service(http: HTTPRequest) -> Service:
    service: Service = http.app.state.service
    return service


async def _authorize(
    http: HTTPRequest,
    # These two only make /openapi.json list the headers that `find_tenant` reads.
    _bearer: Annotated[object, Depends(HTTPBearer(auto_error=False))],
    _key: Annotated[object, Depends(APIKeyHeader(name="x-api-key", auto_error=False))],
) -> AsyncIterator[HttpCall]:
    service = await _get_service(http)
    call = HttpCall(service, service.keys.find_tenant(http.headers), http)
    try:
        yield call  # until the reply has been sent
    finally:
        call.release_models()


# A route takes one of these two, and so states whether it needs a key.
Authorized: TypeAlias = Annotated[HttpCall, Depends(_authorize)]
Public: TypeAlias = Annotated[Service, Depends(_get_service)]


def with_body(handle: Callable[[HttpCall, Any], Response]) -> Callable[[HttpCall], Awaitable[Response]]:
    """Makes an authorized route of a function that takes the JSON body. It may run on a worker thread."""

    async def route(call: Authorized) -> Response:
        return await call.read_body(lambda body: handle(call, body))

    route.__name__, route.__doc__ = handle.__name__, handle.__doc__  # for /openapi.json
    return route
