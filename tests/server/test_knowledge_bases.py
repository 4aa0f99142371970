"""Pins by name, on disk and in long chats, through a real server."""

import random
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.frontend.rig import say
from tests.server.support import Server, cached, wait_until
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import save_tiny
from trunkline import LLM, RequestError

KEYS = ["--api-key", "a:key-a", "--api-key", "b:key-b"]
QUESTION = [say("user", "Well?")]
SCORED = {"max_tokens": 3, "logprobs": True, "ignore_eos": True}


def document(number, length=600):
    return [say("system", f"{number} " + "".join(random.Random(number).choices("abcdefgh ", k=length)))]


def scores(reply):
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def model(request, tmp_path_factory):
    folder = save_tiny(request.param, tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def keyed(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("handbook")
    (folder / "rules.md").write_text("No running.")
    flags = ["--cache-tokens", 16384, "--served-model-name", "tiny", "--pin", folder, "--truncation", "auto"]
    flags += ["--disk-cache", tmp_path_factory.mktemp("cache"), "--disk-cache-size", "8MiB"]
    with Server(chat_model, *flags, "--max-model-len", 4096, *KEYS) as server:
        server.http.headers["x-api-key"], server.handbook = "key-a", folder.name
        yield server


def test_the_official_clients_find_a_pin_in_the_menu_and_ask_it(keyed):
    tokens = keyed.post("/v1/prefixes", name="docs/manual", messages=document(1, 1500))["tokens"]
    with openai.OpenAI(base_url=f"{keyed.url}/v1", api_key="key-a") as client:
        assert "prefix:docs/manual" in [model.id for model in client.models.list()]
        name = client.models.retrieve("prefix:docs/manual").id
        chat = client.chat.completions.create(model=name, messages=QUESTION, max_tokens=1)
        response = client.responses.create(model=name, input="And?", max_output_tokens=1)
    with anthropic.Anthropic(base_url=keyed.url, api_key="key-a") as client:
        message = client.messages.create(model=name, messages=[say("user", "Or?")], max_tokens=1)
    hits = [chat.usage.prompt_tokens_details.cached_tokens, cached(keyed.complete("Then", model=name))]
    hits += [response.usage.input_tokens_details.cached_tokens, message.usage.cache_read_input_tokens]
    assert min(hits) >= tokens > 1500
    assert (
        keyed.post("/generate", text="Now", prefix="docs/manual", max_tokens=1)["cache"]["device"] >= tokens
    )
    assert keyed.post("/tokenize", messages=QUESTION, model=name)["count"] == chat.usage.prompt_tokens


def test_a_pin_is_shown_and_offered_to_its_own_tenant_alone(keyed):
    body = {"messages": document(2, 50), "chat_template_kwargs": {"opening": "é"}}
    tokens = keyed.post("/v1/prefixes", name="mine", keep="disk", **body)["tokens"]
    shown = keyed.http.get("/v1/prefixes/mine").json()
    assert shown == {"name": "mine", "tokens": tokens, "ttl": None, "keep": "disk", **body}
    for key, menu in (("key-b", ["tiny", f"prefix:{keyed.handbook}"]), ("wrong", ["tiny"])):
        models = keyed.http.get("/v1/models", headers={"x-api-key": key}).json()["data"]
        assert [model["id"] for model in models] == menu
        assert keyed.http.get("/v1/models/prefix:mine", headers={"x-api-key": key}).status_code == 404
    assert keyed.http.get("/v1/prefixes/mine", headers={"x-api-key": "key-b"}).status_code == 404
    assert keyed.chat(QUESTION, model="prefix:mine", key="key-b", status=404)["error"]["param"] == "prefix"
    keyed.http.delete("/v1/prefixes/mine")
    keyed.chat(QUESTION, prefix="mine", status=404)


def test_another_sites_page_is_not_told_the_names(server):
    server.post("/v1/prefixes", name="secret", prompt="hi", cache_salt="site")
    menus = [
        server.http.get("/v1/models", headers=each).text for each in ({}, {"origin": "https://evil.example"})
    ]
    assert ["prefix:secret" in menu for menu in menus] == [True, False]
    server.http.delete("/v1/prefixes/secret")


def test_a_folder_from_the_flag_is_asked_by_its_name(keyed):
    (message,) = keyed.http.get(f"/v1/prefixes/{keyed.handbook}").json()["messages"]
    assert message == say("system", '<document name="rules.md">\nNo running.\n</document>')
    assert cached(keyed.chat(QUESTION, prefix=keyed.handbook)) > len(message["content"])


def test_a_streamed_pin_shows_its_progress_and_an_edit_costs_what_follows_it(keyed):
    (message,) = document(3, 2000)
    *steps, last = keyed.stream("/v1/prefixes", name="long", messages=[message])
    processed = [step["prompt_progress"]["processed"] for step in steps]
    assert (processed, processed[-1], len(processed) > 2) == (sorted(processed), last["tokens"], True)
    before = keyed.metric("prefill_tokens_total")
    keyed.post("/v1/prefixes", name="long", messages=[say("system", message["content"][:-100] + "!" * 100)])
    assert keyed.metric("prefill_tokens_total") - before == 102
    keyed.http.delete("/v1/prefixes/long")


def test_a_pin_is_listed_while_it_is_computed(keyed):
    keyed.engine.suspend()
    with ThreadPoolExecutor() as threads:
        pinning = threads.submit(keyed.post, "/v1/prefixes", name="slow", prompt="slow", keep="disk")
        try:
            wait_until(lambda: keyed.http.get("/v1/prefixes").json()["computing"])
            listed = keyed.http.get("/v1/prefixes").json()["computing"]
        finally:
            keyed.engine.resume()
    assert listed == [{"name": "slow", "total": pinning.result()["tokens"], "cache": 0, "processed": 0}]
    assert keyed.http.get("/v1/prefixes").json()["computing"] == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_pin_that_the_disk_cannot_hold_is_refused_before_it_is_computed(keyed, stream):
    before = keyed.metric("prefill_tokens_total")
    body = {"name": "large", "messages": document(4, 4000), "keep": "disk", "stream": stream}
    error = keyed.post("/v1/prefixes", status=409, **body)["error"]
    assert ("--disk-cache-size" in error["message"], keyed.metric("prefill_tokens_total")) == (True, before)


def test_a_pin_on_disk_needs_a_disk(server):
    assert (
        "--disk-cache"
        in server.post("/v1/prefixes", name="x", prompt="x", keep="disk", status=400)["error"]["message"]
    )


def test_every_protocol_says_what_truncation_left_out(keyed):
    history = [say(role, "x" * 300) for role in ["user", "assistant"] * 10] + QUESTION
    chat = keyed.chat(history, **SCORED)
    left_out = chat["cache"]["truncated_messages"]
    assert left_out
    assert scores(chat) == scores(keyed.chat(history[left_out:], cache_prompt=False, **SCORED))
    others = [
        keyed.post("/v1/messages", messages=history, max_tokens=3),
        keyed.post("/v1/responses", input=history, max_output_tokens=3),
        keyed.post("/v1/cache/explain", messages=history, max_tokens=3),
    ]
    assert [reply["cache"]["truncated_messages"] for reply in others] == [left_out] * 3
    assert keyed.post("/v1/messages/count_tokens", messages=history)["input_tokens"] > 6000
    keyed.chat(history, truncation="disabled", status=400)


def test_a_library_ten_times_the_cache_survives_a_flood_a_flush_and_a_kill(model, tmp_path):
    flags = ["--cache-tokens", 1024, "--disk-cache", tmp_path, "--disk-cache-size", "40MiB"]
    documents = {str(number): document(number) for number in range(17)}
    with Server(model, *flags) as server:
        tokens = {
            n: server.post("/v1/prefixes", name=n, messages=each, keep="disk")["tokens"]
            for n, each in documents.items()
        }
        assert server.metric("prefill_tokens_total") <= sum(tokens.values()) > 10 * 1024
        assert server.metric("cache_pinned_tokens") == 0
        for number in range(100, 140):
            server.chat(document(number, 900))
        server.post("/flush_cache")
        server.engine.kill()
    with Server(model, *flags) as server:
        assert server.metric("prefill_tokens_total") == 0
        replies = {name: server.chat(QUESTION, prefix=name, **SCORED) for name in documents}
        assert all(tokens[name] <= cached(reply) for name, reply in replies.items())
        assert all(reply["cache"]["disk"] > 590 for reply in replies.values())
        assert scores(replies["5"]) == scores(
            server.chat(documents["5"] + QUESTION, cache_prompt=False, **SCORED)
        )


def test_sixty_turns_cost_little_and_none_waits_for_a_cut(model):
    rng, history, new_tokens, cuts = random.Random(0), [say("system", "Be brief.")], 0, set()
    letters = dict.fromkeys(range(70, 90), 100)  # so that a reply's text is its tokens
    with LLM(model, device="cpu", threads=1, dtype="float32", cache_tokens=8192, max_model_len=1024) as llm:
        dispatcher, read_ahead = llm._frontend.dispatcher, llm._frontend.read_ahead
        for _ in range(60):
            history.append(say("user", "".join(rng.choices("abcdefgh ", k=rng.randrange(10, 70)))))
            reply = llm.chat(history, truncation="auto", max_tokens=16, logit_bias=letters, temperature=0)
            own = len(history[-1]["content"]) + 23  # with its markup, and the end of the last reply
            assert len(reply.prompt_token_ids) - reply.cached_tokens <= own + 20 * (len(history) == 2)
            history.append(say("assistant", reply.text))
            new_tokens += own + 15
            cuts.add(reply.cache.truncated_messages)
            wait_until(lambda: not read_ahead.busy)
            llm.unpin("absent")  # answered after the engine has got what was sent before
            wait_until(lambda: not dispatcher.stats.read_aheads)
        assert len(cuts) > 5
        assert dispatcher.stats.prefill_tokens < 2.5 * new_tokens


def test_the_library_names_pins_too(chat_model, tmp_path):
    with LLM(chat_model, device="cpu", threads=1, cache_tokens=2048, disk_cache=tmp_path) as llm:
        tokens = llm.pin("manual", messages=document(0, 1500), keep="disk")
        assert llm.pins() == {"manual": tokens}
        replies = llm.chat([QUESTION, QUESTION], prefix="manual", max_tokens=1)
        assert min(reply.cached_tokens for reply in replies) >= tokens
        assert llm.generate("More", prefix="manual", max_tokens=1).cached_tokens == tokens
        with pytest.raises(RequestError, match="no pin named 'other'"):
            llm.chat(QUESTION, prefix="other")
        tokens = llm.pin("odd", messages=document(1), chat_template_kwargs={"not JSON": object()})
        assert llm.chat(QUESTION, prefix="odd", max_tokens=1).cached_tokens == tokens
