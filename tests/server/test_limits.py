"""Input past a limit is refused before it has cost much, and the server goes on."""

import asyncio
import socket
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import uvicorn
from fastapi import HTTPException, Request
from uvicorn.server import ServerState

from trunkline.server.http import body, connection

UNFIT = "x" * 3000  # if it were tokenized, the refusal would be about the context
IDS = list(range(320))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [UNFIT] * 1025}, "never fit a queue of 1024"),
        ({"prompt": [UNFIT, ""]}, "prompt[1] is empty"),
        ({"prompt": [UNFIT] * 33, "n": 128}, "at most 4096"),
        ({"prompt": [UNFIT] * 1000, "stop_token_ids": IDS * 7}, "2240 entries, which"),
        (
            {"prompt": [UNFIT] * 8, "n": 128, "logit_bias": dict.fromkeys(range(2049), 1)},
            "2049 entries, which",
        ),
        ({"prompt": UNFIT, "logit_bias": dict.fromkeys(range(2**19 + 1), "bad")}, "limit of 524288"),
        ({"prompt": [[5] * 2000, UNFIT], "n": 128, "echo": True, "logprobs": 4}, "limit of 1048576"),
    ],
    ids=["queue", "empty", "choices", "stop tokens", "biases in all", "biases", "echo"],
)
def test_a_body_that_would_multiply_is_refused_before_its_prompts_are_tokenized(server, fields, cause):
    assert cause in server.post("/v1/completions", status=400, **fields)["error"]["message"]
    assert server.complete("hi")["usage"]["completion_tokens"] == 1


def test_tools_in_namespaces_count_together(server):
    tools = [{"name": f"f{number}"} for number in range(513)]
    groups = [{"type": "namespace", "name": name, "tools": tools} for name in "ab"]
    message = server.post("/v1/responses", status=400, input="hi", tools=groups)["error"]["message"]
    assert message == "tools has 1026 functions, past the limit of 1024"


def test_a_huge_schema_is_refused_for_its_size(server):
    wanted = {"type": "json_object", "schema": {"enum": list(range(10**5))}}
    message = server.complete("hi", status=400, response_format=wanted)["error"]["message"]
    assert message == "response_format has over 262144 characters of schema to enforce"


def test_headers_cannot_go_on_for_ever(server):
    assert server.http.get("/health", headers={"cookie": "x" * 60_000}).status_code == 200
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as client:
        client.sendall(b"GET /health HTTP/1.1\r\ncookie: ".ljust(2**16 + 1, b"x"))
        assert client.makefile("rb").read().endswith(b"over the limit of 64 KiB.")


def test_a_tenants_unread_bodies_are_bounded_together(monkeypatch):
    monkeypatch.setattr(body, "MAX_HELD_BYTES", 10)
    reader = body.BodyReader()

    async def read(tenant):
        chunks = [{"body": b"2", "more_body": False}, {"body": b"111111", "more_body": True}]

        async def receive():
            await asyncio.sleep(0)  # so that the bodies arrive side by side
            return {"type": "http.request", **chunks.pop()}

        try:
            return await reader.read(Request({"type": "http", "headers": []}, receive), tenant, int)
        except HTTPException as error:
            return error.status_code

    async def read_all():
        return [*await asyncio.gather(read("ann"), read("ann"), read("bob")), await read("ann")]

    assert asyncio.run(read_all()) == [1111112, 429, 1111112, 1111112]


async def slow_app(scope, receive, send):
    """Reads the body, is silent for longer than a client may be, and answers at great length if asked."""
    while (await receive()).get("more_body"):
        pass
    await asyncio.sleep(2 * connection.SILENT_SECONDS)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": bytes(2**24) if scope["path"] == "/long" else b"done"})


@pytest.mark.parametrize(
    ("sent", "answered"),
    [
        (b"", False),
        (b"POST / HTTP/1.1\r\nhos", False),
        (b"POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf", False),
        (b"POST / HTTP/1.1\r\ncontent-length: 5\r\n\r\nwhole", True),
        (b"GET /long HTTP/1.1\r\n\r\n", False),
        (b"GET / HTTP/1.1\r\n\r\nPOST / HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf", True),
    ],
    ids=[
        "nothing",
        "half a head",
        "half a body",
        "waits for the server",
        "never reads",
        "half of the next",
    ],
)
def test_only_a_client_that_stalls_loses_its_connection(monkeypatch, sent, answered):
    monkeypatch.setattr(connection, "SILENT_SECONDS", 0.02)
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 0.02)

    async def run():
        near, far = socket.socketpair()
        near.sendall(sent)
        config, state = uvicorn.Config(slow_app, timeout_keep_alive=0, log_config=None), ServerState()
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: connection.HttpConnection(config, state, {}), far)
        async with asyncio.timeout(60):
            while state.connections:
                await asyncio.sleep(0.01)
        with near, near.makefile("rb") as received:
            return received.read()

    assert asyncio.run(run()).endswith(b"\r\n0\r\n\r\n") == answered


def test_a_client_that_reads_slowly_keeps_its_connection():
    link = connection.HttpConnection.__new__(connection.HttpConnection)
    link.flow, link.loop, link.transport = Mock(), Mock(), Mock()
    link.transport.get_write_buffer_size.side_effect = [900, 800, 800]
    link.pause_writing()
    for aborts in (0, 1):
        _, fire, *arguments = link.loop.call_later.call_args.args
        fire(*arguments)
        assert link.transport.abort.call_count == aborts


def test_tokenize_names_its_own_limit(server):
    error = server.post("/tokenize", status=400, prompt="a b " * 200_000)["error"]
    assert error["message"].endswith("where the limit is 262144")


MANY = [1] * 2**17


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {"prompt": MANY * 3}, "prompt"),
        ("/v1/completions", {"prompt": "hi", "stop_token_ids": MANY * 5}, "stop_token_ids"),
        ("/v1/responses", {"input": "hi", "metadata": {"a": MANY}}, "metadata"),
        (
            "/v1/responses",
            {"input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": str(MANY * 3)}]},
            "input[0].arguments",
        ),
    ],
    ids=["ids", "stop tokens", "metadata", "arguments"],
)
def test_a_value_that_one_call_would_take_long_over_is_refused(server, path, body, named):
    error = server.post(path, status=400, **body)["error"]
    assert error["param"] == named
    assert "limit" in error["message"]
