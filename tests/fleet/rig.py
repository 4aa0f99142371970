"""`trunkline fleet` on free ports."""

import re
import subprocess
import sys
import tempfile

import httpx
import psutil

from tests.server.support import Server

MODEL = "tiny"
KEYS = ["--api-key", "a:key-a", "--api-key", "b:key-b"]


class Fleet(Server):
    """It is started in its own way, and stopped as a server is."""

    def __init__(self, model, *flags):
        command = [sys.executable, "-m", "trunkline", "fleet", model, "--port", 0, "--device", "cpu"]
        command += ["--served-model-name", MODEL, "--cache-tokens", 16384, *KEYS, *flags]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            map(str, command), stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        ready_line = self.process.stdout.readline()
        assert ready_line, self.log()
        self.url, *self.replicas = re.findall(r"http://\S+", ready_line)
        self.children = psutil.Process(self.process.pid).children(recursive=True)
        self.http = httpx.Client(headers={"Authorization": "Bearer key-a"}, timeout=120, trust_env=False)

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
