"""OpenAI's embeddings route, and the rerank route of Cohere and Jina."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.retrieval.client import RetrievalClient, TextTooLongError
from trunkline.retrieval.messages import Output
from trunkline.retrieval.slicing import Job
from trunkline.server.openapi import operation
from trunkline.server.replies.encoding import LargeItems, json_pieces
from trunkline.server.retrieval import bodies
from trunkline.server.service import Authorized, HttpCall
from trunkline.sources.kinds import RetrievalKind

router = APIRouter(tags=["Retrieval"])

_BLOCK_BYTES = 2**18
_RERANK = operation(bodies.RANKING, bodies.RERANK_BODY, runs_model=True)


@dataclass(frozen=True)
class _Computed:
    fields: dict[str, Any]
    outputs: list[Output]
    head: dict[str, Any]  # what both kinds of reply start with


@router.post(
    "/v1/embeddings", openapi_extra=operation(bodies.EMBEDDINGS, bodies.EMBEDDINGS_BODY, runs_model=True)
)
async def create_embeddings(call: Authorized) -> Response:
    """Returns a vector for each text."""
    computed = await _compute(call, "embedding", bodies.EMBEDDINGS_BODY, "input")
    data = (
        {"object": "embedding", "index": index, "embedding": output.embedding, **_truncation(output)}
        for index, output in enumerate(computed.outputs)
    )
    return _respond({"object": "list", **computed.head, "data": LargeItems(data)})


@router.post("/v2/rerank", openapi_extra=_RERANK)
@router.post("/v1/rerank", openapi_extra=_RERANK)
@router.post("/rerank", openapi_extra=_RERANK)
async def rerank(call: Authorized) -> Response:
    """Scores each document's relevance to the query from 0 to 1, and returns the best first."""
    computed = await _compute(call, "rerank", bodies.RERANK_BODY, "documents")
    fields, outputs = computed.fields, computed.outputs
    count = fields.get("top_n") or fields.get("top_k") or None
    best = sorted(range(len(outputs)), key=lambda index: -outputs[index].score)[:count]

    def result(index: int) -> dict[str, Any]:
        document = (
            {"document": {"text": fields["documents"][index]}} if fields.get("return_documents") else {}
        )
        return {
            "index": index,
            "relevance_score": outputs[index].score,
            **document,
            **_truncation(outputs[index]),
        }

    return _respond({**computed.head, "results": LargeItems(map(result, best))})


async def _compute(
    call: HttpCall, kind: RetrievalKind, body_type: ft.FieldType, texts_field: str
) -> _Computed:
    def read(body: Any) -> tuple[dict[str, Any], Job]:
        fields = body_type.check(body, "")
        task = bodies.read_task(fields, truncates_by_default=call.service.settings.truncation == "auto")
        return fields, Job(call.tenant, task, fields[texts_field])

    fields, job = await call.service.bodies.read(call.http, call.tenant, read)
    with call.service.retrieval_queue.holding(job):
        client = await call.hold_retrieval_model(fields.get("model"), kind)
        name = client.settings.model_name
        if client.dimensions is not None and fields.get("dimensions", 0) > client.dimensions:
            ft.refuse("dimensions", f"at most {client.dimensions} for {name}", fields["dimensions"])
        try:
            outputs = await _while_connected(call.http, asyncio.wrap_future(client.submit(job)))
        except TextTooLongError as error:
            raise _too_long(error, client, texts_field) from None
    call.release_models()  # or a client that reads slowly would keep the model loaded
    tokens = call.record.prompt_tokens = sum(output.tokens for output in outputs)
    return _Computed(
        fields, outputs, {"model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    )


async def _while_connected(http: Request, work: asyncio.Future[list[Output]]) -> list[Output]:
    # After the body, nothing else can come.
    hang_up: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise RequestError("the client hung up")
        return work.result()
    finally:
        work.cancel()
        hang_up.cancel()


def _too_long(error: TextTooLongError, client: RetrievalClient, texts_field: str) -> RequestError:
    item = f"{texts_field}[{error.index}]"
    what = item if texts_field == "input" else f"the query with {item}"
    return RequestError(
        f"This model's maximum context length is {client.max_tokens} tokens, and {what} has {error.size}. "
        'Split the text, or have its end left out with "truncation": "auto" or with --truncation auto.',
        item,
    )


def _truncation(output: Output) -> dict[str, bool]:
    return {"truncated": True} if output.truncated else {}


def _respond(reply: dict[str, Any]) -> Response:
    """Starlette runs the iterator on a worker thread, a block at a time as the client reads."""
    return StreamingResponse(_in_blocks(json_pieces(reply)), media_type="application/json")


def _in_blocks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
