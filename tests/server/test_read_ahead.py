"""A reply that is sent back as text hits whole, though its tokens are not those that were sampled."""

from contextlib import contextmanager

import pytest

from tests.server.actor import save_actor
from tests.server.support import Server, cached, wait_until
from tests.text.vocabulary import TURN, save_byte_tokenizer
from tests.tiny import save_tiny
from trunkline import LLM

ASK, MORE = ({"role": "user", "content": text} for text in ("Tell a story.", "Go on."))
MERGES = [("x", "y"), ("y", "z"), ("z", "x"), ("xy", "z")]
CLOSING = 2  # tokens after a message


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen3_5"])
def model(request, tmp_path_factory):
    folder = save_tiny(request.param, tmp_path_factory.mktemp("merges"), num_hidden_layers=3)
    return folder, save_byte_tokenizer(folder, merges=MERGES)


@pytest.fixture(scope="module")
def sampling(model):
    """Replies are made of letters that merge."""
    bias = {str(model[1].token_to_id(piece)): 100 for piece in ("x", "y", "z", "xy", "yz")}
    return {"max_tokens": 150, "temperature": 1.2, "seed": 0, "logit_bias": bias}


@pytest.fixture(scope="module")
def merging_server(model):
    with Server(model[0], "--cache-tokens", 32768) as server:
        yield server


@pytest.fixture
def server(merging_server):
    merging_server.post("/flush_cache")
    return merging_server


def said(text):
    return {"role": "assistant", "content": text}


def assert_hits_whole(server, turn):
    length = server.post("/tokenize", messages=turn, add_generation_prompt=False)["count"]
    wait_until(lambda: server.post("/v1/cache/explain", messages=[*turn, MORE])["cached_tokens"] >= length)
    reply = server.chat([*turn, MORE])
    assert (cached(reply), reply["cache"]["miss"]) == (length, None)


@contextmanager
def a_long_stream(server):
    """It has far more steps to go than any reading needs."""
    body = {"prompt": "hi", "max_tokens": 8000, "ignore_eos": True, "stream": True, "cache_salt": "stream"}
    with server.http.stream("POST", "/v1/completions", json=body):
        wait_until(lambda: server.metric("requests_running") == 1)
        yield


def test_sampled_tokens_that_differ_from_their_texts_are_read_at_nobodys_expense(server, model, sampling):
    before = {name: server.metric(name) for name in ("prompt_tokens_total", "prefill_tokens_total")}
    first = server.chat([ASK], logprobs=True, **sampling)
    (choice,), prompt = first["choices"], first["usage"]["prompt_tokens"]
    again = model[1].encode(choice["message"]["content"], add_special_tokens=False).tokens
    assert [entry["token"] for entry in choice["logprobs"]["content"]][:20] != again[:20]
    wait_until(lambda: server.metric("prefill_tokens_total") - before["prefill_tokens_total"] > prompt)
    assert server.metric("prompt_tokens_total") - before["prompt_tokens_total"] == prompt
    assert_hits_whole(server, [ASK, choice["message"]])


def test_it_is_read_beside_a_stream(server, sampling):
    with a_long_stream(server):
        first = server.chat([ASK], **sampling | {"max_tokens": 40})
        assert_hits_whole(server, [ASK, first["choices"][0]["message"]])
        assert server.metric("requests_running") >= 1


def test_a_streamed_reply_that_a_stop_string_cuts_is_read_as_it_was_shown(server, sampling):
    whole = server.chat([ASK], cache_prompt=False, **sampling)["choices"][0]["message"]["content"]
    chunks = server.stream("/v1/chat/completions", messages=[ASK], stop=whole[60:72], **sampling)
    shown = "".join(each["delta"].get("content") or "" for chunk in chunks for each in chunk["choices"])
    assert 20 < len(shown) <= 60
    assert_hits_whole(server, [ASK, said(shown)])


def test_a_continued_message_is_read_as_one_with_its_beginning(server, sampling):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    (choice,) = server.chat([ASK, said("Once x")], **options, **sampling)["choices"]
    assert_hits_whole(server, [ASK, said("Once x" + choice["message"]["content"])])


def test_each_of_a_few_choices_is_read(server, sampling):
    for choice in server.chat([ASK], n=3, **sampling)["choices"]:
        assert_hits_whole(server, [ASK, choice["message"]])


def test_responses_and_messages_are_read(server, sampling):
    response = server.post("/v1/responses", input=[ASK], max_output_tokens=150, **without_limit(sampling))
    assert_hits_whole(server, [ASK, said(response["output"][0]["content"][0]["text"])])
    message = server.post("/v1/messages", messages=[MORE], **sampling | {"temperature": 1})
    assert_hits_whole(server, [MORE, said(message["content"][0]["text"])])


def without_limit(sampling):
    return {name: value for name, value in sampling.items() if name != "max_tokens"}


def test_a_call_comes_back_through_messages_with_other_spacing(tmp_path):
    """The model writes its arguments without spaces."""
    folder = save_actor(tmp_path)
    vocabulary = folder / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace(r"ty\": \"Oslo", r"ty\":\"Oslo"))
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("get-weather", "note")]
    body = {"tools": tools, "max_tokens": 40, "temperature": 0}
    with Server(folder, "--cache-tokens", 4096) as server:
        content = server.post("/v1/messages", messages=[ASK], **body)["content"]
        results = [{"type": "tool_result", "tool_use_id": each["id"]} for each in content if "id" in each]
        assert len(results) == 2
        body["messages"] = [ASK, said(content), {"role": "user", "content": results}]
        tokens = server.post("/tokenize", **body)["tokens"]
        length = [at for at, token in enumerate(tokens) if token == TURN][-3]  # to the first result
        wait_until(lambda: server.post("/v1/cache/explain", **body)["cached_tokens"] >= length)
        assert server.post("/v1/messages", **body)["usage"]["cache_read_input_tokens"] == length


def test_every_chat_of_a_list_is_read(model, sampling):
    chats = [[{"role": "user", "content": f"{number} stories"}] for number in range(20)]
    with LLM(model[0], device="cpu", dtype="float32", threads=1, cache_tokens=65536) as llm:
        replies = llm.chat(chats, **sampling | {"max_tokens": 40})
        frontend = llm._frontend
        wait_until(lambda: not frontend.read_ahead._working)
        llm.pins()  # answered after the engine has taken every reading
        wait_until(lambda: not frontend.dispatcher.stats.read_aheads)
        turns = [[*chat, said(reply.text), MORE] for chat, reply in zip(chats, replies, strict=True)]
        for reply, sequel in zip(replies, llm.chat(turns, max_tokens=1), strict=True):
            tokens = model[1].encode(reply.text, add_special_tokens=False).ids
            assert tokens[:-2] != reply.token_ids[: len(tokens) - 2]
            assert sequel.cached_tokens >= len(reply.prompt_token_ids) + len(tokens) + CLOSING
