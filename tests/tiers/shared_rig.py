"""A real redis-server on loopback, and real engines around it that are stepped by hand."""

import signal
import socket
import subprocess
import time
from contextlib import suppress

import redis

from tests.engine.rig import Rig
from tests.programs import find_program
from tests.server.support import wait_until
from trunkline.messages import Done, Failed, Flush, Pins, Report, Unpin
from trunkline.records import PinRequest

PASSWORD = "correct-horse-7391"
TENANTS = ("a:key-a", "b:key-b")


class Store:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self._folder = folder
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", self.port, "--requirepass", PASSWORD, "--save", ""]
        self.process = subprocess.Popen(
            [find_program("redis-server"), *map(str, options)], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def payloads(self):
        return sorted(key for key in self.client.keys("*:state:*") if key.count(b":") == 4)

    def holds(self, tokens):
        """Whether those ids are anywhere in it."""
        ids = b"".join(token.to_bytes(4, "little") for token in tokens)
        readers = {b"string": self.client.mget, b"hash": self.client.hvals}
        readers[b"zset"] = lambda key: self.client.zrange(key, 0, -1)
        values = (readers.get(self.client.type(key), lambda _: [])(key) for key in self.client.keys("*"))
        return any(ids in value for found in values for value in found if value)

    def _answers(self):
        assert self.process.poll() is None
        with suppress(redis.ConnectionError):
            return self.client.ping()


class Replica(Rig):
    def __init__(self, folder, store, **options):
        self.answers = []
        super().__init__(folder, **{"threads": 1, "cache_tokens": 8192, "shared_cache": store.url} | options)
        self.tier = self.engine._storage._shared
        self.connection = self.tier._connection

    def wait_until(self, condition):
        wait_until(lambda: self.step() or condition())
        self.finish()

    def command(self, kind, *arguments):
        self.engine.handle(kind(request_id := next(self._ids), *arguments))
        self.finish()
        return next(answer for answer in self.answers if answer.request_id == request_id)

    def flush(self, tenant=""):
        return self.command(Flush, tenant)

    def pin(self, name, tokens, ttl=None, **options):
        return self.ask(tokens, 0, pins=(PinRequest(len(tokens), ttl, name),), **options)

    def unpin(self, name, tenant="", all_models=False):
        return self.command(Unpin, tenant, name, all_models)

    def pins(self, tenant=""):
        self.step()
        self.finish()
        listed = self.engine.named_pins.all()
        return {name: len(pin.tokens) for (owner, name), pin in listed if owner == tenant}

    def _receive(self, report):
        self.answers += [event for event in report.events if isinstance(event, Done | Failed | Pins)]
        ours = [event for event in report.events if event.request_id in self._replies]
        super()._receive(Report(ours, report.stats))


def run_together(*replicas):
    while any(replica.engine.busy for replica in replicas):
        for replica in replicas:
            replica.step()
        time.sleep(0.001)
