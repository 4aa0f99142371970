"""State passes between replicas, and the answers are transformers'."""

import math
import shutil
import threading
from array import array
from unittest.mock import ANY

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.rig import random_tokens
from tests.server.support import wait_until
from tests.speculation.conftest import FEW_TOKENS
from tests.speculation.heads import PlainHead
from tests.tiers.shared_rig import TENANTS, run_together
from tests.tiny import STATEFUL_FAMILIES, Oracle, save_tiny
from trunkline.messages import Done, Explain, Submit
from trunkline.records import CacheUsage, Sampling
from trunkline.tiers.finite import FiniteCheck
from trunkline.tiers.shared import leases as shared_leases
from trunkline.tiers.shared import tier as shared
from trunkline.tiers.shared.store import SharedStore

DOCUMENT = random_tokens(600, 0)
OTHER = random_tokens(300, 1)
LONG = random_tokens(4096, 2)
pytestmark = pytest.mark.usefixtures("patience")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny("qwen3_5", tmp_path_factory.mktemp("hybrid"), max_position_embeddings=8192)


@pytest.mark.parametrize("family", ["llama", *STATEFUL_FAMILIES])
def test_a_conversation_goes_on_at_another_replica(replica, tmp_path, family):
    folder = save_tiny(family, tmp_path / family)
    first = replica(folder, cache_tokens=32768).ask(DOCUMENT, 20)
    other = replica(folder, cache_tokens=32768)
    sequel = other.ask([*DOCUMENT, *first.output, 5])
    assert (sequel.cache, other.stats.prefill_tokens) == (CacheUsage(shared=619), 2)
    sequel.assert_matches(Oracle(folder))


def test_a_match_ends_at_the_token_and_is_foreseen(replica, oracle):
    replica().ask(DOCUMENT)
    other, prompt = replica(), [*DOCUMENT[:201], 1, 2]
    other.engine.handle(Explain(Submit(99, array("i", prompt), Sampling(1))))
    assert [event.cache for event in other.engine.run_until_idle().events] == [CacheUsage(shared=201)]
    reply = other.ask(prompt)
    assert reply.cache == CacheUsage(shared=201)
    reply.assert_matches(oracle)


def test_the_store_gives_what_the_disk_lacks(replica, oracle, tmp_path):
    earlier = replica(disk_cache=tmp_path)
    earlier.ask(DOCUMENT[:200], 1)
    earlier.engine.close()
    replica().ask(DOCUMENT, 1)
    reply = replica(disk_cache=tmp_path).ask([*DOCUMENT, 1])
    assert reply.cache == CacheUsage(disk=200, shared=400)
    reply.assert_matches(oracle)


@pytest.mark.parametrize(("branch", "on_disk"), [(200, 200), (500, 399)])
def test_kv_from_the_disk_under_a_checkpoint_from_the_store_is_foreseen(
    replica, hybrid, tmp_path, branch, on_disk
):
    """The disk has `branch` of the document's tokens, and only the store has the checkpoint at 399."""
    earlier = replica(hybrid, disk_cache=tmp_path)
    earlier.ask([*DOCUMENT[:branch], *OTHER[:20]], 1)
    earlier.engine.close()
    replica(hybrid).ask(prompt := DOCUMENT[:400], 1)
    later, expected = replica(hybrid, disk_cache=tmp_path), CacheUsage(disk=on_disk, shared=399 - on_disk)
    later.engine.handle(Explain(Submit(99, array("i", prompt), Sampling(1))))
    foreseen = [event.cache for event in later.engine.run_until_idle().events]
    reply = later.ask(prompt)
    assert (reply.cache, foreseen) == (expected, [expected])
    reply.assert_matches(Oracle(hybrid))


def test_a_heads_rows_travel_too(replica, tmp_path):
    folder = save_tiny("llama", tmp_path / "model")
    head = PlainHead(Oracle(folder).model, aux_layers=[1, 2, 3], vocabulary=FEW_TOKENS).save(
        tmp_path / "head"
    )
    options = {"speculate": "eagle3", "draft_model": str(head), "draft_steps": 3}
    how = {"max_tokens": 60, "logit_bias": dict.fromkeys(FEW_TOKENS, 12.0)}
    cold, warm = (replica(folder, **options).ask(DOCUMENT, **how) for _ in range(2))
    assert (warm.cache.shared, warm.output, warm.speculation) == (599, cold.output, cold.speculation)
    assert warm.speculation.acceptance_length > 1.1
    assert replica(folder).ask(DOCUMENT).cache.shared == 0


@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_eight_users_on_two_replicas_compute_a_document_once(replica, request, model):
    folder = request.getfixturevalue(model)
    pair = [replica(folder, cache_tokens=32768) for _ in range(2)]
    replies = [pair[n % 2].submit([*LONG, 3 + n, *random_tokens(30, n)]) for n in range(8)]
    run_together(*pair)
    assert sum(one.stats.prefill_tokens for one in pair) <= 1.15 * (4096 + 8 * 31)
    assert sum(reply.cache.shared for reply in replies) > 3500
    for reply in replies[:2]:
        reply.assert_matches(Oracle(folder))


@pytest.mark.parametrize("model", ["llama", "hybrid"])
@pytest.mark.parametrize("ending", ["hangs up", "dies"])
def test_a_waiter_takes_over_from_the_last_chunk(replica, request, store, model, ending):
    folder = request.getfixturevalue(model)
    holder, waiter = (replica(folder, cache_tokens=32768) for _ in range(2))
    first = holder.submit(LONG[:2000])
    while not holder.stats.prefill_tokens:
        holder.step()
    reply = waiter.submit([*LONG[:2000], 1])
    waiter.step(50)
    wait_until(lambda: not any(t.ends_at == math.inf for t in holder.tier._pending))
    waiter.step(50)
    assert waiter.stats.prefill_tokens == 0
    if ending == "dies":
        holder.tier._closed.set()  # no renewal, and no farewell
    else:
        holder.hang_up(first)
        holder.finish()
    waiter.finish()
    assert reply.cache.shared == holder.stats.prefill_tokens < 2000
    reply.assert_matches(Oracle(folder))


@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_state_that_is_not_finite_is_not_published(replica, request, store, tmp_path, model):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    next(value for name, value in weights.items() if "embed" in name)[1] = torch.nan
    save_file(weights, folder / "model.safetensors")
    assert replica(folder).ask([1, *LONG[:1500]]).failure == "not_finite"
    assert not store.payloads()


def test_a_checkpoint_is_judged_by_its_own_dtypes(replica, hybrid):
    runner = replica(hybrid, dtype="bfloat16").runner
    check, size = FiniteCheck(runner), runner.state_needs.checkpoint_tokens
    state = [torch.zeros(size, pool.shape[0], pool.shape[2], dtype=pool.dtype) for pool in runner.pools]
    state[0].view(-1)[0] = torch.nan  # the low half of a small float32
    assert check.checkpoint(state)
    state[0].view(-1)[1] = torch.nan
    assert not check.checkpoint(state)


def test_tenants_share_nothing_and_flush_only_their_own(replica, store):
    one, other = replica(api_key=TENANTS), replica(api_key=TENANTS)
    one.ask(DOCUMENT, tenant="a")
    one.pin("manual", OTHER, tenant="a")
    other.wait_until(lambda: other.pins("a"))
    assert (other.ask(DOCUMENT, tenant="b").cache, other.pins("b")) == (CacheUsage(), {})
    assert other.flush("b") == Done(ANY)
    assert other.ask(DOCUMENT, tenant="a").cache.shared == 599


def test_a_short_prompt_does_not_wait_for_long_loads(replica, monkeypatch):
    one = replica()
    one.ask(LONG)
    one.ask(OTHER)
    monkeypatch.setattr(shared, "_LOAD_THREADS", 1)
    other, both_asked, starts, read = replica(), threading.Event(), [], SharedStore.read

    def spy(store, tenant, segment):
        both_asked.wait()
        starts.append(segment.start)
        return read(store, tenant, segment)

    monkeypatch.setattr(SharedStore, "read", spy)
    replies = [other.submit(LONG), other.submit(OTHER)]
    other.step()
    both_asked.set()
    other.finish()
    assert [reply.cache.shared for reply in replies] == [4095, 299]
    assert starts[:6] == [0, 0, 128, 128, 256, 256]


def test_nobody_waits_for_a_holder_that_cannot_publish(replica, oracle, monkeypatch):
    holder, waiter, stuck = replica(), replica(), threading.Event()
    monkeypatch.setattr(holder.tier._jobs.store, "put", lambda *_: stuck.wait())
    holder.submit(LONG[:2000])
    holder.step()
    wait_until(lambda: holder.tier.leases._held)
    reply = waiter.submit(LONG[:2000])
    waiter.step(20)
    assert waiter.stats.prefill_tokens == 0
    monkeypatch.setattr(shared, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(shared, "_SAVE_SECONDS", 0.1)
    monkeypatch.setattr(shared_leases, "_STALL_SECONDS", math.inf)
    try:
        wait_until(lambda: holder.step() or not holder.engine.busy)
        wait_until(lambda: waiter.step() or reply.finish_reasons)
    finally:
        stuck.set()
    reply.assert_matches(oracle)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_infinities_and_nans_are_not_finite(replica, dtype):
    check, limits = FiniteCheck(replica().runner), torch.finfo(dtype)
    for value in (0.0, limits.max, limits.min, -limits.tiny, math.inf, -math.inf, math.nan):
        rows = torch.ones(3, 2, 8, dtype=dtype)
        rows[2, 1, 7] = value
        assert (check.kv([rows]), check.kv([rows[:0]])) == (math.isfinite(value), True)
