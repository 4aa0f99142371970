import re
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from tests.server.actor import LINE, REASONING, save_actor
from tests.server.support import Server, wait_until
from tests.terminal.support import HANG, ScriptedServer, Terminal, chat, chunk
from trunkline import TrunklineError
from trunkline.terminal.interface import Summary
from trunkline.terminal.screen import describe_turn

ESCAPES = "\x1b]0;title\x07\x9b2J\x08\r\u202e"
SPELLED = r"\x1b]0;title\x07\x9b2J\x08\u202e"


@pytest.fixture(scope="module")
def actor_model(tmp_path_factory):
    return save_actor(tmp_path_factory.mktemp("actor"))


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def reuse(result):
    """Each turn's cached and prompt tokens."""
    return [
        tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) prompt tokens cached", result.stderr)
    ]


def test_a_local_chat_reuses_its_pin_and_its_turns_and_outgrows_the_context(actor_model, tmp_path):
    (pin := tmp_path / "manual.txt").write_text("The valve opens at 3 bar. " * 4)
    flags = ["--device", "cpu", "--threads", 1, "--cache-tokens", 4096, "--max-model-len", 768, "--pin", pin]
    result = chat(actor_model, *flags, typed="one\n" + "x" * 800 + "\n" + "next\n" * 7)
    assert result.exit_code == 1
    assert result.stderr.count("error: messages is too long") == 1
    assert result.stdout.count(LINE) == result.stderr.count(f"[reasoning]\n{REASONING}\n") == 8
    assert REASONING not in result.stdout
    first, second, *_ = reuse(result)
    assert first[0] > 100
    assert second[0] >= first[1]
    assert "of the oldest messages did not fit" in result.stderr


def test_a_chat_with_a_server_takes_its_key_and_names_a_pin(actor_model):
    with Server(actor_model, "--cache-tokens", 4096, "--api-key", "key") as server:
        rules = [{"role": "system", "content": "Be brief. " * 20}]
        server.post("/v1/prefixes", key="key", name="rules", messages=rules)
        refused = chat("--url", server.url, typed="hi")
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert re.search(r"answered 401: .*\(see --api-key\)", refused.stderr)
        for naming in (["prefix:rules"], ["--prefix", "rules"]):
            result = chat(*naming, "--url", f"{server.url}/v1/", "--api-key", "key", typed="hi\nmore")
            assert (result.exit_code, result.stdout.count(LINE)) == (0, 2)
            first, second = reuse(result)
            assert first[0] > 200
            assert second[0] >= first[1]
            assert f"({second[0]} device)" in result.stderr
        edited = chat("--url", server.url, "--api-key", "key", typed="at 10:40 today\n/undo\nat 10:41 today")
        assert "(diverged): messages[0]: '10:41' was '10:40'" in edited.stderr


def test_reasoning_is_shown_apart_and_sent_back_unchanged(scripted):
    thought = [chunk(role="assistant"), chunk(reasoning_content=" Hm"), chunk(reasoning="m.\n")]
    scripted.replies = [[*thought, chunk(content="Yes\u2028"), chunk("stop", content=" sir ")]]
    result = chat(
        "--model", "second", "--url", scripted.url, "--temperature", 0, "--max-tokens", 9, typed="a\nb\n"
    )
    assert result.stdout == "Yes\u2028 sir \nok\n"
    assert result.stderr.startswith("[reasoning]\n Hmm.\n[answer]\n[the server does not say what it cached; ")
    body = scripted.bodies[1]
    assert body["messages"][1] == {
        "role": "assistant",
        "content": "Yes\u2028 sir ",
        "reasoning_content": " Hmm.\n",
    }
    assert [body[key] for key in ("model", "temperature", "max_tokens", "truncation")] == [
        "second",
        0,
        9,
        "auto",
    ]


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_commands_and_blocks_in_a_file_as_editors_save_it(scripted, saved):
    lines = ["é", "", '"""', "  two", "", '/exit"""', "/Undo", "/etc/hosts?", "/clear", "c"]
    lines += ['/system """new', 'rules"""', "d", "/system", "e", "/exit", "never"]
    assert chat("--url", scripted.url, "--system", "S", typed=saved("\n".join(lines))).exit_code == 0
    assert scripted.bodies[0]["model"] == "first"
    assert scripted.chats == [
        ["S", "é"],
        ["S", "é", "ok", "  two\n\n/exit"],
        ["S", "é", "ok", "/etc/hosts?"],
        ["S", "c"],
        ["new\nrules", "c", "ok", "d"],
        ["c", "ok", "d", "ok", "e"],
    ]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((400, {"error": {"message": "too hot"}}), "answered 400: too hot"),
        ((502, "<h1>Bad\ngateway</h1>"), "answered 502: <h1>Bad gateway</h1>"),
        ((200, {"choices": []}), "text/event-stream"),
        ([chunk(content="So"), {"error": {"message": "NaN"}}], "error: NaN"),
        ([chunk(content="So")], "ended its stream before the reply"),
        ([chunk(content=7)], "in OpenAI's format"),
    ],
    ids=["refusal", "proxy", "whole", "failure", "cut", "shape"],
)
def test_a_failed_turn_is_left_out_and_the_chat_goes_on(scripted, reply, words):
    scripted.replies = [[chunk("stop", content="A")], reply]
    result = chat("--url", scripted.url, typed="a\nb\nc")
    assert (result.exit_code, scripted.chats[-1]) == (1, ["a", "A", "c"])
    assert words in result.stderr


def test_no_text_from_a_server_reaches_the_terminal_as_an_escape(scripted):
    totals = {"usage": {"prompt_tokens": 1}, "cache": {"miss": {"detail": ESCAPES}}}
    split = [chunk(content=character) for character in ESCAPES]
    scripted.listing = 200, {"data": [{"id": ESCAPES}]}
    scripted.replies = [[chunk(reasoning=ESCAPES), *split, chunk("stop") | totals], (500, {"error": ESCAPES})]
    result = chat("other", "--url", scripted.url, typed="a\nb")
    assert result.stdout == f"{SPELLED}\n"
    assert result.stderr.count(SPELLED) == 4
    assert scripted.chats[1] == ["a", ESCAPES, "b"]
    scripted.listing = 500, {"error": ESCAPES}
    with pytest.raises(TrunklineError, match=re.escape(SPELLED)):
        chat("--url", scripted.url, typed="")


@pytest.mark.parametrize(
    ("flags", "typed", "words"),
    [
        ([], "é".encode("utf-16"), "not UTF-8"),
        ([], '"""never closed', "ends inside a message"),
        (["--cache-tokens", 64], "a", "--cache-tokens has no effect with --url"),
        (["--truncation", "maybe"], "a", "--truncation must be one of"),
        (["--api-key", "se\ncret"], "a", "^--api-key must be one line of ASCII$"),
        (["--url", "ftp://localhost"], "a", "--url takes"),
    ],
    ids=range(6),
)
def test_bad_input_is_refused_before_anything_is_sent(scripted, flags, typed, words):
    with pytest.raises(TrunklineError, match=words):
        chat("--url", scripted.url, *flags, typed=typed)
    assert not scripted.bodies


def test_a_missing_model_or_server_and_an_unknown_command_are_named(scripted):
    with pytest.raises(TrunklineError, match="give a MODEL to load, or the --url"):
        chat(typed="")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(TrunklineError, match=f"the connection to http://{address} failed"):
            chat("--url", f"user:secret@{address}", typed="")
    result = chat("--url", scripted.url, typed="/clera\n/clear the table")
    assert (result.stderr.count("not a command"), scripted.bodies) == (2, [])


def test_a_turns_figures():
    summary = Summary("length", 212, 180, 11, {"device": 100, "disk": 80, "host": 0, "pinned_tokens": 9})
    assert describe_turn(summary, 0.25, 0.5).splitlines() == [
        "[180 of 212 prompt tokens cached (100 device, 80 disk); first token in 0.25 s; "
        "11 tokens at 20.0 tokens/s]",
        "[the reply was cut short by the token limit or the context]",
    ]


def test_keys_in_a_terminal(scripted):
    scripted.replies = [[chunk(content="Once upon"), HANG], [chunk(reasoning="Hmm"), HANG]]
    with Terminal("--url", scripted.url) as terminal:
        process = psutil.Process(terminal.process.pid)

        def press_at_prompt(keys):
            terminal.read_through(">>> ")
            terminal.press(keys)

        def interrupt_after(text):
            terminal.read_through(text)
            # Python misses a signal that comes just before it starts to wait.
            wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
            terminal.press("\x03")

        for question, start in [("story\r", "Once upon"), ("think\r", "Hmm")]:
            press_at_prompt(question)
            interrupt_after(start)
            assert scripted.hung_up.acquire(timeout=120)
        press_at_prompt("abandoned")
        interrupt_after("abandoned")
        press_at_prompt("\x1b[A\x01re\r")  # up, and to the start of the line
        press_at_prompt("\x1b[200~pasted\rlines\x1b[201~\r")
        terminal.read_through("first token")
        press_at_prompt("\x04")
        assert terminal.process.wait(120) == 0
    assert scripted.chats[-1] == ["story", "Once upon", "rethink", "ok", "pasted\nlines"]


def test_the_commands_help_loads_nothing_for_chatting():
    script = "import sys, trunkline.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "trunkline.cli.chat" in loaded
    assert {"httpx", "pydantic", "readline", "trunkline.llm"}.isdisjoint(loaded)
