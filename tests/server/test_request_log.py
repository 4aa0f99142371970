"""The line that each request leaves in the log, its id, and its count."""

import fcntl
import json
import os
import socket
import subprocess
import sys
import uuid

import anthropic
import httpx
import pytest

from tests.server.support import Server, fresh_tokens, wait_until
from trunkline.fleet.launcher import child_process, read_url

KEY, SECRET = "sk-0123456789", "xyzzy"
ENDLESS = {"prompt": SECRET, "max_tokens": 2000, "ignore_eos": True, "n": 16}
FAILS_WHILE_STREAMING = """
from trunkline.server.openai.replies import CompletionWriter
ending = CompletionWriter.ending
def failing(self, generations):
    if generations[0].request.options.cache_salt == "fail":
        raise ValueError(generations[0].request.prompt)
    return ending(self, generations)
CompletionWriter.ending = failing
"""


class LoggingServer(Server):
    allowed_tracebacks = 1

    def lines(self):
        return [json.loads(line) for line in self.log().split("\n")[:-1]]

    def line(self, request_id):
        wait_until(lambda: any(line.get("id") == request_id for line in self.lines()))
        (line,) = [line for line in self.lines() if line.get("id") == request_id]
        return line

    def ask(self, path, body=None, method="POST", **options):
        response = self.http.request(method, path, json=body, **options)
        return response, self.line(response.headers["x-request-id"])

    def connect(self):
        return socket.create_connection((self.http.base_url.host, self.http.base_url.port))

    def send_head(self, connection, length):
        request_id = uuid.uuid4().hex
        headers = f"x-api-key: {KEY}\r\nx-request-id: {request_id}\r\ncontent-length: {length}\r\n"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode())
        return request_id


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    (pin := tmp_path_factory.mktemp("pin") / "rules.txt").write_text("Be brief.")
    flags = ["--served-model-name", "tiny", "--cache-tokens", 32768, "--max-model-len", 2048, "--pin", pin]
    flags += ["--api-key", f"acme:{KEY}", "--log-format", "json"]
    with LoggingServer(chat_model, *flags, setup=FAILS_WHILE_STREAMING) as server:
        server.http.headers["x-api-key"] = KEY
        yield server
    assert KEY not in server.log()
    assert SECRET not in server.log()


def chat(time):
    texts = {"system": "You are terse.", "user": f"{SECRET}, it is {time}"}
    # A client's own "source" must not be taken for the message's place.
    messages = [{"role": role, "content": text, "source": SECRET} for role, text in texts.items()]
    return {"messages": messages, "max_tokens": 3, "ignore_eos": True, "cache_salt": "clock"}


def test_start_up_shows_its_progress(server):
    wait_until(lambda: "pinning" in server.log())
    lines = server.lines()[:4]
    steps = ["loading the weights", "loaded the weights", "the cache holds 32768 tokens", "pinning"]
    assert all(line["message"].startswith(step) for line, step in zip(lines, steps, strict=True))
    assert lines[0]["model"] == "tiny"


def test_a_line_has_the_replys_counts_and_the_place_of_its_miss(server):
    server.ask("/v1/chat/completions", chat("09:14"))
    misses = server.metric("misses_total", reason="diverged")
    response, line = server.ask(f"/v1/chat/completions?api_key={KEY}", chat("09:15"))
    usage, cache = response.json()["usage"], response.json()["cache"]
    assert cache["device"] > 20
    assert 0 < line.pop("first_token_ms") <= line.pop("duration_ms")
    assert line == {
        **{"time": line["time"], "level": "info", "logger": "trunkline.requests", "message": "request"},
        **{"id": response.headers["x-request-id"], "method": "POST", "route": "/v1/chat/completions"},
        **{"status": 200, "tenant": "acme", "model": "tiny", "prompt_tokens": usage["prompt_tokens"]},
        **{"cached_tokens": cache["device"], "cached_device": cache["device"], "output_tokens": 3},
        **{"miss": "diverged", "miss_at_token": cache["miss"]["at_token"], "miss_in": "messages[1]"},
    }
    assert server.metric("misses_total", reason="diverged") == misses + 1


def test_a_list_of_prompts_has_one_line_with_their_sums(server):
    body = {"prompt": [fresh_tokens(10), fresh_tokens(20)], "max_tokens": 2, "n": 2, "ignore_eos": True}
    _, line = server.ask("/v1/completions", body | {"stream": True, "cache_salt": "list"})
    assert (line["prompt_tokens"], line["output_tokens"], line["miss_in"]) == (30, 8, "prompt[0]")


@pytest.mark.parametrize(
    ("path", "body", "status", "expected"),
    [
        ("/v1/completions", {"prompt": "a", "n": SECRET}, 400, {"error": "invalid_request", "param": "n"}),
        (
            "/v1/completions",
            {"prompt": SECRET * 999},
            400,
            {"error": "context_length_exceeded", "model": "tiny"},
        ),
        ("/v1/completions", {"prompt": "a", "logit_bias": {SECRET: 1}}, 400, {"param": "logit_bias"}),
        ("/v1/completions", {"prompt": "a", "prefix": SECRET}, 404, {"error": "unknown_pin"}),
        ("/v1/models", {}, 405, {"error": "method_not_allowed"}),
        ("/a%0A%1B[2J" + "a" * 999, {}, 404, {"route": "other", "path": "/a\n\x1b[2J" + "a" * 93}),
    ],
    ids=range(6),
)
def test_a_refusal_has_its_kind_and_not_its_message(server, path, body, status, expected):
    response, line = server.ask(path, body)
    assert response.status_code == line["status"] == status
    assert expected.items() <= line.items()


def test_a_wrong_key_has_no_tenant_and_is_not_logged(server):
    _, line = server.ask("/v1/messages", {}, headers={"x-api-key": SECRET})
    assert (line["status"], line["error"], "tenant" in line) == (401, "invalid_api_key", False)


def test_requests_are_counted_by_their_routes_template(server):
    for number in range(3):
        server.http.get(f"/v1/prefixes/{SECRET}{number}")
    assert server.metric("requests_total", route="/v1/prefixes/{name}", status="404") == 3
    assert SECRET not in server.http.get("/metrics").text


def test_a_body_that_is_too_large_or_cut_short_is_logged(server):
    for length, outcome in ((2**30, (413, "request_too_large")), (10, (499, "disconnected"))):
        with server.connect() as connection:
            request_id = server.send_head(connection, length)
            if length > 10:
                connection.recv(1)
        line = server.line(request_id)
        assert (line["status"], line["error"]) == outcome


def test_what_is_not_http_is_logged(server):
    with server.connect() as connection:
        connection.sendall(SECRET.encode() + b"\x16\x03\r\n\r\n")
        request_id = connection.recv(999).decode().partition("x-request-id: ")[2].split()[0]
    assert server.line(request_id)["error"] == "invalid_http"


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_a_client_that_leaves_is_logged_with_what_it_had_cost(server, stream, status):
    body, before = json.dumps(ENDLESS | {"stream": stream}), server.metric("generation_tokens_total")
    with server.connect() as connection:
        request_id = server.send_head(connection, len(body))
        connection.sendall(body.encode())
        wait_until(lambda: server.metric("generation_tokens_total") > before)
    line = server.line(request_id)
    assert (line["status"], line["error"], line["level"]) == (status, "disconnected", "info")
    assert line["output_tokens"] == server.metric("generation_tokens_total") - before


def test_a_stream_that_fails_after_its_200_is_a_warning(server):
    body = {"prompt": SECRET, "max_tokens": 1, "stream": True, "cache_salt": "fail"}
    response, line = server.ask("/v1/completions", body)
    assert SECRET in response.text
    assert (line["status"], line["error"], line["level"]) == (200, "server_error", "warning")
    assert any(line.get("traceback", "").endswith("ValueError") for line in server.lines())


@pytest.mark.parametrize(
    ("given", "is_kept"),
    [
        (b"job-7/a.b:c", True),
        (b"a status=200", False),
        (b"a" * 129, False),
        (b"\xc2\x9b2J", False),
        (b"", False),
    ],
)
def test_a_sane_id_is_echoed_and_any_other_is_replaced(server, given, is_kept):
    _, line = server.ask("/v1/models", method="GET", headers={b"x-request-id": given})
    assert (line["id"].encode() == given) == is_kept


def test_anthropics_sdk_finds_the_id(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        reply = client.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": "Hi"}])
    assert server.line(reply._request_id)["route"] == "/v1/messages"


def test_polling_is_logged_only_when_it_fails(server):
    polls = [server.http.get(path) for path in ("/health", "/ready", "/metrics", "/", "/static/app.js")]
    polls += [server.http.post(f"/dashboard/{name}", json={}) for name in ("tree", "activity")]
    polls.append(server.http.get("/v1/prefixes", headers={"x-trunkline-dashboard": "1"}))
    assert server.ask("/dashboard/activity", headers={"x-api-key": "wrong"})[1]["status"] == 401
    assert server.ask("/v1/prefixes", method="GET")[1]["status"] == 200
    assert not [poll.url for poll in polls if poll.headers["x-request-id"] in server.log()]


def test_a_request_during_the_drain_is_logged(server):
    """The last for this server, since it stops it."""
    with server.connect() as connection:
        server.send_head(connection, 10)  # holds the drain open
        server.http.get("/ready")
        server.process.terminate()
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        _, line = server.ask("/v1/completions", {"prompt": SECRET})
    assert (line["route"], line["status"], line["error"]) == ("/v1/completions", 503, "unavailable")
    server.process.wait()


def test_a_blocked_pipe_stalls_neither_start_up_nor_requests_nor_shutdown(chat_model):
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    command = [sys.executable, "-m", "trunkline", "serve", chat_model, "--port", "0", "--threads", "1"]
    with child_process(
        [*command, "--cache-tokens", "512"], stdout=subprocess.PIPE, stderr=writing
    ) as process:
        with httpx.Client(base_url=read_url(process), timeout=120, trust_env=False) as http:
            for _ in range(20):
                assert http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success
        process.terminate()
        assert process.wait(timeout=60) == 0
    os.close(reading)
    os.close(writing)
