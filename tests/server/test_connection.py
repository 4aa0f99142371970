"""Requests as ordinary HTTP clients write them."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest

JAVA = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\nUpgrade: h2c\r\n"
WEBSOCKET = b"Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n"
TLS = b"Upgrade: TLS/1.2\r\nConnection: upgrade\r\n"  # Apache's HttpClient


@pytest.fixture
def link(shared_server):
    address = urlsplit(shared_server.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as link:
        yield link


def request(text, headers, *, chunked=False):
    body = json.dumps({"prompt": text}).encode()
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n" + headers
    if chunked:
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (body[:5], body[5:], b""))
        return head + b"Transfer-Encoding: chunked\r\n\r\n", chunks
    return head + b"Content-Length: %d\r\n\r\n" % len(body), body


def read_tokens(received):
    assert received.readline() == b"HTTP/1.1 200 OK\r\n"
    length = int(http.client.parse_headers(received)["content-length"])
    return json.loads(received.read(length))["tokens"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("offer", [JAVA, WEBSOCKET, TLS], ids=["h2c", "websocket", "tls"])
def test_an_offer_to_upgrade_is_declined_and_the_connection_goes_on(shared_server, link, offer, chunked):
    texts = ["one", "long " * 20_000, "three"]
    with link.makefile("rb") as received:
        link.sendall(b"".join(part for text in texts for part in request(text, offer, chunked=chunked)))
        for text in texts:
            assert read_tokens(received) == shared_server.post("/tokenize", prompt=text)["tokens"]

        head, body = request("one", offer + b"Expect: 100-continue\r\n", chunked=chunked)
        link.sendall(head)
        assert received.readline() + received.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        link.sendall(body)
        assert read_tokens(received) == shared_server.post("/tokenize", prompt="one")["tokens"]


@pytest.mark.parametrize(
    "sent", [b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
)
def test_another_protocol_is_refused_at_once(link, sent):
    link.sendall(sent)
    with link.makefile("rb") as received:
        assert received.read().startswith(b"HTTP/1.1 400")
