"""`trunkline fleet` and `trunkline route` on free ports."""

import random
import re
import string
import subprocess
import sys
import tempfile

import httpx
import psutil

from tests.programs import find_program
from tests.server.support import Server

MODEL = "tiny"
KEYS = ["--api-key", "a:key-a", "--api-key", "b:key-b"]
FLAGS = ["--served-model-name", MODEL, "--cache-tokens", 16384, *KEYS]
_random = random.Random(0)


def fresh_text(length=400):
    return "".join(_random.choices(string.digits, k=length))


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


class Router(Server):
    """It is started in its own way, and stopped as a server is."""

    def __init__(self, *arguments, command="route"):
        command = [sys.executable, "-m", "trunkline", command, *arguments, "--port", 0]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            map(str, command), stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        ready_line = self.process.stdout.readline()
        assert ready_line, self.log()
        self.url, *self.replicas = re.findall(r"http://\S+", ready_line)
        headers = {"Authorization": "Bearer key-a"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def send(self, path, *, at=None, key="key-a", headers=None, **body):
        """To the router, or to the replica `at`."""
        headers = {"Authorization": f"Bearer {key}"} | (headers or {})
        return self.http.post((at or self.url) + path, json={"model": MODEL} | body, headers=headers)

    def post(self, path, **options):
        response = self.send(path, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt, **options):
        return self.post("/v1/completions", prompt=prompt, **{"max_tokens": 1} | options)

    def pins(self, at=None, key="key-a"):
        listed = self.http.get(f"{at or self.url}/v1/prefixes", headers={"Authorization": f"Bearer {key}"})
        return {pin["name"]: pin["tokens"] for pin in listed.json()["data"]}


class Fleet(Router):
    def __init__(self, model, *flags):
        find_program("redis-server")
        engine = ["--device", "cpu", "--dtype", "float32", "--threads", 1]
        super().__init__(model, *engine, *FLAGS, *flags, command="fleet")
        self.children = psutil.Process(self.process.pid).children(recursive=True)

    def process_at(self, url):
        port = httpx.URL(url).port
        return next(child for child in self.children if port in [port for _, port in listening(child)])


def listening(process):
    try:
        return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    except psutil.NoSuchProcess:
        return []


def served_by(response):
    return response.headers["x-smg-routed-worker-id"]
