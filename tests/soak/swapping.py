"""One server swaps three models under traffic, flushes and `kill -9`. It ends at the first fault."""

import argparse
import random
import tempfile
import threading
import time
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import psutil

from tests.server.support import Server, cached
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import Oracle, save_tiny
from trunkline.fleet.launcher import store

FAMILIES = ("llama", "qwen3_5", "gemma3")
PIN = list(range(10, 150))


def tokens(draw, count):
    return [draw.randrange(4, 260) for _ in range(count)]


class Swapping:
    def __init__(self, server, folders, disk, max_loaded):
        self.server, self.disk, self.max_loaded = server, disk, max_loaded
        self.oracles = {name: Oracle(folder) for name, folder in folders.items()}
        self.front = psutil.Process(server.process.pid)
        self.counts, self.samples, self.ended = Counter(), [], threading.Event()

    def post(self, tenant, path, **body):
        """None if a kill has failed it."""
        response = self.server.http.post(path, json=body, headers={"x-api-key": tenant}, timeout=300)
        if response.status_code >= 500 and "killed by signal 9" in response.text:
            self.counts["failed by a kill"] += 1
            return None
        assert response.status_code == 200, response.text
        return response.json()

    def ask(self, tenant, model, prompt, opening=(), **fields):
        """Returns the tokens reused, after checking the answer against that model's own."""
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        if reply := self.post(tenant, "/v1/completions", **body, **fields):
            (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
            assert abs(logprob - self.oracles[model].logprobs([*opening, *prompt])[-1].max()) < 1e-3
            self.counts.update(answers=1, tokens_from_disk=reply["cache"]["disk"])
        return reply and cached(reply)

    def read_documents(self, draw):
        model, document = draw.choice(FAMILIES), tokens(random.Random(draw.randrange(20)), 300)
        for _ in range(draw.randint(1, 8)):
            self.ask("steady", model, document + tokens(draw, 9))
        assert self.ask("steady", model, tokens(draw, 9), PIN, prefix="pin") in (None, *range(140, 149))

    def keep_secrets(self, draw):
        """What a tenant has flushed is gone, whichever models were loaded."""
        secret, models = tokens(draw, 200), draw.sample(FAMILIES, 2)
        for model in models:
            self.ask("secretive", model, secret)
        kills = self.counts["kills"]
        if self.post("secretive", "/flush_cache") and kills == self.counts["kills"]:
            for path in self.disk.rglob("*"):
                with suppress(FileNotFoundError, IsADirectoryError):
                    assert array("i", secret[:16]).tobytes() not in path.read_bytes(), path
            assert not self.ask("secretive", models[0], secret)
            self.counts["flushes"] += 1

    def watch(self, draw):
        time.sleep(0.2)
        assert self.server.http.get("/health").status_code == 200
        engines = self.front.children()
        assert len(engines) <= self.max_loaded
        self.samples.append(
            (self.front.memory_info().rss / 2**20, self.front.num_fds(), self.front.num_threads())
        )
        loaded = sum(self.server.metric("model_loaded", model=name) for name in FAMILIES)
        if engines and loaded == len(engines) and draw.random() < 0.02:  # not one that is starting
            self.counts["kills"] += 1
            with suppress(psutil.NoSuchProcess):
                draw.choice(engines).kill()

    def repeat(self, action, seed):
        draw = random.Random(seed)
        try:
            while not self.ended.is_set():
                action(draw)
        finally:
            self.ended.set()

    def run(self, seconds, seed):
        for model in FAMILIES:
            self.post("steady", "/v1/prefixes", model=model, name="pin", prompt=PIN)
        actions = [self.watch, self.keep_secrets, *[self.read_documents] * 4]
        with ThreadPoolExecutor(len(actions)) as threads:
            running = [threads.submit(self.repeat, each, f"{seed} {n}") for n, each in enumerate(actions)]
            self.ended.wait(seconds)
            self.ended.set()
        for each in running:
            each.result()
        self.counts["loads"] = int(
            sum(self.server.metric("model_loads_total", model=name) for name in FAMILIES)
        )
        quarter = len(self.samples) // 4
        early, late = (
            [median(column) for column in zip(*part, strict=True)]
            for part in (self.samples[quarter : 2 * quarter], self.samples[-quarter:])
        )
        print(dict(self.counts), f"front's MiB, descriptors and threads: {early}, then {late}")
        assert all(self.counts[name] for name in ("tokens_from_disk", "flushes"))
        assert all(after < 1.1 * before + 8 for before, after in zip(early, late, strict=True))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.swapping", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0, help="odd seeds load two models, with a shared store")
    options = parser.parse_args()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trunkline-soak-")))
        folders = {name: save_tiny(name, root / name, seed=options.seed) for name in FAMILIES}
        for folder in folders.values():
            save_byte_tokenizer(folder)
        first, *others = FAMILIES
        max_loaded = 1 + options.seed % 2
        flags = ["--served-model-name", first, *(f"--extra-model={name}={folders[name]}" for name in others)]
        flags += ["--max-loaded-models", max_loaded, "--cache-tokens", 4096, "--disk-cache", root / "disk"]
        flags += ["--api-key=steady:steady", "--api-key=secretive:secretive"]
        if options.seed % 2:
            flags += ["--shared-cache", stack.enter_context(store()).url]
        server = stack.enter_context(Server(folders[first], *flags))
        Swapping(server, folders, root / "disk", max_loaded).run(options.minutes * 60, options.seed)


if __name__ == "__main__":
    main()
