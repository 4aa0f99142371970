"""Every family gives transformers' answer, however its state was come by."""

from array import array

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.speculation.conftest import FEW_TOKENS
from tests.speculation.heads import PlainHead
from tests.tiny import FAMILIES, STATEFUL_FAMILIES, WINDOW, Oracle, save_tiny
from trunkline.cache.tree import slots_of
from trunkline.models.layers.attention import SharedKvAttention
from trunkline.records import Namespace, PinRequest
from trunkline.tier_jobs import Locate

DOCUMENT = random_tokens(600, 0)  # more than one chunk


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return save_tiny(family, tmp_path_factory.mktemp(family))


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


def question(seed, shared=600):
    return [*DOCUMENT[:shared], seed % 3, *random_tokens(5 + seed, seed)]  # no document has a token under 3


def test_requests_at_once_compute_their_document_once(folder, oracle):
    rig = Rig(folder, cache_tokens=32768)
    replies = [rig.submit([*DOCUMENT, 3 + n, *random_tokens(n, n)]) for n in range(8)]
    rig.finish()
    assert [reply.cache.in_flight for reply in replies] == [0] + [600] * 7
    assert rig.stats.prefill_tokens == 600 + 36
    for reply in replies[::3]:
        reply.assert_matches(oracle)


def test_from_host(folder, oracle):
    size = Rig(folder).info.checkpoint_tokens + 700
    rig = Rig(folder, cache_tokens=size, host_cache_ratio=8)
    rig.ask(DOCUMENT, 0, boundaries=[600])
    rig.ask(random_tokens(size - 1, 1), 0, use_cache=False)
    reply = rig.ask(question(0))
    assert reply.cache.host >= 599
    assert reply.cache.cached_tokens == 600
    reply.assert_matches(oracle)


def test_from_disk_after_a_restart(folder, oracle, tmp_path):
    rig = Rig(folder, cache_tokens=32768, disk_cache=tmp_path)
    first = rig.ask(DOCUMENT, 20)
    rig.engine.close()
    rig = Rig(folder, cache_tokens=32768, disk_cache=tmp_path)
    sequel = rig.ask([*DOCUMENT, *first.output, 5])
    rig.engine.close()
    assert (sequel.cache.disk, rig.stats.prefill_tokens) == (619, 2)
    sequel.assert_matches(oracle)


@pytest.mark.parametrize("drafter", ["lookup", "tree"])
def test_rejected_drafts_leave_no_trace(family, folder, oracle, tmp_path, drafter):
    options = {"speculate": "lookup"}
    if drafter == "tree":
        head = PlainHead(oracle.model, aux_layers=[1, 2, 4], vocabulary=FEW_TOKENS).save(tmp_path)
        options = {"speculate": "eagle3", "draft_model": str(head), "draft_topk": 2}
    options |= {"cache_tokens": 32768, "draft_steps": 4, "disk_cache": tmp_path / "cache"}
    rig = Rig(folder, **options)
    how = {"logit_bias": dict.fromkeys(FEW_TOKENS, 30.0), "temperature": 3.0, "seed": 0}
    replies = [rig.submit(DOCUMENT[:length], 3 * WINDOW, **how) for length in (5, 240)]
    rig.finish()
    rig.engine.close()
    rig = Rig(folder, **options)
    for reply in replies:
        assert 1.1 < reply.speculation.acceptance_length < 4
        reply.assert_matches(oracle)
        sequel = rig.ask([*reply.prompt, *reply.output, 5])
        assert sequel.cache.cached_tokens == len(sequel.prompt) - 2
        sequel.assert_matches(oracle)
    rig.engine.close()


@pytest.mark.parametrize("mark", [WINDOW, 100])
def test_branches_around_a_checkpoint_and_the_windows_edge(family, folder, oracle, mark):
    rig = Rig(folder, cache_tokens=32768)
    rig.ask(DOCUMENT[:150], 1, boundaries=[mark])
    for branch in (mark + WINDOW + 1, mark + WINDOW, mark + 1, mark, mark - 1):
        first, second = (rig.ask(question(seed, branch)) for seed in (0, 1))
        resumed = (mark if branch >= mark else 0) if family in STATEFUL_FAMILIES else branch
        assert (first.cache.device, second.cache.device) == (resumed, branch)
        first.assert_matches(oracle)
        second.assert_matches(oracle)


def test_layers_that_share_kv_run_only_the_rows_whose_results_are_wanted(tmp_path, monkeypatch):
    folder, rows = save_tiny("gemma4_small", tmp_path), []
    rig, mix = Rig(folder), SharedKvAttention.mix
    rig.runner.model._replay = rig.runner.model._run_layers  # a recording would hide the rows
    monkeypatch.setattr(
        SharedKvAttention, "mix", lambda self, x, step: rows.append(len(x)) or mix(self, x, step)
    )
    decoding = [rig.submit(question(seed, 300), 8, choices=2, temperature=1.0) for seed in (0, 1)]
    rig.step(3)
    beside = rig.submit(DOCUMENT[300:], 2)
    rig.finish()
    assert 1 < max(rows) <= 5
    for reply in (*decoding, beside):
        reply.assert_matches(Oracle(folder))


def test_a_checkpoint_holds_nothing_of_an_earlier_request(tmp_path):
    folder, found = save_tiny("gemma3", tmp_path), []
    for seed in (1, 2):
        rig = Rig(folder)
        rig.ask(random_tokens(100, seed), boundaries=[30, 60, 90], tenant="earlier")
        rig.ask(DOCUMENT[:9], 1, boundaries=[3, 6])
        nodes = rig.engine.scheduler.cache.tree.roots[Namespace()].subtree()
        checkpoints = [node for node in nodes if node.is_checkpoint]
        assert [node.start for node in checkpoints] == [3, 6, 9]
        found.append(rig.runner.pools[0][:, slots_of(checkpoints)])
    assert torch.equal(*found)


def test_a_named_pins_checkpoints_outlast_a_flood_of_the_disk(tmp_path):
    folder = save_tiny("lfm2", tmp_path / "model")
    options = {"disk_cache": tmp_path / "cache", "disk_cache_size": 2 * 2**20}
    rig = Rig(folder, **options)
    rig.ask(DOCUMENT[:200], 0, pins=(PinRequest(200, None, "manual"),))
    for seed in range(1, 9):
        rig.ask(random_tokens(400, seed), 1)
    rig.engine._storage.submit(look_up := Locate(Namespace(), array("i", random_tokens(400, 1))))
    assert [result[:2] for result in rig.engine._storage.collect()] == [(look_up, 0)]
    rig.engine.close()
    rig = Rig(folder, **options)
    assert (rig.stats.prefill_tokens, rig.ask(question(0, 200)).cache.device) == (1, 200)
    rig.engine.close()
