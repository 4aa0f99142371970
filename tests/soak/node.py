"""One server through its lives: it is started, killed, and must come back with its state."""

import os
import random
import resource
import sqlite3
import threading
import time
from array import array
from collections import deque
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from tests.server.support import Server
from tests.soak.asks import CONTEXT_TOKENS, STEADY, TENANTS, Ask, document, lone_ask
from tests.soak.caller import Caller, cached_tokens
from tests.soak.library import STANDING_PINS
from tests.soak.tally import HANG_SECONDS
from trunkline.records import CHECKPOINT

VICTIMS = ("server", "front", "engine")
_FLAGS = ["--cache-tokens", CONTEXT_TOKENS, "--host-cache-ratio", 1, "--pin-budget", 0.5]
_KEEPSAKE = {"name": "keepsake", "prompt": list(range(10, 50))}
_ANSWERS_BEFORE_A_KILL = 30


def wait_for(condition, what, seconds=HANG_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"after {seconds} s, {what() if callable(what) else what}"
        time.sleep(0.1)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class StoredPrefix(NamedTuple):
    """Tokens that the disk can resume after, and the files that this takes."""

    tokens: list
    written_at: dict  # by path

    def is_intact(self):
        with suppress(FileNotFoundError):
            return all(path.stat().st_mtime_ns == at for path, at in self.written_at.items())
        return False


def stored_prefixes(index, folder):
    """Those in the keepsake's namespace, longest first, read as docs/disk-cache.md gives the format."""
    paths, roots = {}, {}
    for key, parent, start, ids in index.execute(
        "SELECT key, parent, start, ids FROM segments ORDER BY start"
    ):
        file = folder / f"{key.hex()}.safetensors"
        if file.exists() and (start == 0 or parent in paths):
            above = paths.get(parent, StoredPrefix([], {}))
            written_at = above.written_at | {file: file.stat().st_mtime_ns}
            paths[key] = StoredPrefix([*above.tokens, *array("i", ids)], written_at)
            roots[key] = roots.get(parent, parent)
    pin = _KEEPSAKE["prompt"]
    pinned = [key for key, path in paths.items() if path.tokens[: len(pin)] == pin]
    assert pinned, "the disk has lost the state of a named pin"
    size = max(paths[key].tokens.count(CHECKPOINT) for key in pinned)  # of a whole checkpoint, or 0
    # Without checkpoints, one token is left off: a prompt that extends a segment would replace its file.
    prefixes = [
        path._replace(tokens=path.tokens[: -(size or 1)])
        for key, path in paths.items()
        if roots[key] == roots[pinned[0]] and path.tokens.count(CHECKPOINT) == size
    ]
    return sorted(prefixes, key=lambda prefix: -len(prefix.tokens))


class Life:
    def __init__(self, name, model, server):
        self.name, self.model, self.server = name, model, server
        url = httpx.URL(server.url)
        self.address = url.host, url.port
        self.processes = {"front": psutil.Process(server.process.pid), "engine": server.engine}
        self.handles_at_birth = self.handles()
        self._born_at, self.watched_seconds = time.monotonic(), 0.0
        self.killed = False
        self.answered = deque(maxlen=100)
        self.memory = {name: [] for name in self.processes}  # resident MiB, about once a second
        self.counters = {}

    def handles(self):
        return {
            (name, kind): count
            for name, process in self.processes.items()
            for kind, count in (("descriptors", process.num_fds()), ("threads", process.num_threads()))
        }

    def sample(self):
        health = self.server.http.get("/health")
        assert health.status_code == 200, f"/health gave {health.text}"
        for name, process in self.processes.items():
            self.memory[name].append(process.memory_info().rss / 2**20)
        self.watched_seconds = time.monotonic() - self._born_at

    def read_counters(self):
        names = ("preemptions", "speculation_tokens", "speculation_steps")
        preemptions, tokens, steps = (int(self.server.metric(f"{name}_total")) for name in names)
        return {"preemptions": preemptions, "accepted draft tokens": tokens - steps}

    def end(self, end_it, status):
        """Nothing may outlive it, and it may have logged no traceback."""
        family = [self.processes["front"], *self.processes["front"].children(recursive=True)]
        self.killed = True
        end_it()
        wait_for(lambda: not any(map(is_alive, family)), "a process of an ended server is still there")
        self.server.process.communicate()
        self.server.http.close()
        assert self.server.process.returncode == status, f"it exited with {self.server.process.returncode}"
        assert "Traceback" not in self.server.log(), self.server.log()


class Node:
    """`kills` are pairs of a moment and a victim. `life` is None while clients should stay away."""

    def __init__(self, name, model, folder, store, tally, kills):
        self.name, self.model, self.life, self.lives = name, model, None, []
        self.disk, self.scratch = folder / f"{name}-disk", folder / f"{name}-tmp"
        self.scratch.mkdir()
        self._tally, self._kills = tally, deque(kills)
        self._flags = [*_FLAGS, *model.flags, "--disk-cache", self.disk, "--shared-cache", store.url]
        self._flags += [f"--api-key={tenant}:{tenant}" for tenant in TENANTS]
        # It is saved before the clients come. Under their load, any other save may be given up.
        self._first_ask = lone_ask(model, STEADY, random.Random(name), document(name, 0))
        self._retiring = threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def last_life_seconds(self):
        return life.watched_seconds if (life := self.life) and not self._kills else 0

    def retire(self):
        """Stops watching the server, and leaves it running."""
        self._retiring.set()
        self.thread.join(HANG_SECONDS)

    def destroy(self):
        self.retire()
        for life in self.lives:
            life.killed = True
            for process in filter(is_alive, life.processes.values()):
                process.kill()

    def _run(self):
        with self._tally.noting_faults(self.name):
            self._start()
            while not self._retiring.wait(1):
                self._watch(life := self.life)
                is_due = self._kills and time.monotonic() >= self._kills[0][0]
                if is_due and len(life.answered) >= _ANSWERS_BEFORE_A_KILL:
                    self.life = None
                    self._change_pins_on_a_full_disk(life)
                    self._kill(life, self._kills.popleft()[1])
                    with self._index_locked() as stored:
                        self._start(stored)

    def _start(self, stored=()):
        # The caller's path stays, or the servers could run another checkout's code.
        imports = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        env = {"TMPDIR": str(self.scratch), "PYTHONPATH": os.pathsep.join(filter(None, imports))}
        server = Server(self.model.path, *self._flags, env=env)
        self.lives.append(life := Life(f"{self.name}, life {len(self.lives) + 1}", self.model, server))
        with closing(Caller(life, self._tally)) as caller, self._tally.noting_faults(life.name):
            if len(self.lives) == 1:
                caller.ask(self._first_ask)
                wait_for(self._has_payload, "nothing was saved")
                caller.call(STEADY, "/v1/prefixes", _KEEPSAKE)
                for pin in STANDING_PINS.values():
                    pin.post(caller)
            else:
                self._check_pins(caller)
                self._check_disk(caller, stored)
                self._check_pins_on_disk(caller)
                self._check_store(caller, [self._first_ask, *self.lives[-2].answered])
        self.life = life

    def _has_payload(self):
        return any(self.disk.glob("*/*.safetensors"))

    def _watch(self, life):
        life.sample()
        counters = life.read_counters()
        for name, value in counters.items():
            self._tally.count(self.model.name, "engine", name, value - life.counters.get(name, 0))
        life.counters = counters

    def _change_pins_on_a_full_disk(self, life):
        """Both changes are refused, so the next life must find neither."""
        engine, life.killed = life.processes["engine"], True  # so the clients' pins may be refused too
        limits = engine.rlimit(resource.RLIMIT_FSIZE)
        engine.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        with closing(Caller(life, self._tally)) as caller:
            caller.call(STEADY, "/v1/prefixes", _KEEPSAKE | {"name": "refused"}, statuses=(503,))
            caller.call(STEADY, "/v1/prefixes/keepsake", None, "DELETE", (503,))
            caller.count("faults", "full disk under a pin")
        engine.rlimit(resource.RLIMIT_FSIZE, limits)

    @contextmanager
    def _index_locked(self):
        (path,) = self.disk.glob("*/index.sqlite")
        with closing(sqlite3.connect(path, isolation_level=None)) as browser:
            browser.execute("BEGIN EXCLUSIVE")
            yield stored_prefixes(browser, path.parent)
        self._tally.count(self.model.name, "faults", "locked index")

    def _kill(self, life, victim):
        doomed = [process for name, process in life.processes.items() if victim in (name, "server")]
        life.end(lambda: [process.kill() for process in doomed], 1 if victim == "engine" else -9)
        self._tally.count(self.model.name, "restarts", f"{victim} killed")

    def _check_pins(self, caller):
        pinned = _explain(caller, _KEEPSAKE)["pinned_tokens"]
        assert pinned == len(_KEEPSAKE["prompt"]), f"{pinned} tokens of a named pin came back"
        names = [pin["name"] for pin in caller.call(STEADY, "/v1/prefixes", None, "GET")["data"]]
        assert "keepsake" in names, "a pin is gone, though its deletion was refused"
        assert "refused" not in names, "a pin that was refused has come back"

    def _check_pins_on_disk(self, caller):
        for pin in STANDING_PINS.values():
            pin.check_on_disk(caller)
            caller.count("pins on disk", "read after a restart")

    def _check_disk(self, caller, stored):
        """What the last life left on the disk must be a hit.

        Its answers are no guide to that: the disk holds only the last few saves, whoever asked for them.
        """
        for prefix in filter(StoredPrefix.is_intact, stored):
            cache = caller.ask(Ask(STEADY, [], [*prefix.tokens, 10], max_tokens=1), judge=True).cache
            if cached_tokens(cache) - cache["shared"] < len(prefix.tokens):
                # The pins of other replicas are saved meanwhile, and may have evicted it.
                assert not prefix.is_intact(), f"{len(prefix.tokens)} tokens on the disk gave {cache}"
            elif cache["disk"]:
                return caller.count("restarts", "tokens back from disk", cache["disk"])
        # All of it was pinned, so in memory, or evicted. The run cannot end until a restart has shown a hit.
        self._kills.append((time.monotonic(), "server"))
        caller.count("restarts", "repeated for want of a prefix on disk")

    def _check_store(self, caller, answered):
        """What the store holds most of is answered rightly."""
        asks = [ask for ask in answered if ask.tenant == STEADY and not (ask.fields or ask.form or ask.echo)]
        ask = max(asks, key=lambda ask: _explain(caller, {"prompt": ask.prompt})["shared"])
        caller.ask(replace(ask, protocol="completions", logprobs=0), judge=True)


def _explain(caller, body):
    return caller.call(STEADY, "/v1/cache/explain", body)["cache"]
