"""As a user sees it."""

import json

import pytest
from typer.testing import CliRunner

from tests.server.support import Server, save_tiny_chat_model
from trunkline import LLM
from trunkline.cli.bench import app
from trunkline.errors import StartupError
from trunkline.settings import Settings

QUIZ = [
    ("Bees make", "honey", "cheese", "paper"),
    ("The capital of France is", "Paris", "Cairo", "Lima"),
    ("Frozen water is called", "ice", "steam", "sand"),
    ("The number of days in a week is", "seven", "ten", "four"),
    ("A young dog is called a", "puppy", "calf", "foal"),
    ("The planet that we live on is", "Earth", "Mars", "Venus"),
    ("The opposite of hot is", "cold", "tall", "loud"),
    ("We hear with our", "ears", "knees", "eyes"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_tiny_chat_model(tmp_path_factory.mktemp("model"))
    with Server(model, "--speculate", "Draft", "--draft-model", model, "--draft-tokens", 4) as server:
        yield server


def test_replies_and_metrics_count_the_steps(server):
    body = {"prompt": "Hello", "max_tokens": 21, "temperature": 0, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body).json()
    assert reply["speculation"] == {"steps": 5, "acceptance_length": 4.0}
    metrics = server.http.get("/metrics").text
    assert "trunkline_speculation_steps_total 5.0" in metrics
    assert "trunkline_speculation_tokens_total 20.0" in metrics


def test_a_stop_string_cuts_a_draft_short(server):
    letters = {
        str(token): 50
        for token in server.http.post("/tokenize", json={"prompt": "abcdefgh"}).json()["tokens"][-8:]
    }
    body = {
        "prompt": "Hello",
        "max_tokens": 30,
        "seed": 1,
        "temperature": 2,
        "logit_bias": letters,
        "logprobs": 0,
    }
    whole = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    for end in range(4, 12):
        stop = whole[end - 3 : end]
        reply = server.http.post("/v1/completions", json=body | {"stop": stop}).json()
        assert reply["choices"][0]["text"] == whole[: whole.index(stop)]
        assert reply["usage"]["completion_tokens"] == whole.index(stop) + 3
        steps, length = reply["speculation"].values()
        assert 1 + steps * (length or 0) == pytest.approx(reply["usage"]["completion_tokens"])


def test_the_benchmark_reports_acceptance(server):
    arguments = f"speculation --url {server.url} --work edit --users 1,2 --output-tokens 9 --repeats 1 --json"
    report = json.loads(CliRunner().invoke(app, arguments.split(), catch_exceptions=False).stdout)
    figures = report["servers"][0]["figures"]
    assert figures["acceptance_edit_1"]["median"] == figures["acceptance_edit_2"]["median"] > 3
    assert figures["speed_edit_2"]["median"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "eagle3"}, "--draft-model"),
        ({"draft_model": "head"}, "--speculate"),
        ({"draft_steps": 2}, "need --speculate"),
        ({"speculate": "lookup", "draft_topk": 2}, "eagle3"),
        ({"speculate": "lookup", "draft_steps": 2, "draft_tokens": 5}, "is 3 --draft-tokens"),
        ({"speculate": "lookup", "draft_tokens": 1}, "from 2 to 64"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(StartupError, match=message):
        Settings(model="any", **options)


def test_a_real_model_scores_the_same_on_a_quiz_with_speculation_and_tiers(tmp_path):
    chats = [
        [
            {
                "role": "user",
                "content": f"Choose from {', '.join(sorted(words))}. {question} what? Answer in a sentence.",
            }
        ]
        for question, *words in QUIZ
    ]
    model, how = "HuggingFaceTB/SmolLM2-135M-Instruct", {"max_tokens": 14, "temperature": 0}
    with LLM(model, dtype="float32", cache_tokens=1024) as llm:
        plain = llm.chat(chats, **how)
    tiers = {"cache_tokens": 128, "host_cache_ratio": 1, "disk_cache": tmp_path}
    with LLM(model, dtype="float32", speculate="lookup", draft_steps=3, **tiers) as llm:
        llm.chat(chats, max_tokens=1)
        replies = [llm.chat(chat, **how) for chat in reversed(chats)][::-1]
    assert [reply.text for reply in replies] == [reply.text for reply in plain]
    assert sum(right in reply.text for reply, (_, right, *_) in zip(replies, QUIZ, strict=True)) >= 5
    assert all(sum(getattr(reply.cache, tier) for reply in replies) for tier in ("host", "disk"))
    assert sum(reply.speculation.tokens - reply.speculation.steps for reply in replies) > 5
