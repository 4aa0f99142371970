import signal
import socket
import subprocess
import sys
from dataclasses import fields

import pytest
from typer.main import get_command

from tests.server.support import Server, cached, fresh_tokens, read_events, save_tiny_chat_model, wait_until
from tests.tiny import save_tiny_llama
from trunkline.cli import app
from trunkline.server.http.listening import reserve_port
from trunkline.settings import Settings

ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "n": 16, "stream": True}
PATIENT = ["--drain-seconds", 3600]


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def error_of(*arguments):
    result = run("-m", "trunkline", "serve", *arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_every_setting_is_a_flag_with_a_variable():
    variables = {parameter.name: parameter.envvar for parameter in get_command(app).commands["serve"].params}
    variables |= {each.name: each.envvar for each in get_command(app).commands["fleet"].params if each.envvar}
    assert variables == {field.name: f"TRUNKLINE_{field.name.upper()}" for field in fields(Settings)}


def test_the_command_line_loads_nothing_heavy_before_it_must():
    loaded = run("-c", "import sys, trunkline.cli; print(*sys.modules)").stdout.split()
    assert "trunkline.cli.serve" in loaded
    assert not {"torch", "transformers", "fastapi", "numpy"}.intersection(loaded)


def test_a_bad_start_is_one_clear_line(tmp_path):
    assert "not a size" in error_of(tmp_path, "--cache-size", "lots")
    assert "does not exist" in error_of(tmp_path / "nothing", "--port", 0)
    assert "rules.txt" in error_of(tmp_path, "--port", 0, "--pin", tmp_path / "rules.txt")


@pytest.mark.parametrize("other_server", ["serving", "loading"])
def test_a_port_in_use_is_found_before_the_model_is_looked_for(tmp_path, other_server):
    serving = other_server == "serving"
    with (
        socket.create_server(("127.0.0.1", 0))
        if serving
        else reserve_port(Settings(model="", port=0)) as taken
    ):
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in error_of(tmp_path / "nothing", "--port", port)


def test_dummy_weights_serve_token_ids_until_the_engine_dies(tmp_path):
    (save_tiny_llama(tmp_path) / "model.safetensors").unlink()
    with Server(tmp_path, "--load-format", "Dummy", "--cache-tokens", 2048) as server:
        backend = server.http.get("/server_info").json()["backend"]
        assert f"{backend}, float32, with a cache of 2048 tokens" in server.ready_line
        assert server.complete([5], max_tokens=2, logit_bias={"77": 100})["choices"][0]["text"] == "77 77 "
        assert "token ids" in server.complete("text", status=400)["error"]["message"]

        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            server.engine.kill()
            assert "killed by signal 9" in read_events(response.iter_lines())[-1]["error"]["message"]
        assert server.process.wait() == 1
        assert "killed by signal 9" in server.log()


def test_sigint_ends_open_requests_and_saves_the_cache_for_the_next_start(tmp_path):
    model, prompt = save_tiny_chat_model(tmp_path / "model"), fresh_tokens(1000)
    flags = ["--cache-tokens", 4096, "--disk-cache", tmp_path / "cache"]
    with Server(model, *flags) as server:
        server.complete(prompt)
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            server.process.send_signal(signal.SIGINT)
            assert "shutting down" in read_events(response.iter_lines())[-1]["error"]["message"]
        assert server.process.wait() == 0
        assert not server.engine.is_running()

    with Server(model, *flags, "--port", server.http.base_url.port) as server:
        reply = server.complete([*prompt, 4])
        assert cached(reply) == reply["cache"]["disk"] == 1000
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as unfinished:
            unfinished.sendall(b"POST /tokenize HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n{")
            server.http.get("/health")
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait() == 0


def begin_drain(server):
    assert server.http.get("/ready").status_code == 200
    server.process.terminate()
    wait_until(lambda: server.http.get("/ready").status_code == 503)


def test_sigterm_refuses_new_work_finishes_open_requests_and_saves_their_state(tmp_path):
    model = save_tiny_chat_model(tmp_path / "model")
    body = {"prompt": fresh_tokens(300), "max_tokens": 40, "ignore_eos": True, "stream": True}
    with Server(model, "--cache-tokens", 4096, "--disk-cache", tmp_path / "cache", *PATIENT) as server:
        server.engine.suspend()
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            begin_drain(server)
            refused = server.http.post("/v1/messages", json={"padding": "x" * 2**22})
            probes = [server.http.get(path).status_code for path in ("/health", "/metrics")]
            server.engine.resume()
            assert read_events(response.iter_lines())[-1]["usage"]["completion_tokens"] == 40
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert refused.json()["type"] == "error"
        assert probes == [200, 200]
        assert server.process.wait() == 0
    assert list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize("ending", ["deadline", "second signal"])
def test_a_drain_is_cut_short(tmp_path, ending):
    flags = ["--drain-seconds", 0.2] if ending == "deadline" else PATIENT
    with Server(save_tiny_chat_model(tmp_path), "--cache-tokens", 4096, *flags) as server:
        server.engine.suspend()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            if ending == "second signal":
                begin_drain(server)
            server.process.terminate()
            events = read_events(response.iter_lines())
        server.engine.resume()
        assert "shutting down" in events[-1]["error"]["message"]
        assert server.process.wait() == 0


def test_messages_larger_than_the_engines_socket_buffer_pass_both_ways(tmp_path):
    model = save_tiny_llama(tmp_path, max_position_embeddings=2**18)
    with Server(model, "--load-format", "dummy", "--cache-tokens", 2**18) as server:
        body = {"prompt": [5] * 200_000, "stream": True, "return_progress": True}
        with server.http.stream("POST", "/v1/completions", json=body, timeout=30) as reply:
            assert '"total":200000' in next(reply.iter_lines())
        scored = server.complete(fresh_tokens(3000), echo=True, logprobs=20)
        assert len(scored["choices"][0]["logprobs"]["top_logprobs"][2999]) >= 20
