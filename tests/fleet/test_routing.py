import json
import random
import socket
import string
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest
from typer.testing import CliRunner

from tests.fleet.rig import MODEL, Fleet, listening, served_by
from tests.server.actor import ARGUMENTS, LINE, save_actor
from tests.server.support import cached, read_events, wait_until
from tests.text.families import TOOLS
from trunkline.cli import bench
from trunkline.fleet import ROUTER_FLAGS

VERBATIM = {"x-smg-routing-tokens": "4711"}
MARK = {"cache_control": {"type": "ephemeral"}}
_random = random.Random(0)


def fresh_text(length=400):
    return "".join(_random.choices(string.digits, k=length))


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(save_actor(tmp_path_factory.mktemp("actor"))) as fleet:
        yield fleet


def test_the_command_starts_a_store_two_replicas_and_a_router_on_loopback_only(fleet):
    assert len(fleet.replicas) == 2
    addresses = [address for child in fleet.children for address in listening(child)]
    assert len(addresses) == 5  # the router has a second, for its metrics
    connections = [each for child in fleet.children for each in child.net_connections()]
    assert {end.ip for each in connections for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
    assert fleet.http.get(f"{fleet.url}/workers").status_code == 401


def test_the_manual_gives_the_routers_flags():
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    assert " ".join(ROUTER_FLAGS.split()) in " ".join(manual.replace("\\\n", "").split())


def test_a_bad_start_is_one_clear_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flags, cause in ((["--port", port], f"127.0.0.1:{port}"), (["--cache-size", "x"], "not a size")):
            command = [sys.executable, "-m", "trunkline", "fleet", *flags, tmp_path]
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


def test_a_named_pin_made_or_removed_on_one_replica_follows_on_the_other(fleet):
    one, other = fleet.replicas
    prompt = fresh_text()
    tokens = fleet.post("/v1/prefixes", at=one, name="manual", prompt=prompt)["tokens"]

    def pins(url, key="key-a"):
        listed = fleet.http.get(f"{url}/v1/prefixes", headers={"Authorization": f"Bearer {key}"})
        return {pin["name"]: pin["tokens"] for pin in listed.json()["data"]}

    wait_until(lambda: pins(other) == {"manual": tokens})
    wait_until(lambda: fleet.complete(prompt + "?", at=other)["cache"]["pinned_tokens"] == tokens)
    assert pins(other, "key-b") == {}
    assert fleet.http.delete(f"{other}/v1/prefixes/manual").status_code == 200
    wait_until(lambda: pins(one) == {})


def test_cache_fields_pass_through_the_router(fleet):
    assert fleet.complete(fresh_text(), prefix_length=100)["cache"]["pinned_tokens"] == 100
    chat = {"messages": [user(fresh_text())], "max_tokens": 1, "stream": True, "prefix_length": 90}
    events = read_events(fleet.send("/v1/chat/completions", **chat).text.splitlines())
    assert events[-1]["cache"]["pinned_tokens"] == 90


def test_a_routing_header_has_the_body_passed_on_unread(fleet):
    replies = [
        fleet.send("/v1/completions", prompt=[7] * 50, max_tokens=1, headers=VERBATIM) for _ in range(8)
    ]
    assert len(set(map(served_by, replies))) == 1
    assert replies[-1].json()["cache"]["device"] >= 49
    chat = {"messages": [user(fresh_text(), **MARK)], "max_tokens": 1, "model": "any"}
    assert fleet.post("/v1/chat/completions", **chat, headers=VERBATIM)["cache"]["pinned_tokens"] > 400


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

    with anthropic.Anthropic(base_url=fleet.url, auth_token="key-a", max_retries=0) as client:
        tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
        messages = [user([{"type": "text", "text": fresh_text(), **MARK}])]
        with client.messages.stream(model=MODEL, messages=messages, tools=tools, max_tokens=64) as stream:
            reply = stream.get_final_message()
        assert [block.name for block in reply.content if block.type == "tool_use"] == names
        assert reply.usage.cache_creation_input_tokens > 400


def test_the_multi_turn_benchmark_runs_through_the_router(fleet):
    sizes = "--clients 4 --rounds 3 --turn-tokens 40 --vocab-size 200 --rate 0 --seed 1"
    arguments = f"multiturn --url {fleet.url} --api-key key-a --model {MODEL} {sizes} --json".split()
    report = json.loads(CliRunner().invoke(bench.app, arguments, catch_exceptions=False).stdout)
    figures = report["servers"][0]["figures"]
    assert figures["hit_rate"]["median"] >= figures["ideal_hit_rate"]["median"] > 0.4
