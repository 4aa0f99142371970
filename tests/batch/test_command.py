"""`trunkline batch` as people run it, and as it gets killed."""

import json
import re
import signal

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.batch.support import CHAT, COMPLETIONS, Batch, is_answer, line, read_results
from tests.server.support import Server, save_tiny_chat_model, wait_until

DOCUMENT = "Every line begins with this. " * 8
HELLO = [{"role": "user", "content": "hello"}]
# What differs from one reply to the next, or with what is cached.
_UNSTABLE = re.compile(r"id|created(_at)?|cache|cached_tokens|cache_\w+_tokens")


@pytest.fixture
def model(tmp_path):
    return save_tiny_chat_model(tmp_path / "model")


def poison(model, token):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][token] = float("nan")
    save_file(weights, model / "poisoned")
    (model / "poisoned").replace(model / "model.safetensors")


def stable(value):
    if isinstance(value, dict):
        if "cache_read_input_tokens" in value:  # Anthropic counts cached tokens apart from the others
            value = value | {"input_tokens": value["input_tokens"] + value["cache_read_input_tokens"]}
        return {key: None if _UNSTABLE.fullmatch(key) else stable(each) for key, each in value.items()}
    return list(map(stable, value)) if isinstance(value, list) else value


def test_each_result_is_what_the_server_answers_and_a_second_run_only_tries_the_failures(model, tmp_path):
    poison(model, 319)
    (pin := tmp_path / "manual.txt").write_text(DOCUMENT)
    flags = ["--cache-tokens", 1024, "--served-model-name", "tiny", "--pin", pin]
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": ["yes", "no"]}}}
    good = [
        line("chat", CHAT, messages=HELLO, logprobs=True, top_logprobs=2),
        line("choices", CHAT, messages=HELLO, n=3, temperature=1, seed=5),
        line("schema", CHAT, messages=HELLO, response_format=schema, max_tokens=20),
        line("pinned", CHAT, messages=HELLO, prefix="manual"),
        line("list", prompt=["z\u2028", DOCUMENT, "a"], echo=True),
        line("salted", prompt=DOCUMENT, cache_salt="s"),
        line("uncached", prompt=DOCUMENT, cache_prompt=False),
        line("same", prompt=DOCUMENT),
        line("streamed", prompt=[5, 6, 7], stream=True),
        line("response", "/v1/responses", input="hello", instructions=DOCUMENT),
        line("message", "/v1/messages", messages=HELLO, system=DOCUMENT),
    ]
    failing = [
        line("not finite", prompt=[[8, 9], [8, 319]]),
        line("too long", prompt="x" * 2000),
        line("template", CHAT, messages=[{"role": "user", "content": "refuse me"}]),
        line("no pin", CHAT, messages=HELLO, prefix="other"),
        line("bad message", "/v1/messages", messages=HELLO, temperature="hot"),
    ]
    (tmp_path / "input.jsonl").write_bytes(b"".join([*failing, b"{oops\n", *good]))
    batch, output = Batch(model, tmp_path, *flags), tmp_path / "output.jsonl"
    with Server(model, *flags) as server:
        requests = map(json.loads, good + failing)
        replies = {
            each["custom_id"]: server.http.post(each["url"], json=each["body"] | {"stream": False})
            for each in requests
        }
    assert batch.wait() == 3
    assert batch.counts("lines", "done", "failed", "skipped") == [17, len(good), len(failing) + 1, 0]
    results = {result["custom_id"]: result for result in read_results(output)}
    assert results.pop(None)["error"]["line"] == 6
    assert results["not finite"]["response"]["status_code"] == 500
    assert results.keys() == replies.keys()
    for custom_id, reply in replies.items():
        response = results[custom_id]["response"]
        assert (response["status_code"], stable(response["body"])) == (
            reply.status_code,
            stable(reply.json()),
        )
    pinned, salted = (results[name]["response"]["body"]["usage"] for name in ("pinned", "salted"))
    assert pinned["prompt_tokens_details"]["cached_tokens"] > len(DOCUMENT)
    assert salted["prompt_tokens_details"]["cached_tokens"] == 0

    before, again = output.read_bytes(), Batch(model, tmp_path, *flags)
    assert (again.wait(), sorted(output.read_bytes().splitlines())) == (3, sorted(before.splitlines()))
    assert again.counts("done", "skipped", "computed_tokens") == [0, len(good), 3]


def test_no_line_is_lost_or_doubled_however_a_run_ends(model, tmp_path):
    source, output, ids = tmp_path / "input.jsonl", tmp_path / "output.jsonl", []
    # It sorts last, and keeps each run going for far longer than the test waits.
    endless = line(
        "endless", prompt="~", cache_salt="z", n=128, max_tokens=8000, ignore_eos=True, temperature=1
    )

    def start(more=endless):
        ids[:0] = map(str, range(len(ids), len(ids) + 60))
        source.write_bytes(more + b"".join(line(each, COMPLETIONS, prompt=DOCUMENT + each) for each in ids))
        return Batch(model, tmp_path, "--cache-tokens", 8192)

    def interrupt(stop):
        before = output.read_bytes() if output.exists() else b""
        batch = start()
        try:
            wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > before.count(b"\n"))
            stop(psutil.Process(batch.process.pid))
        finally:
            status = batch.wait()
        assert output.read_bytes().startswith(before[: before.rfind(b"\n") + 1])
        return status, batch.log

    def kill_after_a_rival_is_refused(process):
        rival = Batch(model, tmp_path)
        status = rival.wait()
        process.kill()
        assert (status, "another run is writing" in rival.log) == (1, True)

    assert interrupt(kill_after_a_rival_is_refused)[0] == -signal.SIGKILL
    assert interrupt(psutil.Process.terminate)[0] == 128 + signal.SIGTERM
    status, log = interrupt(lambda process: process.children()[0].kill())
    assert (status, "the engine process was killed by signal 9" in log) == (1, True)
    answered = len(read_results(output))

    last = start(more=b"")
    assert last.wait() == 0
    assert last.counts("done", "skipped") == [len(ids) - answered, answered]
    results = read_results(output)
    assert sorted(result["custom_id"] for result in results) == sorted(ids)
    assert all(map(is_answer, results))

    finished = Batch(tmp_path / "no such model", tmp_path, "--served-model-name", model)
    assert (finished.wait(), finished.counts("skipped")) == (0, [len(ids)])


def test_an_output_that_is_the_input_is_refused_before_the_model_loads(tmp_path):
    (source := tmp_path / "input.jsonl").write_bytes(line("a"))
    (tmp_path / "output.jsonl").symlink_to(source)
    batch = Batch(tmp_path / "no such model", tmp_path)
    assert (batch.wait(), source.read_bytes()) == (1, line("a"))
    assert "--input and --output are the same file" in batch.log
