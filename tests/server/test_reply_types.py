"""Every reply and event has the type that its SDK declares, and streams add up to whole replies."""

import json
from types import SimpleNamespace

import anthropic.types
import openai.types
import pytest
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import InputTokenCountResponse, Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.actor import REASONING
from tests.server.support import Server
from tests.text.families import NOTE, TOOLS, WEATHER
from trunkline.frontend.generation import Output
from trunkline.records import CacheUsage, SpeculationCounts
from trunkline.server.anthropic.replies import MessageWriter
from trunkline.server.responses.replies import ResponseWriter
from trunkline.text.reply import ReplyPart, merge

COMPLETIONS, CHAT, RESPONSES, MESSAGES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
)
ASK = {"role": "user", "content": "Weather?"}
BODIES = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": [ASK]},
    RESPONSES: {"input": [ASK]},
    MESSAGES: {"messages": [ASK]},
}
WHOLE = {
    COMPLETIONS: [TypeAdapter(openai.types.Completion)],
    CHAT: [TypeAdapter(ChatCompletion)],
    RESPONSES: [TypeAdapter(Response)],
    MESSAGES: [TypeAdapter(anthropic.types.Message), TypeAdapter(BetaMessage)],
}
EVENTS = {
    COMPLETIONS: WHOLE[COMPLETIONS],
    CHAT: [TypeAdapter(ChatCompletionChunk)],
    RESPONSES: [TypeAdapter(ResponseStreamEvent)],
    MESSAGES: [TypeAdapter(anthropic.types.RawMessageStreamEvent), TypeAdapter(BetaRawMessageStreamEvent)],
}
CALLING = {
    CHAT: {"tools": TOOLS},
    RESPONSES: {"tools": [{"type": "function", **WEATHER}, {"type": "function", "name": "note"}]},
    MESSAGES: {
        "tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in (WEATHER, NOTE)]
    },
}
ENDINGS = [
    {"enable_thinking": False},
    {"enable_thinking": True},
    *({"enable_thinking": True, "max_tokens": length} for length in (0, 2, 9)),
    {"enable_thinking": True, "stop": "moment"},
]
OPENAI_ONLY = [
    {"n": 2, "stream_options": {"include_usage": True}},
    {"return_progress": True, "return_token_ids": True},
]
CASES = [
    *((path, ending) for path in BODIES for ending in ENDINGS),
    *((path, tools | ending) for path, tools in CALLING.items() for ending in ENDINGS),
    *((path, CALLING.get(path, {}) | more) for path in (COMPLETIONS, CHAT) for more in OPENAI_ONLY),
    (COMPLETIONS, {"logprobs": 2}),
    (CHAT, {"logprobs": True, "top_logprobs": 2, "tools": TOOLS}),
    (RESPONSES, {"tools": [{"type": "function", **WEATHER}, {"type": "custom", "name": "note"}]}),
    (
        RESPONSES,
        {"prompt_cache_options": {"prewarm": True}, "reasoning": {"effort": "low"}, "metadata": {"a": "b"}},
    ),
]
# A reply fails once it has begun.
FAILING = """
import logging
from trunkline.frontend.generation import Choice
take = Choice.take
def take_then_fail(self):
    if self.finish_reason:
        raise RuntimeError("failed")
    return take(self)
Choice.take = take_then_fail
logging.disable()
"""


def validate(adapters, value):
    for adapter in adapters:
        adapter.validate_json(json.dumps(value), strict=True)
    return value


def events_in(stream):
    events = []
    for frame in stream.strip().split("\n\n"):
        lines = dict(line.split(": ", 1) for line in frame.split("\n"))
        if lines.get("data", "[DONE]") != "[DONE]" and lines.get("event") != "ping":
            events.append(json.loads(lines["data"]))
            assert lines.get("event") == events[-1].get("type")
    return events


def validate_events(path, events):
    for event in events:
        if path == COMPLETIONS:  # the SDK has no type for a chunk, whose reason is null until the last
            choices = [each | {"finish_reason": each["finish_reason"] or "stop"} for each in event["choices"]]
            event = event | {"choices": choices}
        validate(EVENTS[path], event)
    return events


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(each) for key, each in value.items() if key not in ("id", "call_id")}
    return list(map(without_ids, value)) if isinstance(value, list) else value


def choices_in(replies):
    """Of one whole reply, or of a stream's chunks."""
    sums = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        said = choice.get("message", choice.get("delta", choice))
        total = sums.setdefault(
            choice["index"], {"content": "", "reasoning_content": "", "text": "", "calls": []}
        )
        for key in ("content", "reasoning_content", "text"):
            total[key] += said.get(key) or ""
        for call in said.get("tool_calls", ()):
            assert call.get("index", len(total["calls"])) == len(total["calls"])
            total["calls"].append((call["type"], call[call["type"]]))
        total["finish_reason"] = choice["finish_reason"]
    return sums


def blocks_in(events):
    blocks, open_index = [], None
    for event in events:
        if event["type"] == "content_block_start":
            assert (open_index, event["index"]) == (None, len(blocks))
            blocks.append(dict(event["content_block"]))
            open_index = event["index"]
        elif event["type"] == "content_block_delta":
            ((key, value),) = (pair for pair in event["delta"].items() if pair[0] != "type")
            block = blocks[open_index]
            block |= {"input": json.loads(value)} if key == "partial_json" else {key: block[key] + value}
        elif event["type"] == "content_block_stop":
            assert event["index"] == open_index
            open_index = None
    assert open_index is None
    return blocks


def items_in(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    for item in items:
        deltas = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        whole = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(deltas) == whole
    return items


@pytest.mark.parametrize(("path", "fields"), CASES)
def test_a_reply_and_its_stream_have_the_sdks_types_and_agree(actor, path, fields):
    body = BODIES[path] | {"temperature": 0, "max_tokens": 40} | fields
    whole = validate(WHOLE[path], actor.post(path, **body))
    events = validate_events(path, events_in(actor.http.post(path, json=body | {"stream": True}).text))
    if path == MESSAGES:
        assert without_ids(blocks_in(events)) == without_ids(whole["content"])
        assert events[-2]["delta"] == {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    elif path == RESPONSES:
        assert without_ids(items_in(events)) == without_ids(whole["output"])
        assert events[-1]["type"] == f"response.{whole['status']}"
    else:
        assert choices_in(events) == choices_in([whole])


def test_a_stream_that_fails_ends_with_the_sdks_type_of_error(actor_model):
    with Server(actor_model, "--cache-tokens", 2048, setup=FAILING) as server:
        for path, body in BODIES.items():
            *events, last = events_in(server.http.post(path, json=body | {"stream": True}).text)
            validate_events(path, events)
            if path == RESPONSES:
                assert validate(EVENTS[path], last)["type"] == "response.failed"
            elif path == MESSAGES:
                assert (
                    validate([TypeAdapter(anthropic.types.ErrorResponse)], last)["error"]["type"]
                    == "api_error"
                )
            else:
                assert (
                    validate([TypeAdapter(openai.types.ErrorObject)], last["error"])["type"] == "server_error"
                )


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("parts_per_chunk", [1, 2, 9])
@pytest.mark.parametrize("length", [7, 9])
def test_reasoning_text_and_calls_may_come_in_any_order(path, parts_per_chunk, length):
    thought, words = ReplyPart("reasoning", "Hm."), ReplyPart("text", "So.")
    first, second, third = (ReplyPart("call", '{"a": 1}', "f", f"call_{number}") for number in range(3))
    parts = [words, first, second, thought, thought, words, third, words, thought][:length]
    choice = SimpleNamespace(
        parts=parts, finish_reason="length", stop_string=None, token_count=9, reasoning_tokens=3
    )
    generation = SimpleNamespace(
        choices=[choice],
        prompt=[1],
        output_tokens=9,
        cache=CacheUsage(),
        speculation=SpeculationCounts(),
        miss=None,
    )
    if path == MESSAGES:
        info, settings = SimpleNamespace(max_model_len=99), SimpleNamespace(model_name="any")
        writer = MessageWriter(SimpleNamespace(info=info, settings=settings))
    else:
        echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        writer = ResponseWriter("any", echoed, [], prewarm=False)
    stream = writer.opening()
    for start in range(0, length, parts_per_chunk):
        output = Output(merge(parts[start : start + parts_per_chunk]), [], [], [], None)
        choice.take = lambda output=output: output
        stream += writer.output([generation], 0, 0, last=False)
    events = validate_events(path, events_in((stream + writer.ending([generation])).decode()))
    whole = validate(WHOLE[path], writer.whole([generation]))
    blocks = blocks_in(events) if path == MESSAGES else items_in(events)
    assert blocks == whole.get("content", whole.get("output"))
    assert len(blocks) == length - 1


def test_a_custom_tool_in_chat_takes_free_text_and_its_turn_is_reused(server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+b"}}
    named = {"type": "custom", "custom": {"name": "patch"}}
    quote, last = server.post("/tokenize", prompt='"b', add_special_tokens=False)["tokens"]
    body = {
        "tools": [{"type": "custom", "custom": {"name": "patch", "format": grammar}}],
        "tool_choice": named,
    }
    body |= {"logit_bias": {quote: 100, last: 50}, "max_tokens": 200, "temperature": 0}
    assert "a+b" in server.post("/detokenize", **server.post("/tokenize", messages=[ASK], **body))["prompt"]
    whole = validate(WHOLE[CHAT], server.chat([ASK], **body))
    message = whole["choices"][0]["message"]
    assert without_ids(message["tool_calls"]) == [
        {"type": "custom", "custom": {"name": "patch", "input": "ab"}}
    ]
    assert choices_in(server.stream(CHAT, messages=[ASK], **body)) == choices_in([whole])
    body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    answer = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "done"}
    usage = server.chat([ASK, message, answer], **body | {"max_tokens": 1})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= whole["usage"]["total_tokens"] - 1


def test_chat_counts_the_reasoning_tokens_of_every_choice(actor):
    one = actor.post(RESPONSES, input=[ASK], max_tokens=7)["usage"]["output_tokens_details"][
        "reasoning_tokens"
    ]
    reply = actor.chat([ASK], max_tokens=7, n=2)
    assert reply["choices"][0]["message"]["reasoning_content"] == REASONING
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * one > 0


def test_the_model_and_a_count_have_the_sdks_types(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert validate([TypeAdapter(openai.types.Model)], model)["id"] == "tiny"
    count = server.post(f"{MESSAGES}/count_tokens", messages=[ASK])
    assert validate([TypeAdapter(anthropic.types.MessageTokensCount)], count)["input_tokens"] > len(
        "Weather?"
    )


def test_input_tokens_are_counted_past_the_context(server):
    short, long = (server.post(f"{RESPONSES}/input_tokens", input="x" * length) for length in (1, 3001))
    validate([TypeAdapter(InputTokenCountResponse)], long)
    assert long["input_tokens"] - short["input_tokens"] == 3000


@pytest.mark.parametrize(
    ("max_tokens", "reason"),
    [
        (2, "max_tokens"),
        (3, "max_tokens"),
        (4, "model_context_window_exceeded"),
        (None, "model_context_window_exceeded"),
    ],
)
def test_messages_tells_a_full_context_from_max_tokens(server, max_tokens, reason):
    def chat(length):
        return {"messages": [{"role": "user", "content": "x" * length}]}

    markup = server.post(f"{MESSAGES}/count_tokens", **chat(1))["input_tokens"] - 1
    body = chat(2048 - markup - 3) | {"max_tokens": max_tokens, "ignore_eos": True}
    assert validate(WHOLE[MESSAGES], server.post(MESSAGES, **body))["stop_reason"] == reason
    events = validate_events(
        MESSAGES, events_in(server.http.post(MESSAGES, json=body | {"stream": True}).text)
    )
    assert events[-2]["delta"]["stop_reason"] == reason
