import json
import os
import pty
import select
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from typer.testing import CliRunner

from trunkline.cli import app

HANG = object()  # in a scripted reply: waits for the client to hang up


def chat(*arguments, typed):
    """Runs the command in this process, with `typed` as its piped input."""
    return CliRunner().invoke(app, ["chat", *map(str, arguments)], input=typed, catch_exceptions=False)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


class ScriptedServer(ThreadingHTTPServer):
    """Sends `replies` in turn, and then "ok". Each is a list of chunks, or a status with its body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.listing = 200, {"data": [{"id": "first"}, {"id": "second"}]}
        self.replies, self.bodies = [], []
        self.hung_up = threading.Semaphore(0)

    @property
    def chats(self):
        return [[message["content"] for message in body["messages"]] for body in self.bodies]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send_whole(*self.server.listing)

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        reply = self.server.replies.pop(0) if self.server.replies else [chunk("stop", content="ok")]
        if isinstance(reply, tuple):
            return self._send_whole(*reply)
        self._send_head(200, "text/event-stream")
        for event in reply:
            if event is HANG:
                self.rfile.read()
                self.server.hung_up.release()
            else:
                self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())

    def log_message(self, *_):
        pass

    def _send_whole(self, status, body):
        self._send_head(status, "application/json")
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def _send_head(self, status, content_type):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()


class Terminal:
    """`trunkline chat` with a terminal of its own, so that Ctrl-C is a key."""

    def __init__(self, *arguments):
        self._keys, theirs = pty.openpty()
        program = (
            "import os, signal; os.login_tty(os.dup(0)); "
            "signal.signal(signal.SIGINT, signal.default_int_handler); from trunkline.cli import main; main()"
        )
        command = [sys.executable, "-c", program, "chat", *map(str, arguments)]
        environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
        self.process = subprocess.Popen(command, stdin=theirs, env=environment)
        os.close(theirs)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)

    def press(self, keys):
        os.write(self._keys, keys.encode())

    def read_through(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._keys], [], [], 120)[0], self._unread
            self._unread += os.read(self._keys, 4096)
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode() + text
