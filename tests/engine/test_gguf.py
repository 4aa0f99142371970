"""The cache and speculation over a GGUF model, whose answers stay those of transformers."""

import shutil

import pytest

from tests.engine.rig import Rig, random_tokens
from tests.gguf_files import TinyGguf
from tests.server.support import Server, cached
from tests.speculation.heads import PlainHead
from tests.text.vocabulary import BOS, TURN, save_byte_tokenizer
from trunkline import LLM

DOCUMENT = random_tokens(200, 0)
QUESTION = [*DOCUMENT, 1, *random_tokens(5, 1)]
TYPES = ("Q4_0", "Q8_0", "Q5_1")


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def model(request, tmp_path_factory):
    file = TinyGguf(request.param, TYPES)
    return file.save(tmp_path_factory.mktemp("model") / "model.gguf"), file.oracle


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    file = TinyGguf("llama", TYPES, num_hidden_layers=6)
    return file.save(tmp_path_factory.mktemp("llama") / "model.gguf"), file.oracle


def test_hits_from_the_device_and_the_host(model):
    path, oracle = model
    checkpoint = Rig(path).info.checkpoint_tokens
    assert bool(checkpoint) == (oracle.model.config.model_type != "llama")
    size = 2 * checkpoint + 300
    rig = Rig(path, cache_tokens=size, host_cache_ratio=8)
    rig.ask(DOCUMENT, 0, boundaries=[200])
    from_device = rig.ask([*DOCUMENT, 2, 7])
    rig.ask(random_tokens(size - 1, 1), 0, use_cache=False)
    from_host = rig.ask(QUESTION)
    assert from_device.cache.device == from_host.cache.cached_tokens == 200
    assert from_host.cache.host >= 199
    from_device.assert_matches(oracle)
    from_host.assert_matches(oracle)


def test_a_hit_from_disk_after_a_restart_under_another_name(model, tmp_path):
    path, oracle = model
    rig = Rig(path, disk_cache=tmp_path / "cache")
    rig.ask(DOCUMENT, 0, boundaries=[200])
    rig.engine.close()
    rig = Rig(shutil.copy(path, tmp_path / "blob"), disk_cache=tmp_path / "cache")
    reply = rig.ask(QUESTION)
    rig.engine.close()
    assert reply.cache.disk == 200
    reply.assert_matches(oracle)


def test_a_draft_model_in_either_format_beside_a_model_in_either(llama, tmp_path):
    path, oracle = llama
    oracle.model.save_pretrained(tmp_path)
    for target, draft in [(path, path), (path, tmp_path), (tmp_path, path)]:
        rig = Rig(target, speculate="draft", draft_model=str(draft), draft_steps=3)
        reply = rig.ask(DOCUMENT[:30], 13)
        assert reply.speculation.acceptance_length == 4  # the same model, so every draft is right
        reply.assert_matches(oracle)


def test_an_eagle_head_beside_a_gguf_model(llama, tmp_path):
    path, oracle = llama
    PlainHead(oracle.model).save(tmp_path)
    reply = Rig(path, speculate="eagle3", draft_model=str(tmp_path), draft_steps=2).ask(DOCUMENT[:30], 8)
    assert reply.speculation.steps > 0
    reply.assert_matches(oracle)


def test_dummy_weights_take_only_the_shape_from_the_file(llama):
    path, oracle = llama
    reply = Rig(path, load_format="dummy").ask(DOCUMENT[:30])
    assert len(reply.output) == 4
    assert reply.logprobs() != pytest.approx(oracle.scores(reply.prompt, reply.output), abs=0.1)


def test_the_server_chats_with_the_files_template_and_keeps_a_pin(llama, tmp_path):
    path, oracle = llama
    (tmp_path / "manual.txt").write_text("hi " * 40)
    messages = [{"role": "system", "content": "hi " * 40}, {"role": "user", "content": "Why?"}]
    text = f"<s><|turn|>system\n{'hi ' * 40}</s>\n<|turn|>user\nWhy?</s>\n<|turn|>assistant\n"
    prompt = save_byte_tokenizer(tmp_path, merges=[("h", "i")]).encode(text, add_special_tokens=False).ids
    assert prompt[:2] == [BOS, TURN]
    with Server(path, "--pin", tmp_path / "manual.txt", "--cache-tokens", 2048) as server:
        assert server.http.post("/flush_cache").status_code == 200
        reply = server.chat(messages, logprobs=True)
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == (str(path), len(prompt))
    assert cached(reply) > 80
    (first,) = reply["choices"][0]["logprobs"]["content"]
    assert first["logprob"] == pytest.approx(oracle.logprobs(prompt)[-1].max().item(), abs=1e-3)


def test_the_library_uses_another_tokenizer_for_prompts_and_grammars(tmp_path):
    path = TinyGguf(num_hidden_layers=2).save(tmp_path / "model.gguf", {"tokenizer.ggml.pre": "new"})
    tokenizer = save_byte_tokenizer(tmp_path)
    with LLM(path, tokenizer=tmp_path, device="cpu", threads=1, cache_tokens=512) as llm:
        reply = llm.generate(
            "hi",
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"type": "boolean"}},
            },
        )
    assert reply.prompt_token_ids == tokenizer.encode("hi").ids
    assert reply.text.strip() in ("true", "false")
