import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from tests.fleet.rig import MODEL, Fleet, served_by
from tests.server.support import save_tiny_chat_model, wait_until

OUTPUT = {"max_tokens": 8, "ignore_eos": True}


@contextmanager
def steady_load(fleet):
    """Users who keep asking, before, during and after the block. All of their requests must succeed."""
    done, answered = threading.Event(), [0] * 6

    def keep_asking(user):
        while not done.is_set():
            assert fleet.complete(f"{user}" * 40, **OUTPUT)["usage"]["completion_tokens"] == 8
            answered[user] += 1

    def wait_for_everyone():
        before = list(answered)
        wait_until(lambda: all(users[i].done() or answered[i] > count + 1 for i, count in enumerate(before)))

    with ThreadPoolExecutor(len(answered)) as pool:
        users = [pool.submit(keep_asking, user) for user in range(len(answered))]
        try:
            wait_for_everyone()
            yield
            wait_for_everyone()
        finally:
            done.set()
    for user in users:
        user.result()


def outcomes(fleet, replicas, disturb):
    """Holds streams open on every replica while `disturb` runs. Gives each one's replica, and if it ended."""
    engines = [engine for url in replicas for engine in fleet.process_at(url).children()]
    with ExitStack() as open_streams:
        with ExitStack() as frozen:
            for engine in engines:
                engine.suspend()
                frozen.callback(resume, engine)
            streams = []
            while set(map(served_by, streams)) != set(replicas):
                prompt = chr(ord("A") + len(streams)) * 40
                body = {"model": MODEL, "prompt": prompt, "stream": True, "cache_salt": str(len(replicas))}
                request = fleet.http.stream("POST", f"{fleet.url}/v1/completions", json=body | OUTPUT)
                streams.append(open_streams.enter_context(request))
            disturb()
        return {(served_by(stream), finishes(stream)) for stream in streams}


def resume(engine):
    with suppress(psutil.NoSuchProcess):
        engine.resume()


def finishes(stream):
    try:
        return b'"finish_reason":"length"' in stream.read()
    except httpx.TransportError:
        return False


def test_a_killed_replica_loses_only_its_own_streams_and_a_drained_one_loses_nothing(tmp_path):
    with Fleet(save_tiny_chat_model(tmp_path), "--replicas", 3, "--drain-seconds", 3600) as fleet:
        killed, drained, last = fleet.replicas
        processes = {url: fleet.process_at(url) for url in fleet.replicas}

        def drain(process, url):
            process.terminate()
            wait_until(lambda: fleet.http.get(f"{url}/ready").status_code == 503)

        with steady_load(fleet):
            ended = outcomes(fleet, fleet.replicas, processes[killed].kill)
        assert ended == {(killed, False), (drained, True), (last, True)}

        tokens = fleet.post("/v1/prefixes", name="manual", prompt="The manual")["tokens"]
        assert fleet.post("/flush_cache") == {"flushed": True}
        assert fleet.pins(drained) == fleet.pins(last) == {"manual": tokens}

        with steady_load(fleet):
            ended = outcomes(fleet, [drained, last], lambda: drain(processes[drained], drained))
            wait_until(lambda: not processes[drained].is_running())
        assert ended == {(drained, True), (last, True)}

        assert outcomes(fleet, [last], lambda: drain(fleet.process, last)) == {(last, True)}
        assert fleet.process.wait() == 0
        assert [child for child in fleet.children if is_alive(child)] == []


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_changes_that_a_stopped_replica_missed_hold_when_it_starts_without_the_other(actor, tmp_path):
    flags = ["--disk-cache", tmp_path]
    secret, chat = "A secret. " * 20, "Some chat. " * 20
    with Fleet(actor, *flags) as fleet:
        for name in ("replaced", "removed"):
            fleet.post("/v1/prefixes", name=name, prompt=secret)
        fleet.complete(chat, at=fleet.replicas[0])
        (stopped := fleet.process_at(fleet.replicas[0])).terminate()
        wait_until(lambda: not is_alive(stopped))
        tokens = fleet.post("/v1/prefixes", name="replaced", prompt="New")["tokens"]
        assert fleet.http.delete("/v1/prefixes/removed").status_code == 200
        fleet.post("/flush_cache")
    with Fleet(actor, *flags, "--replicas", 1) as fleet:
        assert fleet.pins() == {"replaced": tokens}
        for prompt in (secret, chat):
            assert fleet.post("/v1/cache/explain", prompt=prompt)["cached_tokens"] <= 1  # the first is <s>
