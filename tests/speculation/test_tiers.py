"""A head's rows, and so its drafts, are the same wherever the prompt came from."""

from array import array
from random import Random

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.speculation.conftest import FEW_TOKENS
from tests.speculation.heads import PlainHead
from trunkline.cache.tree import slots_of
from trunkline.records import Namespace
from trunkline.speculation import head_drafter
from trunkline.speculation.head_drafter import HeadDrafter
from trunkline.speculation.sizing import FixedSizer

PROMPT = random_tokens(700, 0)  # more than one chunk
HOW = {"max_tokens": 60, "logit_bias": dict.fromkeys(FEW_TOKENS, 12.0)}


def assert_rows_are_right(rig, reply, plain_head):
    rig.engine._runner.finish_deferred_writes()
    tokens = reply.prompt + reply.output[:-1]
    match = rig.engine.scheduler.cache.tree.match(Namespace(), array("i", tokens))
    slots = torch.from_numpy(slots_of(match.nodes)[: len(tokens)])
    features, rows = (pool[:, slots] for pool in rig.runner.pools[1:])
    expected = plain_head.features(tokens)
    torch.testing.assert_close(features[0], expected, atol=1e-3, rtol=0)
    _, keys, values = plain_head.rows(expected[:-1], tokens[1:])
    torch.testing.assert_close(rows[:, 1:], torch.cat([keys, values]), atol=2e-3, rtol=0)


def from_device(make):
    rig = make()
    rig.ask(PROMPT, 1)
    return rig, rig.ask(PROMPT, **HOW)


def in_flight(make):
    rig = make()
    rig.submit(PROMPT, 1)
    return rig, rig.ask(PROMPT, **HOW)


def from_host(make):
    rig = make(cache_tokens=1024, host_cache_ratio=2)
    rig.ask(PROMPT, 1)
    rig.ask(random_tokens(1020, 1), 1)
    return rig, rig.ask(PROMPT, **HOW)


def from_disk(make):
    rig = make(disk=True)
    rig.ask(PROMPT, 1)
    rig.engine.close()
    rig = make(disk=True)
    return rig, rig.ask(PROMPT, **HOW)


@pytest.fixture(scope="module")
def cold(folder, drafters):
    return {name: Rig(folder, **options).ask(PROMPT, **HOW) for name, options in drafters.items()}


@pytest.mark.parametrize(("drafter", "page_size"), [("chain", 1), ("chain", 64), ("tree", 16), ("draft", 16)])
@pytest.mark.parametrize(
    ("source", "fetch"),
    [("device", from_device), ("in_flight", in_flight), ("host", from_host), ("disk", from_disk)],
)
def test_drafts_are_as_good_as_cold(
    folder, drafters, plain_head, cold, tmp_path, drafter, page_size, source, fetch
):
    def make(disk=False, **options):
        return Rig(
            folder, page_size=page_size, disk_cache=tmp_path if disk else None, **drafters[drafter], **options
        )

    rig, reply = fetch(make)
    assert reply.cache.cached_tokens == len(PROMPT) - 1, "as without speculation"
    assert getattr(reply.cache, source) > len(PROMPT) - 10
    assert (reply.output, reply.speculation) == (cold[drafter].output, cold[drafter].speculation)
    if drafter == "draft":  # it is the model itself, and so always right where there is no bias
        assert rig.ask(PROMPT, 21).speculation.acceptance_length == 4
    else:
        assert reply.speculation.acceptance_length > 1.2
        assert_rows_are_right(rig, reply, plain_head)
    rig.engine.close()


def part_right_after_a_match(rig):
    rig.ask([*PROMPT[:100], 8, *PROMPT[101:150]], **HOW)
    reply = rig.ask([*PROMPT[:100], 9, *PROMPT[101:150]], **HOW)
    assert reply.cache.device == 100
    return reply


@pytest.mark.parametrize("page_size", [1, 64])
def test_prompts_may_part_at_the_very_next_token(folder, drafters, plain_head, page_size):
    rig = Rig(folder, page_size=page_size, **drafters["chain"])
    assert_rows_are_right(rig, part_right_after_a_match(rig), plain_head)


def test_these_checks_notice_a_row_under_the_wrong_key(folder, drafters, plain_head, oracle, monkeypatch):
    """Each row is put in its first token's slot, so that the key lacks its second. The text shows nothing."""
    after_step = HeadDrafter.after_step

    def one_slot_early(self, spans, trace):
        (span,), rows = spans, rig.runner.pools[2]
        after_step(self, spans, trace)
        self.finish_deferred_writes()
        first = max(1, span.start)
        rows[:, span.slots[first - 1 : -1].tolist()] = rows[:, span.slots[first:].tolist()]

    rig = Rig(folder, **drafters["chain"])
    monkeypatch.setattr(HeadDrafter, "after_step", one_slot_early)
    reply = part_right_after_a_match(rig)
    reply.assert_matches(oracle)
    with pytest.raises(AssertionError, match="not close"):
        assert_rows_are_right(rig, reply, plain_head)


def test_a_draft_model_makes_up_the_rows_of_a_reply_that_it_did_not_draft(folder, drafters, monkeypatch):
    rig = Rig(folder, **drafters["draft"])
    with monkeypatch.context() as patch:
        patch.setattr(FixedSizer, "draft", lambda *_: None)
        first = rig.ask(PROMPT[:50], 200)
    sequel = rig.ask(PROMPT[:50] + first.output, 41)
    assert (first.speculation.steps, sequel.cache.device) == (0, 249)
    assert sequel.speculation.acceptance_length == 4


def test_another_head_does_not_read_this_ones_rows_from_disk(folder, drafters, oracle, tmp_path):
    other = str(PlainHead(oracle.model, aux_layers=[1, 2, 3], vocabulary=FEW_TOKENS).save(tmp_path / "head"))
    found = []
    for options in (drafters["chain"], drafters["chain"] | {"draft_model": other}, drafters["tree"]):
        rig = Rig(folder, disk_cache=tmp_path / "cache", **options)
        found.append(rig.ask(PROMPT[:50]).cache.disk)
        rig.engine.close()
    assert found == [0, 0, 49]


@pytest.mark.parametrize("disk", [False, True])
def test_rows_of_undrafted_output_are_right_after_a_hang_up(
    folder, drafters, plain_head, tmp_path, monkeypatch, disk
):
    options = drafters["chain"] | {"disk_cache": tmp_path if disk else None}
    rig = Rig(folder, **options)
    monkeypatch.setattr(FixedSizer, "draft", lambda *_: None)
    first = rig.submit(PROMPT[:50], 100)
    while len(first.output) < 25:
        rig.step()
    rig.hang_up(first)
    rig.finish()
    if disk:
        rig.engine.close()
        rig = Rig(folder, **options)
    sequel = rig.ask(first.prompt + first.output, 1)
    assert sequel.cache.cached_tokens == 74
    assert_rows_are_right(rig, sequel, plain_head)
    rig.engine.close()


@pytest.mark.parametrize("drafter", ["chain", "draft"])
def test_pauses_change_neither_the_answer_nor_later_drafts(folder, drafters, cold, monkeypatch, drafter):
    """Steps without drafts are planned the quick way, and the drafter's KV is left for later."""
    rig, dice = Rig(folder, **drafters[drafter]), Random(0)
    with monkeypatch.context() as patch:
        patch.setattr(FixedSizer, "is_crowded", True)
        patch.setattr(FixedSizer, "wants_drafts_after", lambda *_: dice.random() < 0.3)
        paused = rig.ask(PROMPT, **HOW)
    assert paused.output == cold[drafter].output
    assert 0 < paused.speculation.steps < cold[drafter].speculation.steps
    again = rig.ask(PROMPT, **HOW)
    assert (again.cache.device, again.speculation) == (len(PROMPT) - 1, cold[drafter].speculation)


def test_a_head_makes_up_the_rows_that_a_crowd_left_out_also_after_a_restart(
    folder, drafters, plain_head, tmp_path, monkeypatch
):
    options = drafters["chain"] | {"disk_cache": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(FixedSizer, "is_crowded", True)
        patch.setattr(FixedSizer, "draft", lambda *_: None)
        rig = Rig(folder, **options)
        first = rig.ask(PROMPT, 20)
        with pytest.raises(AssertionError, match="not close"):
            assert_rows_are_right(rig, first, plain_head)
        rig.engine.close()
    monkeypatch.setattr(head_drafter, "_MOST_CATCH_UP_TOKENS", 300)
    rig = Rig(folder, **options)
    sequel = rig.ask(PROMPT + first.output, **HOW)
    assert sequel.cache.disk == len(PROMPT) + 19
    assert sequel.speculation.acceptance_length > 1.2
    assert_rows_are_right(rig, sequel, plain_head)
    rig.engine.close()
