"""Real servers for tests."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import save_tiny_llama
from trunkline.records import CACHE_SOURCES

_random = random.Random(0)


def save_tiny_chat_model(folder):
    save_byte_tokenizer(save_tiny_llama(folder))
    return folder


def fresh_tokens(count):
    """Ids that share, in all likelihood, no more than a token or two with any earlier prompt."""
    return [_random.randrange(4, 260) for _ in range(count)]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("the condition never came true")


def read_events(lines):
    """The JSON of each server-sent event, which must end with [DONE]."""
    *events, last = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


class Server:
    """`trunkline serve` on a free port. `setup` is Python to run in its process first."""

    allowed_tracebacks = 0

    def __init__(self, model, *flags, env=None, setup=""):
        program = f"{setup}\nfrom trunkline.cli import main\nmain()"
        command = [sys.executable, "-c", program, "serve", str(model), "--port", "0", "--threads", "1"]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "--device", "cpu", "--dtype", "float32", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | (env or {}),
        )
        self.ready_line = self.process.stdout.readline()
        assert self.ready_line, self.log()
        self.url = re.search(r"http://\S+", self.ready_line)[0]
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        (self.engine,) = psutil.Process(self.process.pid).children()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        try:
            self.process.communicate(timeout=60)
        finally:
            self.process.kill()
        assert self.log().count("Traceback") <= self.allowed_tracebacks, self.log()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def post(self, path, *, key=None, status=200, **body):
        response = self.http.post(path, json=body, headers={"x-api-key": key} if key else None)
        assert response.status_code == status, response.text
        return response.json()

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **{"max_tokens": 1, "temperature": 0} | body)

    def chat(self, messages, **body):
        return self.post(
            "/v1/chat/completions", messages=messages, **{"max_tokens": 1, "temperature": 0} | body
        )

    def stream(self, path, **body):
        with self.http.stream("POST", path, json={"stream": True, **body}) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            return read_events(response.iter_lines())

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = [s.value for s in samples if s.name == f"trunkline_{name}" and s.labels == labels]
        return value

    @contextmanager
    def reading_ahead(self):
        """Around a chat whose short reply comes back as other tokens. Waits until that has been read."""

        def tokens_read():
            hits = sum(self.metric("cached_tokens_total", source=source) for source in CACHE_SOURCES)
            return self.metric("prefill_tokens_total") - (self.metric("prompt_tokens_total") - hits)

        before = tokens_read()
        yield
        wait_until(lambda: tokens_read() > before)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
