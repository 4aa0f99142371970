import socket
import subprocess
import sys

import pytest

from trunkline.bench.client import BenchError, Server
from trunkline.bench.prompts import TokenPrompt


@pytest.mark.parametrize("spelling", ["http://{}", "{}", "http://{}/v1/"])
def test_a_url_may_be_spelled_as_people_do(start_mock, spelling):
    with Server(spelling.format(start_mock().url.removeprefix("http://"))) as server:
        assert server.model == "mock"
        assert server.complete(TokenPrompt.of([5, 6]), 2).token_ids == [11, 12]


def test_a_dead_url_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(BenchError, match=f"cannot reach {url}"):
            Server(url)


def test_keys_and_models_go_to_their_own_servers(start_mock, bench):
    first, second = start_mock(key="one"), start_mock(key="two")
    with pytest.raises(BenchError, match=r"answered 401: wrong key \(see --api-key\)"):
        bench("cold --lengths 9 --api-key one", first.url, second.url)
    bench("cold --lengths 9 --api-key one --api-key two --model named", first.url, second.url)
    assert first.requests[-1]["model"] == second.requests[-1]["model"] == "named"


SHORT = {"prompt_tokens": 2, "completion_tokens": 1}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda chunks: [chunks[0], {"error": {"message": "out of memory"}}], "failed a request: out of mem"),
        (lambda chunks: chunks[:-1], "without usage"),
        (lambda chunks: [], "without any tokens"),
        (lambda chunks: ["words"], "did not send an OpenAI completion stream"),
        (lambda chunks: [chunks[0], {"usage": SHORT}], "stopped after 1 of 3 tokens"),
        (lambda chunks: 1 / 0, "lost the connection"),
    ],
)
def test_a_reply_that_would_spoil_the_figures_is_an_error(start_mock, edit, message):
    mock = start_mock()
    mock.edit_chunks = edit
    with Server(mock.url) as server, pytest.raises(BenchError, match=message):
        server.complete(TokenPrompt.of([5, 6]), 3)


@pytest.mark.parametrize(
    ("command", "urls", "flag"),
    [
        ("cold --lengths 5,x", 1, "--lengths"),
        ("cold --lengths 0", 1, "--lengths"),
        ("cold --model a --model b", 1, "--model"),
        ("multiturn --clients 0", 1, "--clients"),
        ("multiturn --rate nan", 1, "--rate"),
        ("pinned", 3, "--url"),
    ],
)
def test_bad_flags_are_named(start_mock, bench, command, urls, flag):
    result = bench(command, *[start_mock().url] * urls)
    assert result.exit_code == 2
    assert flag in result.stderr


def test_the_load_generators_import_no_server_and_no_model():
    modules = ", ".join(f"trunkline.bench.{name}" for name in ["cold", "knowledge_base", "pinned", "rounds"])
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"pydantic", "fastapi", "torch", "matplotlib"} & set(imported.split())
