"""--speculate mtp: drafts from the head that a checkpoint carries."""

import pytest
import torch

from tests.engine.rig import Rig, random_tokens
from tests.gguf_files import TinyGguf
from tests.speculation.own_heads import FAMILIES_WITH_HEADS, save_gguf_with_head, save_with_head
from tests.speculation.recording import record_logits, record_plain_logits
from tests.tiers.shared_rig import Store
from tests.tiny import save_tiny
from trunkline.errors import StartupError
from trunkline.speculation.mtp import MultiTokenHead

MTP = {"speculate": "mtp", "draft_steps": 3}
PROMPT = random_tokens(600, 0)  # more than one chunk


@pytest.mark.parametrize("is_gguf", [False, True], ids=["safetensors", "GGUF"])
@pytest.mark.parametrize("family", FAMILIES_WITH_HEADS)
def test_logits_at_every_depth_of_a_tree(tmp_path, monkeypatch, family, is_gguf):
    path = tmp_path / "model.gguf" if is_gguf else tmp_path
    plain = (save_gguf_with_head if is_gguf else save_with_head)(family, path)
    rig = Rig(path, **MTP, draft_topk=2)
    logits, wanted = record_logits(monkeypatch, MultiTokenHead), record_plain_logits(monkeypatch, plain)
    rig.ask(PROMPT[:30], 6).assert_matches(plain.oracle)
    assert len(logits) >= 6
    torch.testing.assert_close(torch.stack(logits), torch.stack(wanted), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm4_moe_lite"])
def test_acceptance_is_the_same_cold_and_from_every_tier(tmp_path, family):
    folder, store, replies = tmp_path / "model", Store(tmp_path), {}
    save_with_head(family, folder)
    options = MTP | {"dtype": "bfloat16"}

    def ask(rig):
        return rig.ask(PROMPT, 40, boundaries=[590])

    stores = {"disk": {"disk_cache": tmp_path / "cache"}, "shared": {"shared_cache": store.url}}
    rig = Rig(folder, **options, **stores["disk"] | stores["shared"], cache_tokens=4096, host_cache_ratio=4)
    cold = rig.submit(PROMPT, 40, boundaries=[590])
    replies["in_flight"], replies["device"] = ask(rig), ask(rig)
    rig.ask(random_tokens(4095, 1), 0, use_cache=False)
    replies["host"] = ask(rig)
    rig.engine.close()
    for source, storage in stores.items():
        rig = Rig(folder, **options, **storage, cache_tokens=4096)
        replies[source] = ask(rig)
        rig.engine.close()
    store.kill()
    assert 1.1 < cold.speculation.acceptance_length < 4
    for source, reply in replies.items():
        assert getattr(reply.cache, source) >= 589, source
        assert (reply.output, reply.speculation) == (cold.output, cold.speculation), source


def test_kv_stored_without_the_head_is_not_read_with_it_nor_lost(tmp_path):
    save_with_head("glm4_moe_lite", tmp_path / "model")
    found = []
    for options in ({}, MTP, {}, MTP):
        rig = Rig(tmp_path / "model", disk_cache=tmp_path / "cache", **options)
        found.append(rig.ask(PROMPT[:50]).cache.disk)
        rig.engine.close()
    assert found == [0, 0, 49, 49]


def test_a_model_without_a_head_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"is a llama model\. Try --speculate lookup"):
        Rig(save_tiny("llama", tmp_path / "llama", num_hidden_layers=1), **MTP)
    gguf = TinyGguf("qwen3_5", num_hidden_layers=3).save(tmp_path / "model.gguf")
    for path in (save_tiny("qwen3_5", tmp_path / "qwen", num_hidden_layers=3), gguf):
        with pytest.raises(StartupError, match="saved without its multi-token head"):
            Rig(path, **MTP)
