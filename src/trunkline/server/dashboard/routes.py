"""The dashboard's files, and the routes that only its page calls.

Routes that show prompts are POSTs, because a browser names the calling page's origin on every POST.
"""

import asyncio
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from trunkline import messages
from trunkline.frontend import fields as ft
from trunkline.frontend.journal import KEPT_SECONDS, PERIOD_SECONDS, Journal
from trunkline.frontend.pins.names import PIN_NAME
from trunkline.frontend.pins.prefix import Prefix
from trunkline.frontend.prepare import new_request_id
from trunkline.frontend.startup import Frontend
from trunkline.records import Tokens
from trunkline.server.pins import pin_response
from trunkline.server.replies.encoding import json_response
from trunkline.server.replies.writer import cache_summary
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
_PREFIX = ft.record({"digest": ft.integer(0, 2**53), "length": ft.integer(1)}, required=["digest", "length"])
_TREE = ft.record({"selected": _PREFIX, "zoomed": _PREFIX})
_PIN = ft.record({"prefix": _PREFIX, "name": PIN_NAME, "replace": ft.BOOLEAN}, required=["prefix", "name"])
_UNLOADED = {
    "backend": "not loaded",
    "engine": {"silent_seconds": 0, "ended_because": None},
    "capacity": {"device": 0, "host": 0},
    "recent": [],  # their quotes are tokens, and the tokenizer is unloaded too
}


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
    """Returns a snapshot of the tree, and the block in which each selected prefix ends, if still cached."""
    prefixes = await call.service.bodies.read(call.http, call.tenant, lambda body: _TREE.check(body, ""))
    if not call.service.models.pool.is_ready(await call.language_model()):  # looking at it loads nothing
        return json_response(messages.TreeSnapshot([], 0, 0, 0)._asdict())
    frontend = await call.hold_language_model()
    command = messages.TakeSnapshot(new_request_id(), call.tenant)
    snapshot = (await call.ask_engine(command, messages.SnapshotTaken)).snapshot
    answers = {role: await _look_up(call, prefix) for role, prefix in prefixes.items()}
    found = {role: answer.block for role, answer in answers.items() if answer.prefix}
    blocks = await asyncio.to_thread(_with_text, frontend.tokenizer, snapshot.blocks)
    return await asyncio.to_thread(json_response, snapshot._asdict() | {"blocks": blocks, **found})


@router.post("/dashboard/activity")
async def activity(call: Authorized) -> Response:
    model, now = await call.language_model(), time.monotonic()
    settings, journal = model.settings, model.journals[call.tenant]
    periods = [{"age": now - start, **sums} for start, sums in journal.periods if now - start < KEPT_SECONDS]
    body = {
        "model": settings.model_name,
        "models": [each.settings.model_name for each in call.service.models.language_models],
        "tenant": call.tenant,
        "epoch": journal.epoch,
        "stores": {"disk": bool(settings.disk_cache), "shared": bool(settings.shared_cache)},
        "period_seconds": PERIOD_SECONDS,
        "periods": periods,
    }
    has_engine = model.is_running or not call.service.models.extras
    return json_response(body | (_engine_activity(model.frontend, journal, now) if has_engine else _UNLOADED))


def _engine_activity(frontend: Frontend, journal: Journal, now: float) -> dict[str, Any]:
    info, dispatcher = frontend.info, frontend.dispatcher
    recent = [
        {
            "number": entry.number,
            "age": now - entry.time,
            "prompt_tokens": entry.prompt_tokens,
            "cache": cache_summary([entry.cache], entry.miss),
            "first_token_ms": entry.first_token_ms,
            "quote": excerpt(frontend.tokenizer, entry.before, entry.quote, goes_on=entry.goes_on),
        }
        for entry in reversed(journal.recent)
    ]
    return {
        "backend": f"{info.backend}, {info.dtype}",
        "engine": {
            "silent_seconds": now - dispatcher.last_report_time,
            "ended_because": dispatcher.closed_because,
        },
        "capacity": {"device": info.cache_tokens, "host": info.host_cache_tokens},
        "recent": recent,
    }


@router.post("/dashboard/pin")
async def pin_block(call: Authorized) -> Response:
    fields = await call.read_body(lambda body: _PIN.check(body, ""))
    name, found = fields["name"], (await _look_up(call, fields["prefix"])).prefix
    if found is None:
        raise HTTPException(404, "those tokens are no longer cached")
    namespace, tokens = found
    if not fields.get("replace") and (listed := call.frontend.dispatcher.pins.get(call.tenant, name)):
        pin = listed.pin
        if (pin.namespace, pin.tokens, pin.ttl, pin.keep) != (namespace, tokens, None, "device"):
            raise HTTPException(412, f"A pin of {len(pin.tokens):,} tokens has this name")
    return pin_response(call, Prefix(name, tokens, None, namespace.salt))


async def _look_up(call: HttpCall, prefix: dict[str, int]) -> messages.PrefixFound:
    command = messages.LookUpPrefix(new_request_id(), call.tenant, prefix["digest"], prefix["length"])
    return await call.ask_engine(command, messages.PrefixFound)


def _with_text(tokenizer: Tokenizer, blocks: list[messages.SnapshotBlock]) -> list[dict[str, Any]]:
    """Replaces each block's tokens by text. A character that two blocks share is shown in the later one."""
    continuations: defaultdict[int | None, list[Tokens]] = defaultdict(list)  # the tokens after each block
    written = []
    for block in reversed(blocks):
        after, goes_on = continuations[block.id], block.end - block.start > len(block.quote)
        continuation = block.quote + after[0] if after else block.quote
        continuations[block.parent].append(continuation[: messages.EXCERPT_TOKENS])
        fields = block._asdict()
        fields["quote"] = excerpt(tokenizer, fields.pop("before"), block.quote, after, goes_on=goes_on)
        written.append(fields)
    return written[::-1]
