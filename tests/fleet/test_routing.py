import json
import socket
import subprocess
import sys

import anthropic
import openai
import psutil
from typer.testing import CliRunner

from tests.fleet.rig import MODEL, fresh_text, listening, served_by, user
from tests.server.actor import ARGUMENTS, LINE
from tests.server.support import cached, wait_until
from tests.text.families import TOOLS
from trunkline.cli.bench import app as bench_app

LABEL = {"x-smg-routing-tokens": "4711"}
MARK = {"cache_control": {"type": "ephemeral"}}


def test_the_command_opens_only_the_routers_the_replicas_and_the_stores_ports_on_loopback(fleet):
    processes = [psutil.Process(fleet.process.pid), *fleet.children]
    assert len(fleet.replicas) == 2
    assert len([address for process in processes for address in listening(process)]) == 4
    connections = [each for process in processes for each in process.net_connections()]
    assert {end.ip for each in connections for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
    assert fleet.http.get("/readiness").status_code == 200


def test_a_bad_start_is_one_clear_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, cause in (
            (["fleet", "--port", port, tmp_path], f"127.0.0.1:{port}"),
            (["fleet", "--cache-size", "x", tmp_path], "not a size"),
            (["route", "localhost:8001"], "http://HOST:PORT"),
        ):
            command = [sys.executable, "-m", "trunkline", *arguments]
            result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
            (line,) = result.stderr.splitlines()
            assert (result.returncode, cause in line) == (1, True)


def test_conversations_spread_out_and_each_stays_on_its_replica(fleet):
    homes = set()
    for _ in range(20):
        first = [user(fresh_text())]
        one, two = (
            fleet.send("/v1/chat/completions", messages=messages, max_tokens=1)
            for messages in (first, [*first, {"role": "assistant", "content": "Yes."}, user("And?")])
        )
        assert served_by(one) == served_by(two)
        assert two.json()["cache"]["device"] > 400
        homes.add(served_by(one))
    assert homes == set(fleet.replicas)


def test_tenants_and_salts_stay_apart_through_the_router_and_the_store(fleet):
    prompt = fresh_text()
    home = served_by(fleet.send("/v1/completions", prompt=prompt, max_tokens=1))
    (other,) = set(fleet.replicas) - {home}
    explain = {"at": other, "prompt": prompt}
    wait_until(lambda: fleet.post("/v1/cache/explain", **explain)["cache"]["shared"] >= 384)

    assert fleet.complete(prompt, at=other)["cache"]["shared"] >= 384
    assert cached(fleet.complete(prompt, at=other, key="key-b")) < 8  # a first few tokens may be its own

    prompt = fresh_text()
    fleet.complete(prompt)
    assert cached(fleet.complete(prompt)) >= 400
    assert cached(fleet.complete(prompt, key="key-b")) < 8
    assert cached(fleet.complete(prompt, cache_salt="pepper")) == 0
    assert cached(fleet.complete(prompt, cache_salt="pepper", key="key-b")) == 0
    assert fleet.send("/v1/completions", prompt=prompt, key="wrong").status_code == 401


def test_a_named_pin_made_or_removed_on_a_replicas_own_port_follows_on_the_other(fleet):
    one, other = fleet.replicas
    prompt = fresh_text()
    tokens = fleet.post("/v1/prefixes", at=one, name="manual", prompt=prompt)["tokens"]
    wait_until(lambda: fleet.pins(other) == {"manual": tokens})
    wait_until(lambda: fleet.complete(prompt + "?", at=other)["cache"]["pinned_tokens"] == tokens)
    assert fleet.pins(other, "key-b") == {}
    assert fleet.http.delete(f"{other}/v1/prefixes/manual").status_code == 200
    wait_until(lambda: fleet.pins(one) == {})


def test_a_pin_and_its_deletion_have_reached_every_replica_when_they_are_answered(fleet):
    for _ in range(3):  # a new pin, and then others in its place
        prompt = fresh_text()
        tokens = fleet.post("/v1/prefixes", name="a/b c", prompt=prompt)["tokens"]
        for url in fleet.replicas:
            reply = fleet.post("/v1/cache/explain", at=url, prompt=prompt + "?")
            assert reply["cache"]["pinned_tokens"] == reply["cache"]["device"] == tokens
    assert fleet.pins(key="key-b") == {}
    deleted = fleet.http.delete("/v1/prefixes/a%2Fb%20c")
    assert [fleet.pins(url) for url in fleet.replicas] == [{}, {}]
    assert (deleted.json()["name"], deleted.json()["deleted"]) == ("a/b c", True)


def test_a_flush_has_emptied_every_replica_when_it_is_answered_and_erases_nothing_later(fleet):
    fleet.http.delete("/v1/prefixes")
    prompts = {url: fresh_text() for url in fleet.replicas}
    for url, prompt in prompts.items():
        fleet.complete(prompt, at=url)
        fleet.complete(prompt, at=url, key="key-b")
    fleet.post("/flush_cache")
    for url in fleet.replicas:
        found = [fleet.post("/v1/cache/explain", at=url, prompt=each) for each in prompts.values()]
        assert [each["cached_tokens"] for each in found] == [0, 0]
    for url, prompt in prompts.items():
        fleet.complete(prompt, at=url)
    for url, prompt in prompts.items():
        assert fleet.post("/fleet/catch_up", at=url)["exchanged"]  # any word of that flush is in by now
        assert fleet.complete(prompt, at=url)["cache"]["device"] >= 399
        assert fleet.complete(prompt, at=url, key="key-b")["cache"]["device"] >= 399


def test_an_explanation_comes_from_the_replica_that_then_takes_the_request(fleet):
    documents = [fresh_text() for _ in range(4)]
    for question, least in (("", 0), ("Why?", 400)):
        for document in documents:
            body = {"messages": [user(document + question)], "max_tokens": 1, "cache_salt": document}
            explained, real = (
                fleet.send(path, **body) for path in ("/v1/cache/explain", "/v1/chat/completions")
            )
            assert served_by(explained) == served_by(real)
            assert explained.json()["cached_tokens"] == cached(real.json()) >= least


def test_metrics_and_the_dashboard_cover_every_replica(fleet):
    fleet.post("/flush_cache", key="key-b")
    before = fleet.metric("prompt_tokens_total")
    replies = [
        fleet.complete(text * 100, at=url, key="key-b")
        for text, url in zip("xy", fleet.replicas, strict=True)
    ]
    assert fleet.metric("prompt_tokens_total") - before == sum(r["usage"]["prompt_tokens"] for r in replies)
    assert fleet.metric("cache_capacity_tokens", tier="device") == 2 * 16384

    activity = fleet.post("/dashboard/activity", key="key-b")
    assert [entry["quote"][0] for entry in activity["recent"]] == ["y", "x"]
    assert len({entry["number"] for entry in activity["recent"]}) == 2
    blocks = fleet.post("/dashboard/tree", key="key-b")["blocks"]
    for letter in "xy":
        block = next(block for block in blocks if block["quote"].startswith(letter))
        prefix = {"digest": block["digest"], "length": block["end"]}
        assert fleet.post("/dashboard/tree", key="key-b", selected=prefix)["selected"] is not None
        fleet.post("/dashboard/pin", key="key-b", prefix=prefix, name=letter)
        assert [fleet.pins(url, "key-b")[letter] for url in fleet.replicas] == [block["end"]] * 2
    assert fleet.http.delete("/v1/prefixes", headers={"Authorization": "Bearer key-b"}).is_success


def test_a_routing_label_keeps_unlike_prompts_on_one_replica(fleet):
    replies = [
        fleet.send("/v1/completions", prompt=fresh_text(), max_tokens=1, headers=LABEL) for _ in range(4)
    ]
    assert len(set(map(served_by, replies))) == 1


def test_the_official_clients_call_tools_through_the_router(fleet):
    functions = [tool["function"] for tool in TOOLS]
    names = [function["name"] for function in functions][:2]
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="key-a", max_retries=0) as client:
        with client.chat.completions.stream(model=MODEL, messages=[user("Hi")], tools=TOOLS) as stream:
            message = stream.get_final_completion().choices[0].message
        assert (message.content, *(call.function.arguments for call in message.tool_calls)) == (
            LINE,
            *ARGUMENTS,
        )
        tools = [{"type": "function", **function} for function in functions]
        output = client.responses.create(model=MODEL, input="Hi", tools=tools).output
        assert [item.name for item in output if item.type == "function_call"] == names

    with anthropic.Anthropic(base_url=fleet.url, api_key="key-a", max_retries=0) as client:
        tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
        messages = [user([{"type": "text", "text": fresh_text(), **MARK}])]
        with client.messages.stream(model=MODEL, messages=messages, tools=tools, max_tokens=64) as stream:
            reply = stream.get_final_message()
        assert [block.name for block in reply.content if block.type == "tool_use"] == names
        assert reply.usage.cache_creation_input_tokens > 400


def test_the_multi_turn_benchmark_runs_through_the_router(fleet):
    sizes = "--clients 4 --rounds 3 --turn-tokens 40 --vocab-size 200 --rate 0 --seed 1"
    arguments = f"multiturn --url {fleet.url} --api-key key-a --model {MODEL} {sizes} --json".split()
    report = json.loads(CliRunner().invoke(bench_app, arguments, catch_exceptions=False).stdout)
    figures = report["servers"][0]["figures"]
    assert figures["hit_rate"]["median"] >= figures["ideal_hit_rate"]["median"] > 0.4


def test_a_streamed_pin_can_be_named_on_every_replica_and_its_questions_stay_on_one(fleet):
    messages = [{"role": "system", "content": fresh_text(2000)}]
    *steps, last = fleet.stream("/v1/prefixes", name="manual", messages=messages)
    assert steps[-1]["prompt_progress"]["processed"] == last["tokens"]
    assert fleet.http.get("/v1/prefixes/manual").json()["messages"] == messages
    assert "prefix:manual" in fleet.http.get("/v1/models").text
    question = {"model": "prefix:manual", "max_tokens": 1}
    for url in fleet.replicas:
        reply = fleet.post("/v1/chat/completions", at=url, messages=[user("?")], **question)
        assert reply["cache"]["device"] >= last["tokens"]
    asked = [fleet.send("/v1/chat/completions", messages=[user(fresh_text())], **question) for _ in range(4)]
    assert len(set(map(served_by, asked))) == 1
    fleet.http.delete("/v1/prefixes/manual")
    assert fleet.send("/v1/chat/completions", messages=[user("?")], **question).status_code == 404
