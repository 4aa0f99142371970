"""A large reply leaves the event loop to others, and an unexpected exception harms one request alone."""

import json
from array import array

import pytest

from tests.server.support import Server, read_events
from trunkline.server.replies.encoding import BATCH, LargeItems, json_pieces

USER = [{"role": "user", "content": "hi"}]
ROUTES = {
    "/v1/completions": {"prompt": "hi"},
    "/v1/chat/completions": {"messages": USER},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": USER},
    "/generate": {"text": "hi"},
}
# A request's salt says where it is to fail. Each turn on the event loop is as short as can be.
FAULTS = """
import logging
from trunkline.frontend.generation import Choice
from trunkline.frontend.prepare import Preparer
from trunkline.server.anthropic import replies as anthropic_replies
from trunkline.server.replies import sending
from trunkline.server.responses import replies as responses_replies

class Panic(BaseException): ...

def fail_if(where, owner, name, options):
    original = getattr(owner, name)
    def faulty(self, *arguments):
        if options(self, *arguments).cache_salt == where:
            raise Panic(where)
        return original(self, *arguments)
    setattr(owner, name, faulty)

start = Choice.__init__
def remember(self, tokenizer, job, *others):
    start(self, tokenizer, job, *others)
    self.options = job.request.options
Choice.__init__ = remember
fail_if("preparing", Preparer, "prepare", lambda _, request: request.options)
fail_if("writing", Choice, "take", lambda choice: choice.options)
for writer in (anthropic_replies.MessageWriter, responses_replies.ResponseWriter):
    fail_if("writing", writer, "whole", lambda _, generations: generations[0].request.options)
sending._SLICE_SECONDS, sending._WRITE_BYTES = 0, 100
logging.disable()
"""


@pytest.fixture(scope="module")
def faulty(chat_model):
    with Server(chat_model, "--cache-tokens", 2048, setup=FAULTS) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("where", ["preparing", "writing"])
@pytest.mark.parametrize("path", ROUTES)
def test_an_unexpected_exception_is_an_error_in_the_protocols_shape(faulty, path, where, stream):
    body = {**ROUTES[path], "max_tokens": 3, "stream": stream}
    response = faulty.http.post(path, json={**body, "cache_salt": where})
    if stream and where == "writing":
        error = json.loads(
            [line[6:] for line in response.text.splitlines() if line.startswith("data: {")][-1]
        )
        error = error.get("response", error)
    else:
        assert response.status_code == 500
        error = response.json()
    assert f"Panic: {where}" in error["error"]["message"]
    assert (error.get("type") == "error") == (path == "/v1/messages")
    following = faulty.http.post(path, json=body)
    assert following.status_code == 200
    assert following.extensions["network_stream"] is response.extensions["network_stream"]


def test_a_reply_that_is_written_in_many_turns_is_whole(faulty):
    body = {"prompt": [[5] * 70, [6] * 9, [7]], "n": 3, "max_tokens": 8, "ignore_eos": True, "seed": 1}
    body |= {"echo": True, "logprobs": 2, "return_token_ids": True, "temperature": 0}
    whole = faulty.post("/v1/completions", **body)
    chunks = read_events(faulty.http.post("/v1/completions", json={**body, "stream": True}).iter_lines())
    assert [chunk for chunk in chunks if "usage" in chunk] == chunks[-1:]
    for choice in whole["choices"]:
        own = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]]
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(each["text"] for each in own) == choice["text"]
        for name in ("tokens", "text_offset"):
            assert [item for each in own for item in each["logprobs"][name]] == choice["logprobs"][name]


def test_long_lists_are_written_in_short_pieces():
    numbers = range(10 * BATCH + 1)
    value = {"a": LargeItems([{"b": iter(numbers), "c": {}}, array("i", numbers)]), "d": [], "é": [*numbers]}
    pieces = list(json_pieces(value))
    assert json.loads(b"".join(pieces)) == {
        "a": [{"b": [*numbers], "c": {}}, [*numbers]],
        "d": [],
        "é": [*numbers],
    }
    assert max(piece.count(b",") for piece in pieces) <= BATCH
