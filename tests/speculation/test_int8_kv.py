"""Drafters keep their KV in int8 too, and draft as well as without it."""

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.speculation.own_heads import save_with_head
from tests.speculation.recording import record_logits, record_plain_logits
from trunkline.speculation.head import EagleHead
from trunkline.speculation.mtp import MultiTokenHead

PROMPT = random_tokens(200, 0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "glm4_moe_lite"])
def test_a_heads_logits(family, folder, drafters, plain_head, tmp_path, monkeypatch):
    plain, head, options = plain_head, EagleHead, drafters["chain"]
    if family != "llama":
        folder, plain, head = tmp_path, save_with_head(family, tmp_path), MultiTokenHead
        options = {"speculate": "mtp", "draft_steps": 3}
    rig = Rig(folder, kv_cache_dtype="int8", **options)
    logits, wanted = record_logits(monkeypatch, head), record_plain_logits(monkeypatch, plain)
    rig.ask(PROMPT[:30], 6)
    assert rig.runner.pools[-1].dtype == torch.int8
    found, wanted = torch.stack(logits), torch.stack(wanted)
    assert ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).median() < 0.05


def test_a_head_does_not_take_a_code_of_zero_for_missing_kv(folder, drafters, monkeypatch):
    rig, stored_rows, store = Rig(folder, kv_cache_dtype="int8", **drafters["chain"]), [], EagleHead.store
    rig.ask(PROMPT, 1)
    rig.runner.pools[-1][..., :-4] = 0

    def counting_store(self, states, inputs):
        stored_rows.append(len(states))
        store(self, states, inputs)

    monkeypatch.setattr(EagleHead, "store", counting_store)
    assert rig.ask(PROMPT, 6).cache.device == len(PROMPT) - 1
    assert 0 < sum(stored_rows) < 20


def test_a_model_that_is_its_own_draft_model_is_always_right(folder, drafters):
    rig = Rig(folder, kv_cache_dtype="int8", **drafters["draft"])
    assert rig.ask(PROMPT, 21).speculation.acceptance_length == 4
    assert rig.runner.pools[-1].dtype == torch.int8
