"""The same bytes go to one server and to a fleet, and the same answers must come back."""

import http.client
import json
import re
import socket

import httpx
import pytest

from tests.fleet.rig import FLAGS, user
from tests.server.support import Server

MARK = {"cache_control": {"type": "ephemeral"}}
KEY = {"x-api-key": "key-a"}
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
MANUAL = [{"role": "system", "content": "The valve opens at 3 bar. " * 8}]
# Ids and clocks, which differ between two answers of one server too.
_FRESH = re.compile(rb'"(id|item_id|call_id|created|created_at|completed_at|e2e_latency)":("[^"]*"|[\d.]+)')


def raw(method, path, body=None, headers=KEY):
    content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    fields = {"Host": "localhost", "X-Request-Id": "same", "Content-Length": len(content)} | headers
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + content


def post(path, headers=KEY, **body):
    return raw("POST", path, body, headers)


def chat(content="Hi", headers=KEY, **fields):
    return post("/v1/chat/completions", headers, **{"messages": [user(content)], "temperature": 0} | fields)


def completion(prompt, **fields):
    return post("/v1/completions", prompt=prompt, **{"max_tokens": 2, "temperature": 0} | fields)


def chunked(body):
    head = raw("POST", "/tokenize", None, KEY | {"Content-Length": None, "Transfer-Encoding": "chunked"})
    return head + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"


# Each case begins with an empty cache. Every request comes with the status that it must get.
CASES = {
    "any model, or none": [(200, chat(model="gpt-4o")), (200, chat())],
    "a mark on a message": [(200, chat(messages=[user("A long text. " * 9, **MARK)]))] * 2,
    "token ids": [(200, completion([7] * 50))] * 2,
    "no reply": [(200, chat(max_tokens=0))],
    "a stream": [(200, chat(stream=True, max_tokens=1, prefix_length=5))],
    "responses": [(200, post("/v1/responses", input="Hi", temperature=0, prefix_length=5, cache_salt="s"))]
    * 2,
    "messages": [
        (200, post("/v1/messages", messages=[user("Hi")], max_tokens=4, temperature=0, **MARK)),
        (200, post("/v1/messages/count_tokens", messages=[user("Hi")])),
        (400, post("/v1/messages", messages=7)),
        (401, post("/v1/messages", {"x-api-key": "wrong"})),
    ],
    "a count of input": [(200, post("/v1/responses/input_tokens", input="Hi"))],
    "half an emoji": [(200, chat(messages=[user("Cut \ud83d")]))] * 2,
    "an offer of h2c": [(200, chat(headers=KEY | H2C))],
    "odd bodies": [
        (200, chunked(b'{"prompt": "abc"}')),
        (200, raw("POST", "/v1/completions", b'\xef\xbb\xbf{"prompt": "abc",\r\n"max_tokens": 0}')),
        *(
            (400, raw("POST", "/v1/completions", body))
            for body in (b"", b"[1]", b'{"prompt": "\xff', b"[" * 9999)
        ),
        (400, completion([1, "a", {}])),
        (400, completion("x" * 20000)),
        (413, raw("POST", "/v1/messages", None, KEY | {"Content-Length": 2**25 + 1})),
    ],
    "keys": [
        (200, chat(headers={"Authorization": "bearer key-a"})),
        (200, chat(headers={"Authorization": "Bearer wrong"} | KEY)),
        (401, chat(headers={})),
        (401, post("/tokenize", {"x-api-key": "key-é"})),
        (401, post("/flush_cache", {})),
        (401, raw("GET", "/v1/prefixes", None, {})),
    ],
    "pins": [
        (200, post("/v1/prefixes", name="manual", messages=MANUAL)),
        (200, post("/v1/prefixes", name="ü/?", prompt="Other", ttl="1h")),
        (200, raw("GET", "/v1/prefixes")),
        (200, post("/flush_cache")),
        (200, post("/v1/cache/explain", messages=[*MANUAL, user("When?")])),
        (200, chat(messages=[*MANUAL, user("When?")])),
        (409, post("/v1/prefixes", name="huge", prompt="x" * 9000)),
        (400, post("/v1/prefixes", prompt="No name")),
        (200, raw("DELETE", "/v1/prefixes/%C3%BC%2F%3F")),
        (404, raw("DELETE", "/v1/prefixes/%C3%BC%2F%3F")),
        (200, raw("DELETE", "/v1/prefixes")),
    ],
    "a flush": [(200, chat()), (200, post("/flush_cache")), (200, chat()), (200, chat())],
    "public routes": [
        *((200, raw("GET", path, None, {})) for path in ("/", "/static/app.js", "/health", "/ready")),
        *((200, raw("GET", path, None, {})) for path in ("/server_info", "/v1/models", "/openapi.json")),
        (200, raw("HEAD", "/ready", None, {})),
    ],
    "wrong routes": [
        (404, raw("GET", "/workers")),
        (404, post("/nowhere", {})),
        (404, raw("GET", "//other/../health")),
        (404, raw("OPTIONS", "*")),
        (405, raw("PUT", "/v1/prefixes")),
        (405, raw("GET", "/v1/chat/completions")),
        (307, raw("GET", "/health/?a=%20")),
    ],
}


@pytest.fixture(scope="module")
def single(actor):
    with Server(actor, *FLAGS) as server:
        yield server


def answer(server, request):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(request)
        response = http.client.HTTPResponse(connection, method=request.split()[0].decode())
        response.begin()
        body = _FRESH.sub(b"", response.read()).replace(b": keep-alive\n\n", b"")
    varying = ("date", "content-length", "x-smg-routed-worker-id")
    return response.status, sorted(item for item in response.getheaders() if item[0] not in varying), body


@pytest.mark.parametrize("case", CASES)
def test_a_fleet_answers_as_one_server_does(single, fleet, case):
    for server in (single, fleet):
        for request in (raw("DELETE", "/v1/prefixes"), post("/flush_cache")):
            assert answer(server, request)[0] == 200
    for status, request in CASES[case]:
        expected = answer(single, request)
        assert expected[0] == status, request[:200]
        assert answer(fleet, request) == expected, request[:200]


def test_a_fleet_has_one_servers_metrics(single, fleet):
    def series(server):
        lines = server.http.get("/metrics").text.splitlines()
        names = {line if line.startswith("#") else line.rpartition(" ")[0] for line in lines}
        return {
            name.partition("{")[0] if '{route="' in name else name for name in names
        }  # other tests' routes

    for server in (fleet, single):
        server.http.get("/health")
    assert series(fleet) == series(single)
