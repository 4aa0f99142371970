"""`trunkline route`, before stand-ins that show what reaches a replica."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.fleet.rig import KEYS, Router, fresh_text, served_by
from tests.fleet.stand_in import StandIn
from tests.server.support import wait_until
from trunkline.fleet import replica
from trunkline.fleet.balancer import Balancer


@pytest.fixture(scope="module")
def rig():
    with StandIn() as one, StandIn() as other, Router(one.url, other.url) as router:
        yield router, (one, other)


@pytest.fixture
def stand_ins(rig):
    for stand_in in rig[1]:
        stand_in.reset()
    return rig[1]


@pytest.fixture
def router(rig, stand_ins):
    return rig[0]


def drain(handler):
    handler.reply(503, {"error": "draining"}, retry_after="1", connection="close")


def die(handler):
    handler.connection.shutdown(socket.SHUT_RDWR)


def test_a_request_arrives_as_it_was_sent(router, stand_ins):
    body = b'\xef\xbb\xbf{ "z":1.50, "prompt" : "\\u00e9\xff", "z":2 }\r\n' + b" " * 2**21
    headers = {
        "host": "localhost",
        "x-api-key": "k",
        "anthropic-version": "1",
        "x-own": "a,  b",
        "x-request-id": "job-7",
        "cookie": "c=d",
    }
    request = httpx.Request("POST", f"{router.url}/v1/responses?a=%2F&b", headers=headers, content=body)
    assert router.http.send(request).status_code == 200
    (received,) = [request for stand_in in stand_ins for request in stand_in.received]
    assert received == ("POST /v1/responses?a=%2F&b", headers | {"content-length": str(len(body))}, body)


@pytest.mark.parametrize(
    "marks",
    [
        {"origin": "https://other.example"},
        {"sec-fetch-site": "cross-site"},
        {"host": "a.example", "origin": "http://a.example"},
    ],
)
def test_another_sites_page_is_refused(router, stand_ins, marks):
    for path in ("/v1/completions", "/flush_cache", "/dashboard/tree", "/fleet/catch_up"):
        assert router.http.post(path, headers=marks).status_code == 403
    assert [stand_in.received for stand_in in stand_ins] == [[], []]
    assert router.http.post("/v1/completions", headers={"origin": router.url}).status_code == 200


@pytest.mark.parametrize("path", ["/fleet/catch_up", "/fleet/catch_up/", "/%66leet%2Fcatch_up?a"])
def test_the_replicas_own_route_is_not_served(router, stand_ins, path):
    assert router.http.post(path).status_code == 404
    assert [stand_in.received for stand_in in stand_ins] == [[], []]


def test_a_replica_without_the_routers_keys_is_left_out(stand_ins):
    with Router(stand_ins[0].url, *KEYS) as router:
        assert router.send("/v1/completions", prompt="Secret").status_code == 503
        assert "the same --api-key" in router.log()
    assert stand_ins[0].received == []


@pytest.mark.parametrize("refuse", [drain, die, lambda handler: handler.reply(429, {}, retry_after="1")])
def test_a_refused_or_lost_request_goes_to_another_replica(router, stand_ins, refuse):
    bad, good = stand_ins
    bad.respond = refuse

    def has_tried_both():
        assert served_by(router.send("/v1/completions", prompt=fresh_text())) == good.url
        return bad.received

    wait_until(has_tried_both)
    assert bad.received[-1] == good.received[-1]


def test_when_all_refuse_the_client_gets_a_replicas_own_words(router, stand_ins):
    stand_ins[0].respond = lambda handler: handler.reply(429, {"error": "full"}, retry_after="1")
    stand_ins[1].respond = drain
    response = router.send("/v1/completions", prompt="Hi")
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json() == {"error": "full"}


@pytest.mark.parametrize("stream", [True, False])
def test_events_pass_one_by_one_and_a_hang_up_reaches_the_replica(router, stand_ins, stream):
    arrived, hung_up = threading.Event(), threading.Event()

    def respond(handler):
        if stream:
            handler.start(200, "text/event-stream")
            handler.wfile.write(b": keep-alive\n\n")
        arrived.set()
        if not handler.rfile.read(1):
            hung_up.set()

    for stand_in in stand_ins:
        stand_in.respond = respond
    with socket.create_connection(("127.0.0.1", httpx.URL(router.url).port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
        assert arrived.wait(60)
        with client.makefile("rb") as lines:
            assert not stream or b": keep-alive\n" in lines
        assert not hung_up.is_set()
    assert hung_up.wait(60)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/v1/responses"])
def test_a_stream_whose_replica_dies_ends_with_an_error_and_is_not_run_again(router, stand_ins, path):
    seen = threading.Event()

    def respond(handler):
        handler.start(200, "text/event-stream", transfer_encoding="chunked")
        handler.wfile.write(b"a\r\ndata: {}\n\n\r\n")
        seen.wait(60)

    for stand_in in stand_ins:
        stand_in.respond = respond
    with router.http.stream("POST", path) as response:
        lines = response.iter_lines()
        assert next(lines) == "data: {}"
        seen.set()
        assert '"a replica cannot be reached"' in next(line for line in lines if '"error":' in line)
    assert sum(len(stand_in.received) for stand_in in stand_ins) == 1


def test_without_a_store_a_change_that_misses_a_replica_is_an_error(router, stand_ins):
    assert router.send("/flush_cache").status_code == 200
    assert all("POST /flush_cache" in stand_in.lines() for stand_in in stand_ins)
    stand_ins[0].respond = die
    response = router.send("/flush_cache")
    assert response.status_code == 503
    assert response.json()["error"]["message"] == "this has reached only 1 of 2 replicas: send it again later"
    assert stand_ins[0].url in router.log()


def test_a_replica_that_missed_a_flush_takes_no_request_until_it_has_caught_up(router, stand_ins):
    away, there = stand_ins
    away.respond, there.has_store = die, True
    assert router.send("/flush_cache").status_code == 200

    away.reset()  # it is back, but cut off from the store
    there.respond = drain
    assert router.send("/v1/completions", prompt="Hi").status_code == 503
    away.has_store = True
    assert served_by(router.send("/v1/completions", prompt="Hi")) == away.url
    assert away.lines() == ["POST /fleet/catch_up", "POST /fleet/catch_up", "POST /v1/completions"]


def test_a_request_leaves_a_replica_that_has_frozen(stand_ins, monkeypatch):
    monkeypatch.setattr(replica, "_SILENT_SECONDS", 0.01)

    async def send(frozen_url):
        replicas = [replica.Replica(url, has_keys=False) for url in (frozen_url, stand_ins[0].url)]
        probing = asyncio.create_task(replicas[0].keep_probing())
        message = replica.ReplicaRequest("POST", "/generate")
        async with Balancer(replicas).open(message, None) as (chosen, _):
            probing.cancel()
        await asyncio.gather(*(each.close() for each in replicas))
        return chosen.url

    with socket.create_server(("127.0.0.1", 0)) as frozen:  # it takes connections, and reads nothing
        assert asyncio.run(send(f"http://127.0.0.1:{frozen.getsockname()[1]}")) == stand_ins[0].url


def test_a_draining_router_finishes_what_is_open_until_a_second_signal(stand_ins):
    stand_in, _ = stand_ins
    gates = {"/generate": threading.Event(), "/v1/completions": threading.Event()}
    stand_in.respond = lambda handler: gates[handler.path].wait(60) and handler.reply(200, {})
    with Router(stand_in.url, "--drain-seconds", 3600) as router, ThreadPoolExecutor() as pool:
        short, long = (pool.submit(router.send, path) for path in gates)
        wait_until(lambda: len(stand_in.received) == 2)
        router.process.terminate()
        wait_until(lambda: router.http.get("/ready").status_code == 503)
        assert router.http.get("/health").status_code == 200
        assert router.send("/generate").headers["retry-after"] == "1"
        gates["/generate"].set()
        assert short.result().status_code == 200
        router.process.terminate()
        assert long.result().json()["error"]["message"] == "the server is shutting down"
        assert router.process.wait() == 0
