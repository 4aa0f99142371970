"""The dashboard's files, and the routes that only its page calls.

Those that show prompts are POSTs, because a browser names the calling page's origin on every POST.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from trunkline.frontend.fields import BOOLEAN, integer, record
from trunkline.frontend.generation import Generation
from trunkline.frontend.journal import KEPT_SECONDS, PERIOD_SECONDS
from trunkline.frontend.prepare import new_request_id
from trunkline.frontend.request import PIN_NAME, Prefix
from trunkline.messages import (
    EXCERPT_TOKENS,
    ListPins,
    LookUpPrefix,
    Pins,
    PrefixFound,
    SnapshotBlock,
    SnapshotTaken,
    TakeSnapshot,
)
from trunkline.records import Tokens
from trunkline.server.replies.sending import WholeReply
from trunkline.server.replies.usage import cache_object
from trunkline.server.replies.writer import to_json
from trunkline.server.service import Authorized, HttpCall
from trunkline.text.graphemes import excerpt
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
_PREFIX = record({"digest": integer(0, 2**53), "length": integer(1)}, required=["digest", "length"])
_TREE = record({"selected": _PREFIX, "zoomed": _PREFIX})
_PIN = record({"prefix": _PREFIX, "name": PIN_NAME, "replace": BOOLEAN}, required=["prefix", "name"])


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
    """The outline, and the block in which each of the page's prefixes ends, unless that prefix is gone."""
    frontend = call.service.frontend
    prefixes = await call.translate(lambda body: _TREE.check(body, ""))
    survey = TakeSnapshot(new_request_id(), call.tenant)
    outline = (await asyncio.wrap_future(frontend.router.ask(survey, SnapshotTaken))).outline
    answers = {role: await _peek(call, prefix) for role, prefix in prefixes.items()}
    found = {role: answer.block for role, answer in answers.items() if answer.prefix}

    def write() -> bytes:
        return to_json(outline._asdict() | {"blocks": _in_words(frontend.tokenizer, outline.blocks), **found})

    return Response(await asyncio.to_thread(write), media_type="application/json")


@router.post("/dashboard/activity")
async def activity(call: Authorized) -> Response:
    frontend, now = call.service.frontend, time.monotonic()
    info, journal = frontend.info, frontend.router.journals[call.tenant]
    recent = [
        {
            "number": entry.number,
            "age": now - entry.time,
            "prompt_tokens": entry.prompt_tokens,
            "cache": cache_object([entry.cache], entry.miss),
            "first_token_ms": entry.first_token_ms,
            "quote": excerpt(frontend.tokenizer, entry.before, entry.quote, goes_on=entry.goes_on),
        }
        for entry in reversed(journal.recent)
    ]
    body = {
        "model": call.service.model_name,
        "backend": f"{info.backend}, {info.dtype}",
        "tenant": call.tenant,
        "epoch": journal.epoch,
        "engine": {
            "silent_seconds": now - frontend.router.last_report_time,
            "ended_because": frontend.router.closed_because,
        },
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
    name, found = fields["name"], (await _peek(call, fields["prefix"])).prefix
    if found is None:
        raise HTTPException(404, "those tokens are no longer cached")
    namespace, tokens = found
    if not fields.get("replace"):
        listing = frontend.router.ask(ListPins(new_request_id(), call.tenant), Pins)
        for pin in (await asyncio.wrap_future(listing)).pins:
            if pin.name == name and (pin.namespace, pin.tokens, pin.ttl) != (namespace, tokens, None):
                raise HTTPException(412, f"A pin of {len(pin.tokens):,} tokens has this name")
    job = frontend.preparer.prepare_pin(Prefix(name, tokens, None, namespace.salt), call.tenant)

    def write(generations: Sequence[Generation]) -> dict[str, Any]:
        return {"name": name, "tokens": len(tokens)}

    return WholeReply(call, [job], write)


async def _peek(call: HttpCall, prefix: dict[str, int]) -> PrefixFound:
    peek = LookUpPrefix(new_request_id(), call.tenant, prefix["digest"], prefix["length"])
    return await asyncio.wrap_future(call.service.frontend.router.ask(peek, PrefixFound))


def _in_words(tokenizer: Tokenizer, blocks: list[SnapshotBlock]) -> list[dict[str, Any]]:
    """A character that two blocks share is shown in the later one."""
    sequels: defaultdict[int | None, list[Tokens]] = defaultdict(list)  # how each block goes on
    written = []
    for block in reversed(blocks):
        after, goes_on = sequels[block.id], block.end - block.start > len(block.quote)
        sequels[block.parent].append((block.quote + after[0] if after else block.quote)[:EXCERPT_TOKENS])
        fields = block._asdict()
        fields["quote"] = excerpt(tokenizer, fields.pop("before"), block.quote, after, goes_on=goes_on)
        written.append(fields)
    return written[::-1]
