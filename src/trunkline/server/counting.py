"""Counts a request's prompt without running it."""

from collections.abc import Callable
from typing import Any, TypeAlias

from trunkline.frontend.request import Request
from trunkline.server.service import HttpCall

# From a body and its tenant to its checked fields and its requests.
Reader: TypeAlias = Callable[[Any, str], tuple[dict[str, Any], list[Request]]]

_LIMIT = 2**20  # tokens: agents count to learn how far past the context they are


async def count_prompt(call: HttpCall, read: Reader) -> int:
    frontend = call.service.frontend

    def count(body: Any) -> int:
        _, (request,) = read(body, call.tenant)
        return frontend.preparer.count(request, max(frontend.info.max_model_len, _LIMIT))

    return await call.translate(count)
