import asyncio
from types import SimpleNamespace

import pytest
from openai.types.responses import ResponseErrorEvent
from starlette.requests import Request

from trunkline.errors import EngineError
from trunkline.fleet.routed_request import RoutedRequest

STREAM = b'data: {"sequence_number":9}\n\ndata: {"sequence_number":10}\n\n: keep-alive\n\n'


@pytest.mark.parametrize("piece_bytes", [1, 7, 99])
def test_a_broken_stream_of_responses_ends_with_the_next_numbered_event(piece_bytes):
    sent = []

    async def send(message):
        sent.append(message)

    async def pieces():
        for start in range(0, len(STREAM), piece_bytes):
            yield STREAM[start : start + piece_bytes]
        yield b": keep-alive\n\n"
        raise ConnectionError

    async def relay():
        call = RoutedRequest(Request({"type": "http", "path": "/v1/responses"}), send, None)
        response = SimpleNamespace(
            content_type="text/event-stream", status=200, content=SimpleNamespace(iter_any=pieces)
        )
        with pytest.raises(ConnectionError):
            await call.relay(SimpleNamespace(headers_of=lambda _: []), response)
        await call.fail(EngineError("gone"))

    asyncio.run(relay())
    event = ResponseErrorEvent.model_validate_json(sent[-1]["body"].partition(b"data: ")[2], strict=True)
    assert (event.sequence_number, event.message) == (11, "gone")
