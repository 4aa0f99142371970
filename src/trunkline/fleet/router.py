"""The fleet's routes. A request is forwarded unchanged to one replica, unless it concerns them all."""

import asyncio
import json
import re
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from trunkline.errors import EngineError, TrunklineError
from trunkline.fleet.affinity import Signature, body_signature, label_signature
from trunkline.fleet.balancer import Balancer, RefusedError
from trunkline.fleet.broadcast import Broadcaster
from trunkline.fleet.merging import merge_activities, merge_pins, merge_trees
from trunkline.fleet.metrics import FleetMetrics
from trunkline.fleet.replica import NO_REPLICA, Replica, ReplicaReply, ReplicaRequest, ask_each
from trunkline.fleet.routed_request import RoutedRequest
from trunkline.server.http.body import BodyReader
from trunkline.server.http.drain import Drain
from trunkline.server.http.keys import ApiKeys
from trunkline.settings import Settings

_INLINE_BYTES = 2**14  # hashed in under a millisecond
_ACTIVITY_SECONDS = 2.0  # less than the page waits before it says that the server does not answer

_T = TypeVar("_T")


class FleetRouter:
    """An ASGI application."""

    def __init__(self, replicas: Sequence[Replica], settings: Settings, drain: Drain) -> None:
        self.unplaced_requests = 0  # accepted but not yet forwarded; a draining replica would refuse them
        self._replicas = replicas
        self._drain = drain
        self._balancer = Balancer(replicas)
        self._broadcaster = Broadcaster(replicas)
        self.metrics = FleetMetrics()
        self._missing: set[Replica] = set()  # those that gave the dashboard no activity last time
        self._scraping = asyncio.Lock()  # counts that came out of order would look like a restart
        self._hashing = asyncio.Semaphore(2)  # more threads would only delay the streams
        self._keys = ApiKeys(settings)
        self._bodies = BodyReader()
        self._own_names = set() if settings.api_key else {settings.host.lower(), socket.gethostname().lower()}
        self._handlers: set[asyncio.Task[None]] = set()
        self._routes: dict[str, Callable[[RoutedRequest], Awaitable[None]]] = {
            "POST /(v1/(chat/completions|completions|responses|messages)|generate)": self._forward_by_prompt,
            "POST /v1/cache/explain": partial(self._forward_by_prompt, caches=False),
            "GET /v1/prefixes": self._list_pins,
            "GET /v1/prefixes/(?s:.*)": self._show_pin,
            "POST /v1/prefixes": self._pin,
            "DELETE /v1/prefixes(/.*)?": self._unpin,
            "POST /flush_cache": self._flush,
            "POST /dashboard/tree": self._show_tree,
            "POST /dashboard/activity": self._show_activity,
            "POST /dashboard/pin": self._pin_block,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        call = RoutedRequest(http, send, self._mark_same_origin(http, ReplicaRequest.of(scope)))
        self._handlers.add(handler := asyncio.create_task(self._handle(call)))
        try:
            await handler
        except asyncio.CancelledError:  # by `close`, or by a disconnect, after which nothing is sent
            await call.fail(EngineError("the server is shutting down"))
        except RefusedError as refusal:
            await call.answer(refusal.answer)
        except (TrunklineError, HTTPException) as error:
            await call.fail(error)
        finally:
            self._handlers.remove(handler)

    def close(self) -> None:
        """Ends each open request with an error."""
        for handler in self._handlers:
            handler.cancel()

    async def _handle(self, call: RoutedRequest) -> None:
        if call.http.scope["path"].startswith("/fleet/"):  # internal routes, only for the router to call
            raise HTTPException(404, "Not Found")
        line = f"{call.http.method} {call.http.scope['path']}"
        # Anchored with `$`, exactly as the replicas match their own routes.
        routes = (run for pattern, run in self._routes.items() if re.match(f"{pattern}$", line))
        route = next(routes, None)
        try:
            tenant = self._keys.find_tenant(call.http.headers)
        except HTTPException:
            if route:
                raise
            return await self._handle_other(call)  # no replica reads a body without a key, so neither do we
        async with call.held_body:
            with self._not_yet_forwarded():
                body = await call.held_body.enter_async_context(self._bodies.receive(call.http, tenant))
            call.message = replace(call.message, body=body, tenant=tenant)
            with _cancelled_on_disconnect(call.http):
                await (route or self._handle_other)(call)

    async def _handle_other(self, call: RoutedRequest) -> None:
        match call.http.method, call.http.scope["path"]:
            case "GET", "/metrics":
                return await self._show_metrics(call)
            case "GET" | "HEAD", "/ready" | "/readiness":
                if refusal := self._drain.refusal():
                    raise refusal
                call.message = replace(call.message, path="/ready")
        # A body means work, such as tokenizing, so it goes to the least busy replica.
        signature = body_signature(call.message.tenant, b"") if call.message.body else None
        async with self._balancer.open(call.message, signature) as (replica, response):
            await call.relay(replica, response)

    async def _forward_by_prompt(self, call: RoutedRequest, *, caches: bool = True) -> None:
        signature = await self._signature_of(call)
        async with self._balancer.open(call.message, signature, caches=caches) as (replica, response):
            await call.relay(replica, response)

    async def _list_pins(self, call: RoutedRequest) -> None:
        await call.answer(merge_pins(await self._ask_all(call, self._replicas)))

    async def _show_pin(self, call: RoutedRequest) -> None:
        await call.answer(await self._ask_until_found(call))

    async def _pin(self, call: RoutedRequest) -> None:
        """One replica goes first, so that a refusal changes nothing and the state is computed once."""
        with self._not_yet_forwarded():
            signature = await self._signature_of(call)
            async with self._balancer.open(call.message, signature) as (replica, response):
                first = await call.relay_progress(replica, response)
            _require_success([first])
            message = call.message
            if response.content_type == "text/event-stream":
                message = await asyncio.to_thread(_without_stream, message)
            answers = await _run_to_completion(self._broadcaster.pin(message, first))
        for answer in _require_success(answers):
            self._balancer.note_sent(answer.replica, signature)
        await call.answer(first)

    async def _pin_block(self, call: RoutedRequest) -> None:
        with self._not_yet_forwarded():
            first = await self._ask_until_found(call)
            await _run_to_completion(self._broadcaster.pass_on_pin(call.message, first))
        await call.answer(first)

    async def _ask_until_found(self, call: RoutedRequest) -> ReplicaReply:
        """Returns the reply of the first replica that has the pin, or the dashboard's selected block."""
        last = None
        for replica in await _up_to_date(self._replicas, call):
            last = await replica.ask(call.message) or last
            if last and last.status != 404:
                break
        return _require_success([last] if last else [])[0]

    async def _unpin(self, call: RoutedRequest) -> None:
        with self._not_yet_forwarded():
            answers = _require_success(await _run_to_completion(self._broadcaster.unpin(call.message)))
        await call.answer(merge_pins(answers) if "data" in answers[0].json() else answers[0])

    async def _flush(self, call: RoutedRequest) -> None:
        with self._not_yet_forwarded():
            answers = _require_success(await _run_to_completion(self._broadcaster.flush(call.message)))
        await call.answer(answers[0])

    async def _show_tree(self, call: RoutedRequest) -> None:
        present = [replica for replica in self._replicas if replica not in self._missing]
        answers = await self._ask_all(call, present or self._replicas)
        await call.answer(await asyncio.to_thread(merge_trees, answers))

    async def _show_activity(self, call: RoutedRequest) -> None:
        """This shows the fleet's health, so it must not wait for a replica that may have frozen."""

        async def ask(replica: Replica) -> ReplicaReply | None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ACTIVITY_SECONDS):
                    if await replica.is_current(call.message):
                        return await replica.ask(call.message)
            return None

        answers = [answer for answer in await asyncio.gather(*map(ask, self._replicas)) if answer]
        self._missing = set(self._replicas) - {answer.replica for answer in answers}
        joined = await asyncio.to_thread(merge_activities, _require_success(answers), len(self._replicas))
        await call.answer(joined)

    async def _show_metrics(self, call: RoutedRequest) -> None:
        async with self._scraping:
            answers = _require_success(await ask_each(self._replicas, call.message))
            pages = [(answer.replica.url, answer.body.decode()) for answer in answers]
            page = await _run_to_completion(asyncio.to_thread(self.metrics.render, pages))
        await call.answer(answers[0].with_body(page))

    async def _ask_all(self, call: RoutedRequest, replicas: Sequence[Replica]) -> list[ReplicaReply]:
        return _require_success(await ask_each(await _up_to_date(replicas, call), call.message))

    async def _signature_of(self, call: RoutedRequest) -> Signature:
        if label := call.http.headers.get("x-smg-routing-tokens"):
            return label_signature(call.message.tenant, label)
        if len(call.message.body) <= _INLINE_BYTES:
            return body_signature(call.message.tenant, call.message.body)
        with self._not_yet_forwarded():
            async with self._hashing:
                return await asyncio.to_thread(body_signature, call.message.tenant, call.message.body)

    def _mark_same_origin(self, http: Request, message: ReplicaRequest) -> ReplicaRequest:
        """We accept a browser that uses this machine's name, but replicas on other machines would not."""
        name = re.sub(r":\d*$", "", http.headers.get("host", "").lower())
        if name not in self._own_names or not re.search(r"\.[a-z]", name):
            return message
        headers = [header for header in message.headers if header[0] not in ("origin", "sec-fetch-site")]
        return replace(message, headers=(*headers, ("sec-fetch-site", "same-origin")))

    @contextmanager
    def _not_yet_forwarded(self) -> Iterator[None]:
        self.unplaced_requests += 1
        try:
            yield
        finally:
            self.unplaced_requests -= 1


async def _up_to_date(replicas: Sequence[Replica], call: RoutedRequest) -> list[Replica]:
    return [each for each in replicas if await each.is_current(call.message)]


def _without_stream(message: ReplicaRequest) -> ReplicaRequest:
    body = json.dumps(json.loads(message.body) | {"stream": False}, ensure_ascii=False, separators=(",", ":"))
    return replace(message, body=body.encode(errors="backslashreplace"))  # as JSON writes a lone surrogate


def _require_success(answers: list[ReplicaReply]) -> list[ReplicaReply]:
    if not answers:
        raise EngineError(NO_REPLICA)
    for answer in answers:
        if answer.status != 200:
            raise RefusedError(answer)
    return answers


async def _run_to_completion(work: Coroutine[Any, Any, _T]) -> _T:
    """For work that a client's disconnect must not leave half done."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


@contextmanager
def _cancelled_on_disconnect(http: Request) -> Iterator[None]:
    """Cancels the current task if the client disconnects. The body must have been read."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
