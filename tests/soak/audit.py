"""What must be true once the clients have left."""

import re
import sqlite3
import uuid
from collections import Counter
from contextlib import closing
from statistics import median

from tests.server.support import cached
from tests.soak.asks import STEADY, TENANTS, garbled
from tests.soak.caller import Caller
from tests.soak.library import STANDING_PINS
from tests.soak.node import wait_for

_SETTLING_SECONDS = 60
_POOLED_HANDLES = 12  # pools of threads and connections fill lazily
_SHORTEST_JUDGED_SECONDS = 300
_MOST_GROWTH_MIB = 6  # a few large replies at once raise the allocator's high-water mark by some MiB
_OTHER_FILES = {"index.sqlite", "shared-flushes.txt"}


def _wait_for_zero(life, *names):
    def held():
        return {name: value for name in names if (value := life.server.metric(name))}

    wait_for(lambda: not held(), lambda: f"it still holds {held()}", _SETTLING_SECONDS)


def holds_no_request(life, figures):
    """Though some clients are still connected, with their replies unread."""
    _wait_for_zero(life, "requests_running", "requests_waiting", "cache_locked_tokens")


def reads_ahead(life, figures):
    """Under load it may find no room, but an idle server has."""
    # A salt of its own, or a replica would find the next turn in the shared store, where another left it.
    body = {
        "messages": [{"role": "user", "content": "Say it."}],
        "cache_salt": uuid.uuid4().hex,
        "key": STEADY,
    }
    reply = life.server.chat(**body, **garbled(life.model))
    body["messages"] += [reply["choices"][0]["message"]]
    length = life.server.post("/v1/cache/explain", **body, add_generation_prompt=False)["prompt_tokens"]
    body["messages"] += body["messages"][:1]

    def hits():
        return life.server.post("/v1/cache/explain", **body)["cached_tokens"] >= length

    wait_for(hits, "a reply was not read ahead", _SETTLING_SECONDS)
    assert cached(life.server.chat(**body)) == length, "what was read ahead did not hit"


def has_flat_memory(life, figures):
    """The first third of the last life is warm-up. The other two are compared by their medians."""
    growth, is_judged = {}, life.watched_seconds >= _SHORTEST_JUDGED_SECONDS
    for name, samples in life.memory.items():
        third = max(1, len(samples) // 3)
        first, middle, last = (median(samples[at : at + third] or samples) for at in (0, third, 2 * third))
        caveat = "" if is_judged else " (not judged)"
        figures[f"{name} MiB"] = f"{first:.1f} > {middle:.1f} > {last:.1f}{caveat}"
        if is_judged and last - middle > _MOST_GROWTH_MIB:
            growth[name] = round(last - middle, 1)
    assert not growth, f"memory grew after warm-up, by {growth} MiB"


def leaks_no_handle(life, figures):
    def extra():
        return {" ".join(key): count - life.handles_at_birth[key] for key, count in life.handles().items()}

    wait_for(
        lambda: max(extra().values()) <= _POOLED_HANDLES, lambda: f"it gained {extra()}", _SETTLING_SECONDS
    )
    figures["most handles gained"] = max(extra().values())


def keeps_pins_on_disk(life, tally):
    """After all the traffic, and a flush that leaves them nowhere in memory."""
    with closing(Caller(life, tally)) as caller:
        for tenant, pin in STANDING_PINS.items():
            caller.call(tenant, "/flush_cache")
            pin.check_on_disk(caller)


def can_be_emptied(life, figures):
    for tenant in TENANTS:
        life.server.http.delete("/v1/prefixes", headers={"x-api-key": tenant}).raise_for_status()
        life.server.post("/flush_cache", key=tenant)
    _wait_for_zero(life, "cache_pinned_tokens", "cache_locked_tokens")
    used = [life.server.metric("cache_used_tokens", tier=tier) for tier in ("device", "host")]
    assert not any(used), f"{used} tokens outlived the removal of every pin and a flush"


def stops_cleanly(life, figures):
    life.end(life.server.process.terminate, 0)


def leaves_no_stray_file(node):
    (folder,) = node.disk.iterdir()
    with closing(sqlite3.connect(folder / "index.sqlite")) as index:
        listed = {f"{key.hex()}.safetensors" for (key,) in index.execute("SELECT key FROM segments")}
    names = {path.name for path in folder.iterdir()} - _OTHER_FILES
    assert names == listed, f"the disk and its index differ by {names ^ listed}"
    stray = [path.name for path in node.scratch.rglob("*") if path.is_file()]
    assert not stray, f"temporary files remain: {stray}"


def holds_no_lease(store):
    """A lease is the key that its holder renews. Any other key must at least expire."""

    def leases():
        return [key for key in store.client.keys("*:lease:*") if re.search(rb":\w{32}:\w{32}$", key)]

    wait_for(lambda: not leases(), lambda: f"leases are still held: {leases()}", _SETTLING_SECONDS)
    lasting = [key for key in store.client.scan_iter() if store.client.ttl(key) == -1]
    assert not lasting, f"keys that never expire: {lasting}"


def warnings_of(node):
    """Each kind of warning, with its count. They are shown, not judged: a busy machine causes some."""
    lines = (line for life in node.lives for line in life.server.log().splitlines())
    messages = (message for line in lines if (message := line.partition(" WARNING ")[2]))
    return Counter(
        repr(": ".join(each.split(": ")[:2])) for each in messages if not each.startswith("request ")
    )
