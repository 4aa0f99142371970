"""The disk tier under a real engine: where each hit came from, and that the answer is transformers'."""

import json
import os
import random
import resource
import shutil
import sqlite3
from array import array
from contextlib import closing

import pytest

from tests.server.support import Server, save_tiny_chat_model, wait_until
from tests.tiers.disk_rig import SEGMENT
from tests.tiny import VOCAB_SIZE, Oracle, save_tiny_llama
from trunkline import LLM, StartupError

FLAGS = {"device": "cpu", "threads": 1, "dtype": "float32", "cache_tokens": 2048}
PAYLOADS = "*/*.safetensors"
LENGTH = 3 * SEGMENT + 40
QUESTION = [4, 5, 6]  # no document has these ids


def document(number, length=LENGTH):
    return [10 + number, *random.Random(number).choices(range(10, VOCAB_SIZE), k=length - 1)]


def files_with(cache, tokens, pattern="*/*"):
    return [path for path in cache.glob(pattern) if array("i", tokens).tobytes() in path.read_bytes()]


def second_payload(cache, number):
    [path] = files_with(cache, document(number)[SEGMENT : SEGMENT + 8], PAYLOADS)
    return path


def from_disk(llm, oracle, prefix):
    """Asks about `prefix`, checks the answer, and returns the tokens that the disk gave."""
    reply = llm.generate(prefix + QUESTION, max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
    expected = oracle.scores(prefix + QUESTION, reply.token_ids)
    assert [score.logprob for score in reply.logprobs] == pytest.approx(expected, abs=1e-3)
    return reply.cache.disk


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


@pytest.fixture(scope="module")
def first_run(model, tmp_path_factory):
    """Documents 1 to 6 were asked about, and the first 180 tokens of document 0 pinned."""
    cache = tmp_path_factory.mktemp("cache")
    with LLM(model, disk_cache=cache, **FLAGS | {"cache_tokens": 4096}) as llm:
        llm.pin("manual", document(0)[:180])
        llm.generate([document(number) for number in range(7)], max_tokens=1)
    return cache


@pytest.fixture
def cache(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "cache")


def test_state_and_pins_return_after_a_restart_until_they_are_flushed(model, oracle, cache, tmp_path):
    with LLM(shutil.copytree(model, tmp_path / "renamed"), disk_cache=cache, **FLAGS) as llm:
        assert llm.pins() == {"manual": 180}
        assert from_disk(llm, oracle, document(0)) == LENGTH - 180  # the pin is on the device already
        assert from_disk(llm, oracle, document(1)[:201]) == 201
        assert from_disk(llm, oracle, document(1)) == LENGTH - 201
        assert llm.generate(document(2), max_tokens=1, cache_salt="other").cached_tokens == 0
        with pytest.raises(StartupError, match="another Trunkline is using the disk cache"):
            LLM(model, disk_cache=cache, **FLAGS)

        llm.flush()
        assert files_with(cache, document(0)[172:180])
        assert not files_with(cache, document(0)[180:188])
        assert from_disk(llm, oracle, document(3)) == 0
        llm.unpin("manual")
        llm.flush()
        assert not any(files_with(cache, document(number)[:8]) for number in range(7))


def test_damaged_payloads_are_misses_and_are_saved_again(model, oracle, cache, capfd):
    flipped, truncated, deleted, swapped, sound = (second_payload(cache, number) for number in range(1, 6))
    content = bytearray(flipped.read_bytes())
    content[-1] ^= 0x40
    flipped.write_bytes(content)
    os.truncate(truncated, 5000)
    deleted.unlink()
    shutil.copyfile(sound, swapped)
    with LLM(model, disk_cache=cache, **FLAGS | {"cache_tokens": 4096}) as llm:
        assert [from_disk(llm, oracle, document(n)) for n in range(1, 6)] == [SEGMENT] * 4 + [LENGTH]
    with LLM(model, disk_cache=cache, **FLAGS) as llm:
        assert [from_disk(llm, oracle, document(n)[:-1]) for n in range(1, 6)] == [LENGTH - 1] * 5
    log = capfd.readouterr().err
    assert "missing or truncated" in log
    assert "checksum" in log


@pytest.mark.parametrize("change", ["weights", "dtype"])
def test_other_weights_or_another_dtype_miss_and_spare_the_pins(model, cache, tmp_path, capfd, change):
    model = shutil.copytree(model, tmp_path / "model")
    if change == "weights":
        save_tiny_llama(model, seed=1)
    with LLM(model, disk_cache=cache, **FLAGS | ({"dtype": "bfloat16"} if change == "dtype" else {})) as llm:
        assert llm.pins() == {}
        if change == "dtype":
            assert llm.generate(document(1), max_tokens=1).cached_tokens == 0
        else:
            assert from_disk(llm, Oracle(model), document(1)) == 0
        llm.flush()
        llm.unpin_all()
    assert "other weights or another dtype" in capfd.readouterr().err
    assert files_with(cache, document(0)[172:180], PAYLOADS)
    assert not files_with(cache, document(0)[180:188])


def test_an_unusable_folder_serves_and_later_takes_what_the_device_evicts(model, oracle, tmp_path, capfd):
    (tmp_path / "cache").touch()
    with LLM(model, disk_cache=tmp_path / "cache", **FLAGS | {"cache_tokens": 512}) as llm:
        assert from_disk(llm, oracle, document(1)) == 0
        assert "cannot use the folder" in capfd.readouterr().err
        (tmp_path / "cache").unlink()
        llm.generate(document(2), max_tokens=1)
        wait_until(lambda: files_with(tmp_path / "cache", document(2)[-8:], PAYLOADS))
        llm.generate(document(3, 511), max_tokens=1)
        assert from_disk(llm, oracle, document(2)) >= LENGTH - 1


def test_a_kill_while_saving_loses_only_what_was_unwritten(model, oracle, tmp_path):
    cache, long_document = tmp_path / "cache", document(1, 15 * SEGMENT)
    with Server(model, "--disk-cache", cache, "--cache-tokens", 4096) as server:
        server.post("/v1/prefixes", name="manual", prompt=document(0)[:100])
        server.complete(long_document)
        wait_until(lambda: len(list(cache.glob(PAYLOADS))) >= 4)
        server.engine.kill()
        server.process.kill()
    with LLM(model, disk_cache=cache, **FLAGS | {"cache_tokens": 4096}) as llm:
        assert llm.pins() == {"manual": 100}
        assert from_disk(llm, oracle, long_document) >= 2 * SEGMENT


def test_a_server_beside_a_database_browser_explains_an_edit_and_refuses_pins_on_a_full_disk(model, cache):
    def stored_names():
        with closing(sqlite3.connect(next(cache.glob("*/index.sqlite")))) as index:
            return [
                json.loads(description)[1] for (description,) in index.execute("SELECT description FROM pins")
            ]

    with closing(sqlite3.connect(next(cache.glob("*/index.sqlite")))) as browser:
        browser.execute("SELECT * FROM segments").fetchall()
        with Server(model, "--disk-cache", cache, "--cache-tokens", 4096) as server:
            edited = document(1)[:200] + QUESTION + document(1)[203:]
            foreseen = server.post("/v1/cache/explain", prompt=edited)["cache"]
            assert server.complete(edited)["cache"] == foreseen
            assert (foreseen["disk"], foreseen["miss"]["at_token"]) == (200, 200)
            assert foreseen["miss"]["reason"] == "diverged"
            assert " was " in foreseen["miss"]["detail"]

            server.post("/v1/prefixes", name="kept", prompt=document(2)[:50])
            listed = server.http.get("/v1/prefixes").json()
            server.engine.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            for name in ("new", "manual"):
                refusal = server.post("/v1/prefixes", name=name, prompt=document(3)[:50], status=503)
                assert "the disk cache cannot be written" in refusal["error"]["message"]
            paths = ("/v1/prefixes/manual", "/v1/prefixes", "/v1/prefixes/absent")
            assert [server.http.delete(path).status_code for path in paths] == [503, 503, 404]
            assert server.http.get("/v1/prefixes").json() == listed
            server.engine.kill()
            server.process.kill()
    assert stored_names() == ["manual", "kept"]
