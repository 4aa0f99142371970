"""An OpenAI-compatible server with a cache simple enough to reason about: its last few sequences."""

import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

from trunkline.bench.client import TimedReply

VOCAB_SIZE = 1000


def common_length(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def answer(prompt, count):
    return [(sum(prompt) + step) % VOCAB_SIZE for step in range(count)]


class MockServer(ThreadingHTTPServer):
    """`dialect` is "trunkline", "llama.cpp", or "bare": nothing but completions, and no cached count."""

    def __init__(self, dialect="trunkline", remembers=1000, key=None, log=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.dialect, self.key = dialect, key
        self.sequences, self.pins = deque(maxlen=remembers), []
        self.requests = []
        self.log = [] if log is None else log  # a URL for each request, and may be shared
        self.lock = threading.Lock()
        self.before_reply = lambda body: None
        self.edit_chunks = lambda chunks: chunks
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def complete(self, body):
        prompt, output = body["prompt"], answer(body["prompt"], body["max_tokens"])
        with self.lock:
            self.requests.append(body)
            self.log.append(self.url)
            cached = max((common_length(prompt, old) for old in [*self.sequences, *self.pins]), default=0)
            self.sequences.append(prompt + output[:-1])
            if self.dialect == "trunkline":
                self.pins.append(prompt[: body.get("prefix_length", 0)])
        self.before_reply(body)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(output)}
        if self.dialect != "bare":
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        if self.dialect == "trunkline":  # ids, whose text is no help
            chunks = [{"choices": [{"text": "", "token_ids": [token]}], "usage": None} for token in output]
            cache = {"pinned_tokens": body.get("prefix_length", 0)}
            return [*chunks, {"choices": [], "usage": usage, "cache": cache}]
        chunks = [{"choices": [{"text": f"{token} "}]} for token in output]
        return [*chunks, {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pages = {
            ("trunkline", "/v1/models"): {"data": [{"id": "mock"}]},
            ("trunkline", "/server_info"): {"vocab_size": VOCAB_SIZE, "max_total_num_tokens": 400},
            ("llama.cpp", "/v1/models"): {"data": [{"id": "mock.gguf", "meta": {"n_vocab": VOCAB_SIZE}}]},
        }
        page = pages.get((self.server.dialect, self.path))
        self.send(200 if page else 404, json.dumps(page))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self.send(401, json.dumps({"error": {"message": "wrong key"}}))
        elif self.path == "/v1/completions":
            chunks = self.server.edit_chunks(self.server.complete(body))
            events = [": keep-alive", *(f"data: {json.dumps(chunk)}" for chunk in chunks), "data: [DONE]"]
            self.send(200, "".join(f"{event}\n\n" for event in events))
        elif (self.server.dialect, self.path) == ("llama.cpp", "/tokenize"):
            self.send(200, json.dumps({"tokens": [int(word) for word in body["content"].split()]}))
        else:
            self.send(404, "<h1>Not found</h1>")

    def send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


class ScriptedServer:
    """Stands in for the client's `Server`, so that a test chooses the times."""

    url, model, vocab_size = "scripted", "scripted", VOCAB_SIZE

    def __init__(self, first_token_seconds, token_seconds=0.0):
        self.first_token_seconds, self.token_seconds = iter(first_token_seconds), token_seconds

    def complete(self, prompt, max_tokens, **fields):
        sent_at = time.perf_counter()
        first_at = sent_at + next(self.first_token_seconds)
        last_at = first_at + (max_tokens - 1) * self.token_seconds
        return TimedReply(
            sent_at, first_at, last_at, prompt.length, max_tokens, 0, None, "", [1] * max_tokens
        )
