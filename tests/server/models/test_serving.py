"""A real server with several models. Every swap starts an engine, so each test follows one long story."""

import shutil
import signal
from array import array
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.mock_hub import MockHub
from tests.server.support import Server, cached, fresh_tokens, wait_until
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import Oracle, save_tiny

MANUAL = [{"role": "system", "content": "The valve opens at 3 bar. " * 12}]
QUESTION = [{"role": "user", "content": "When?"}]


@pytest.fixture(scope="module")
def hybrid_model(tmp_path_factory):
    folder = save_tiny("qwen3_5", tmp_path_factory.mktemp("hybrid"), seed=1, num_hidden_layers=3)
    save_byte_tokenizer(folder)
    return folder


def serving(first, *flags, **options):
    return Server(first, "--served-model-name", "first", "--cache-tokens", 4096, *flags, **options)


def loaded(server):
    return [model["id"] for model in server.http.get("/v1/models").json()["data"] if model["loaded"]]


def pins(server, model):
    return [pin["name"] for pin in server.http.get("/v1/prefixes", params={"model": model}).json()["data"]]


def engines(server):
    return psutil.Process(server.process.pid).children()


def answer_of(server, model, folder, prompt):
    """Checks it against transformers."""
    reply = server.complete(prompt, model=model, logprobs=0, return_token_ids=True)
    (choice,), expected = reply["choices"], Oracle(folder).logprobs(prompt)[-1]
    assert choice["token_ids"] == [expected.argmax()]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected.max().item()], abs=1e-3)
    return reply


def is_on_disk(folder, tokens):
    ids = array("i", tokens[:16]).tobytes()
    return any(ids in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_with_a_disk_tier_a_swapped_out_model_keeps_its_cache_and_pins_until_they_are_erased(
    chat_model, hybrid_model, tmp_path
):
    (flagged := tmp_path / "flagged.txt").write_text("From the command line.")
    disk, prompt, secret = tmp_path / "disk", fresh_tokens(300), fresh_tokens(40)
    flags = ["--extra-model", f"Other/1={hybrid_model}", "--max-loaded-models", 1, "--disk-cache", disk]
    with serving(chat_model, *flags, "--pin", flagged) as server:
        flagged.unlink()
        cold = answer_of(server, "any other name", chat_model, prompt)
        assert (cold["model"], cached(cold)) == ("first", 0)
        server.post("/v1/prefixes", name="manual", messages=MANUAL)

        other = answer_of(server, "other/1", hybrid_model, prompt)
        assert (other["model"], cached(other)) == ("Other/1", 0)
        assert (loaded(server), len(engines(server))) == (["Other/1"], 1)
        server.post("/v1/chat/completions", model="Other/1", prefix="manual", messages=QUESTION, status=404)
        assert (
            server.post("/v1/prefixes", model="Other/1", name="secret", prompt=secret)["model"] == "Other/1"
        )
        assert pins(server, "first") == ["flagged", "manual"]
        assert server.post("/dashboard/activity")["backend"] == "not loaded"
        assert server.post("/dashboard/tree")["blocks"] == []
        assert server.http.get("/server_info").json()["served_model_name"] == "first"
        assert loaded(server) == ["Other/1"]

        computed = server.metric("prefill_tokens_total")
        warm = answer_of(server, "first", chat_model, prompt)
        assert (warm["cache"]["disk"], warm["choices"]) == (299, cold["choices"])
        assert server.chat(QUESTION, model="prefix:manual")["cache"]["pinned_tokens"] > 312
        assert server.chat(QUESTION, prefix="flagged")["cache"]["pinned_tokens"] > 22
        assert computed < server.metric("prefill_tokens_total") < computed + 100
        assert server.metric("model_loads_total", model="first") == 2

        warm = answer_of(server, "Other/1", hybrid_model, prompt)
        assert (warm["cache"]["disk"], warm["choices"]) == (299, other["choices"])
        assert pins(server, "Other/1") == ["secret"]

        # The first model's folder has no engine now.
        assert is_on_disk(disk / "trunkline-v1", prompt)
        server.post("/flush_cache")
        assert (is_on_disk(disk, prompt), is_on_disk(disk, secret)) == (False, True)
        assert server.http.delete("/v1/prefixes/flagged?all_models=true").status_code == 200
        assert server.http.delete("/v1/prefixes?model=typo").status_code == 404
        assert pins(server, "first") == ["manual"]

    with serving(chat_model, "--disk-cache", disk) as server:  # which has never heard of the other model
        assert server.chat(QUESTION, prefix="manual")["cache"]["pinned_tokens"] > 312
        assert server.http.delete("/v1/prefixes/secret?all_models=true").status_code == 200
        server.post("/flush_cache")
        assert not is_on_disk(disk, secret)
        assert pins(server, "first") == ["manual"]


def test_a_model_that_cannot_load_or_dies_fails_only_its_own_requests(chat_model, hybrid_model, tmp_path):
    broken = shutil.copytree(chat_model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    extras = {"missing": tmp_path / "missing", "broken": broken, "other": "org/other"}
    flags = [f"--extra-model={name}={model}" for name, model in extras.items()]
    prompt = fresh_tokens(40)
    with MockHub() as hub:
        hub.repositories["org/other"] = hybrid_model
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        with serving(chat_model, *flags, env=env) as server, ThreadPoolExecutor(4) as threads:
            server.post("/v1/prefixes", name="manual", messages=MANUAL)
            wait_until(lambda: "the model 'missing' could not be loaded" in server.log())
            wait_until(lambda: server.post("/dashboard/activity")["models"] == ["first", "broken", "other"])
            assert (hub.weights_sent(), loaded(server)) == ([], ["first", "prefix:manual"])
            failures = [
                threads.submit(server.post, "/v1/completions", model=name, prompt="a", status=500)
                for name in ("missing", "broken")
            ]
            # By its MODEL too. Both wait for one load.
            others = [threads.submit(server.complete, prompt, model=name) for name in ("other", "org/other")]
            answer_of(server, "first", chat_model, prompt)
            assert "does not exist" in failures[0].result()["error"]["message"]
            assert "model.safetensors" in failures[1].result()["error"]["message"]
            assert [reply.result()["model"] for reply in others] == ["other", "other"]
            assert server.metric("model_loads_total", model="other") == 1
            assert server.metric("cache_capacity_tokens", tier="device") == 2 * 4096
            assert (loaded(server), len(engines(server))) == (["first", "other", "prefix:manual"], 2)

            server.post("/flush_cache")
            assert cached(answer_of(server, "other", hybrid_model, prompt)) == 0

            server.engine.kill()
            wait_until(lambda: loaded(server) == ["other"])
            assert server.http.get("/health").status_code == 200
            assert cached(server.complete(prompt, model="other")) == 39
            # No tier had the pin.
            assert server.chat(QUESTION, prefix="manual")["cache"]["pinned_tokens"] > 312
            assert server.http.get("/v1/prefixes/manual").json()["messages"] == MANUAL


def test_a_stream_outlasts_a_swap_and_a_stop_ends_a_load(chat_model, hybrid_model):
    flags = ["--extra-model", f"other={hybrid_model}", "--max-loaded-models", 1, "--max-queue", 1]
    with serving(chat_model, *flags) as server, ThreadPoolExecutor(2) as threads:
        long = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
        server.engine.suspend()
        with server.http.stream("POST", "/v1/completions", json=long) as stream:
            body = {"model": "other", "prompt": "a"}
            asked = [threads.submit(server.http.post, "/v1/completions", json=body) for _ in range(2)]
            wait_until(lambda: any(each.done() for each in asked))
            server.engine.resume()
            assert '"completion_tokens":200' in stream.read().decode()
        wait_until(lambda: [engine for engine in engines(server) if engine != server.engine])
        (loading,) = engines(server)
        loading.suspend()
        server.process.send_signal(signal.SIGINT)
        assert sorted(each.result().status_code for each in asked) == [429, 503]
        assert server.process.wait(60) == 0
        wait_until(lambda: not loading.is_running() or loading.status() == psutil.STATUS_ZOMBIE)
