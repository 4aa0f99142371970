"""Asks the cache about a request without running it."""

import asyncio
from typing import Any

from fastapi import APIRouter

from trunkline.frontend.misses import describe_miss
from trunkline.messages import Explain, Explained
from trunkline.server.any_protocol import ANY_BODY, read_any_request
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.usage import cache_object
from trunkline.server.service import Authorized

router = APIRouter(tags=["Cache"])


@router.post("/v1/cache/explain", openapi_extra=operation(schemas.EXPLANATION, ANY_BODY))
async def explain(call: Authorized) -> dict[str, Any]:
    """What a request of any protocol would find cached now, and why no more. Changes nothing."""
    frontend = call.service.frontend
    preparer = frontend.preparer
    job = await call.translate(lambda body: preparer.prepare(read_any_request(body, call)))
    answer = await asyncio.wrap_future(frontend.router.ask(Explain(job.submit), Explained))
    return {
        "prompt_tokens": len(job.submit.prompt),
        "cached_tokens": answer.cache.cached_tokens,
        "cache": cache_object([answer.cache], describe_miss(answer.miss, job, frontend.tokenizer)),
    }
