"""A stand-in for a replica, which notes what it is sent and answers as a test tells it to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    line: str
    headers: dict
    body: bytes


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.received = []
        self.has_store = False
        self.respond = lambda handler: handler.reply(200, {})

    def lines(self):
        return [request.line for request in self.received]

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {})  # it is ready, and has no keys

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.received.append(Received(f"{self.command} {self.path}", headers, body))
        if self.path == "/fleet/catch_up":
            self.reply(200, {"exchanged": self.server.has_store})
        else:
            self.server.respond(self)

    do_DELETE = do_POST

    def reply(self, status, body, **headers):
        self.start(status, "application/json", **headers)
        self.wfile.write(json.dumps(body).encode())

    def start(self, status, content_type, **headers):
        self.send_response(status)
        for name, value in {"content_type": content_type, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def log_message(self, *arguments):
        pass
