"""The dashboard's files, and the routes that only its page calls.

Those that show prompts are POSTs, because a browser names the calling page's origin on every POST.
"""

import asyncio
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from trunkline.frontend.fields import integer, record
from trunkline.frontend.generation import Generation
from trunkline.frontend.journal import KEPT_SECONDS, PERIOD_SECONDS
from trunkline.frontend.prepare import new_request_id
from trunkline.frontend.request import PIN_NAME, Prefix
from trunkline.messages import EXCERPT_TOKENS, Peek, Peeked, Survey, Surveyed
from trunkline.records import Tokens
from trunkline.server.exchange import WholeReply
from trunkline.server.service import Authorized
from trunkline.server.usage import cache_object
from trunkline.server.writer import to_json
from trunkline.text.tokenizer import Tokenizer

router = APIRouter(include_in_schema=False)

_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_PIN = record({"block": integer(0, 2**48), "name": PIN_NAME}, required=["block", "name"])


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await static_file("index.html")


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404, "Not Found")
    return FileResponse(_FILES[name], headers=_HEADERS)


@router.post("/dashboard/tree")
async def tree(call: Authorized) -> Response:
    frontend = call.service.frontend
    survey = Survey(new_request_id(), call.tenant)
    outline = (await asyncio.wrap_future(frontend.router.ask(survey, Surveyed))).outline

    def write() -> bytes:
        blocks = [
            block._asdict() | {"quote": _words(frontend.tokenizer, block.quote)} for block in outline.blocks
        ]
        return to_json(outline._asdict() | {"blocks": blocks})

    return Response(await asyncio.to_thread(write), media_type="application/json")


@router.post("/dashboard/activity")
async def activity(call: Authorized) -> Response:
    frontend, now = call.service.frontend, time.monotonic()
    info, journal = frontend.info, frontend.router.journals[call.tenant]
    recent = [
        {
            "age": now - entry.time,
            "prompt_tokens": entry.prompt_tokens,
            "cache": cache_object([entry.cache], entry.miss),
            "first_token_ms": entry.first_token_ms,
            "quote": _words(frontend.tokenizer, entry.quote),
        }
        for entry in reversed(journal.recent)
    ]
    body = {
        "model": call.service.model_name,
        "backend": f"{info.backend}, {info.dtype}",
        "tenant": call.tenant,
        "capacity": {"device": info.cache_tokens, "host": info.host_cache_tokens},
        "stores": {
            "disk": bool(frontend.settings.disk_cache),
            "shared": bool(frontend.settings.shared_cache),
        },
        "period_seconds": PERIOD_SECONDS,
        "periods": [
            {"age": now - start, **sums} for start, sums in journal.periods if now - start < KEPT_SECONDS
        ],
        "recent": recent,
    }
    return Response(to_json(body), media_type="application/json")


@router.post("/dashboard/pin")
async def pin_block(call: Authorized) -> Response:
    frontend = call.service.frontend
    fields = await call.translate(lambda body: _PIN.check(body, ""))
    locate = Peek(new_request_id(), call.tenant, fields["block"])
    found = (await asyncio.wrap_future(frontend.router.ask(locate, Peeked))).prefix
    if found is None:
        raise HTTPException(404, "that part of the tree has changed: choose it again")
    namespace, tokens = found
    job = frontend.preparer.prepare_pin(Prefix(fields["name"], tokens, None, namespace.salt), call.tenant)

    def write(generations: Sequence[Generation]) -> dict[str, Any]:
        return {"name": fields["name"], "tokens": len(tokens)}

    return WholeReply(call, [job], write)


def _words(tokenizer: Tokenizer, tokens: Tokens) -> str:
    """An excerpt, with a dot in the place of the template's markup."""
    runs = groupby(tokens, tokenizer.special_tokens.__contains__)
    texts = [tokenizer.decode(list(run)).strip() for special, run in runs if not special]
    return " · ".join(filter(None, texts)) + "…" * (len(tokens) == EXCERPT_TOKENS)
