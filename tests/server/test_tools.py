import json

import openai
import pytest
from openai.types.chat import ChatCompletion

from tests.server.actor import ARGUMENTS, LINE, REASONING
from tests.server.support import cached, wait_until
from tests.text.families import TOOLS, WEATHER
from tests.text.vocabulary import TURN

ASK = {"role": "user", "content": "Weather?"}
SPOKEN = [("get-weather", ARGUMENTS[0]), ("note", ARGUMENTS[1])]


def ask(server, streamed, messages, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        options |= {"model": "any", "messages": messages}
        if not streamed:
            raw = client.chat.completions.with_raw_response.create(**options)
            return ChatCompletion.model_validate_json(raw.text)
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()


def calls_of(reply):
    return [
        (call.function.name, call.function.arguments) for call in reply.choices[0].message.tool_calls or ()
    ]


def results_for(message):
    return [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]


@pytest.mark.parametrize("streamed", [False, True])
def test_each_turn_of_a_tool_loop_reuses_all_of_the_last(actor, streamed):
    messages, computed = [ASK], 0
    for _ in range(3):
        with actor.reading_ahead():
            reply = ask(actor, streamed, messages, tools=TOOLS)
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content, calls_of(reply)) == (REASONING, LINE, SPOKEN)
        assert reply.choices[0].finish_reason == "tool_calls"
        assert reply.usage.prompt_tokens_details.cached_tokens >= computed
        computed = reply.usage.total_tokens - 1  # the last token sampled never went through the model
        messages += [message, *results_for(message)]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_template_without_tools_gets_them_described_and_can_be_made_to_call(server, streamed):
    options = {"tools": TOOLS[:1], "tool_choice": {"type": "function", "function": WEATHER}, "seed": 1}
    first = ask(server, streamed, [ASK], **options)
    ((name, arguments),) = calls_of(first)
    assert (name, first.choices[0].message.content or None) == ("get-weather", None)
    assert json.loads(arguments)["city"] in WEATHER["parameters"]["properties"]["city"]["enum"]
    message = first.choices[0].message
    second = ask(server, streamed, [ASK, message, *results_for(message)], **options)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_one_call_ends_the_reply_unless_calls_may_be_parallel(actor):
    assert calls_of(ask(actor, False, [ASK], tools=TOOLS, parallel_tool_calls=False)) == SPOKEN[:1]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_the_calls_and_keeps_the_prompt(actor, mode):
    tools = [TOOLS[0], {"type": "function", "function": {"name": "note"}}]  # held to it, a call soon ends
    first = actor.chat([ASK], tools=tools, max_tokens=40)["choices"][0]["message"]
    assert [call["function"]["name"] for call in first["tool_calls"]] == ["get-weather", "note"]
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "note"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = actor.chat([ASK], tools=tools, tool_choice=choice, max_tokens=80)
    assert {call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]} == {"note"}
    assert cached(reply) == reply["usage"]["prompt_tokens"] - 1

    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "note"}]}
    tools = [{"type": "function", **tool["function"]} for tool in tools]
    body = {"input": "Weather?", "tools": tools, "max_output_tokens": 80, "temperature": 0}
    response = actor.post("/v1/responses", tool_choice=choice, **body)
    assert {item["name"] for item in response["output"] if "name" in item} == {"note"}
    assert response["tool_choice"] == choice


def test_tool_choice_none_makes_no_call_and_keeps_the_prompt(actor):
    first = ask(actor, False, [ASK], tools=TOOLS)
    second = ask(actor, False, [ASK], tools=TOOLS, tool_choice="none", max_tokens=30, temperature=0)
    assert calls_of(second) == []
    assert "<tool_call>" not in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_reasoning_is_set_apart_unless_the_request_wants_its_tags(actor):
    def answer(**body):
        return actor.chat([ASK], max_tokens=7, **body)["choices"][0]["message"]

    assert answer() == {"role": "assistant", "content": f"{LINE}\n", "reasoning_content": REASONING}
    assert answer(separate_reasoning=False)["content"] == f"<think>\n{REASONING}\n</think>\n\n{LINE}\n"
    for off in ({"reasoning_effort": "none"}, {"enable_thinking": False}):
        tokens = actor.post("/tokenize", messages=[ASK], **off)["tokens"]
        assert actor.post("/detokenize", tokens=tokens)["prompt"].endswith("</think>\n\n")


def test_reasoning_ends_at_its_budget_on_every_route(actor):
    body = {"messages": [ASK], "max_tokens": 6, "temperature": 0}
    message = actor.post("/v1/chat/completions", reasoning_budget=2, **body)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("I should", f"{LINE}\n")
    blocks = actor.post("/v1/messages", thinking={"type": "enabled", "budget_tokens": 2}, **body)["content"]
    assert [block.get("thinking") or block["text"] for block in blocks] == ["I should", f"{LINE}\n"]


@pytest.mark.parametrize(
    ("stop", "reasoning", "content", "calls"),
    [
        ("look", REASONING, LINE, 2),
        ("Oslo", REASONING, LINE, 2),
        (" mom", REASONING, "One", 0),
        ("</think>", f"{REASONING}\n", "", 0),
    ],
)
def test_a_stop_applies_to_the_answer_unless_it_spells_a_marker(actor, stop, reasoning, content, calls):
    message = actor.chat([ASK], tools=TOOLS, max_tokens=40, stop=[stop])["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (reasoning, content)
    assert len(message.get("tool_calls", ())) == calls


@pytest.mark.parametrize("stop", ["<|turn|>", "<|turn|><|turn|>"])
def test_a_stop_string_that_spells_a_hidden_token_stops(server, stop):
    body = {"max_tokens": 9, "logit_bias": {TURN: 100}, "stop": stop}
    for reply in (server.chat([ASK], **body), server.complete("a", **body)):
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert reply["usage"]["completion_tokens"] == stop.count("<")
    assert server.complete("a", **body | {"stop": "<|turn|>user"})["choices"][0]["text"] == ""


def test_a_call_that_the_length_cuts_off_is_text(actor):
    (choice,) = actor.chat([ASK], tools=TOOLS, max_tokens=9)["choices"]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)
    assert choice["message"]["content"] == f'{LINE}\n<tool_call>\n{{"name": "get-weather", "arguments": {{"ci'


def test_every_choice_follows_the_schema(server):
    schema = WEATHER["parameters"] | {"additionalProperties": False}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": schema}}}
    reply = server.chat([ASK], max_tokens=200, n=6, temperature=5, seed=0, ignore_eos=True, **fields)
    answers = [json.loads(choice["message"]["content"]) for choice in reply["choices"]]
    assert {answer["city"] for answer in answers} <= {"Oslo", "東京", "7"}
    for narrowing in ({"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.01}):
        (choice,) = server.chat([ASK], max_tokens=200, temperature=1, seed=0, **narrowing, **fields)[
            "choices"
        ]
        assert "city" in json.loads(choice["message"]["content"])
    assert len({json.dumps(answer) for answer in answers}) > 1
    assert server.complete("x", response_format={"type": "json_object"})["choices"][0]["text"] == "{"


def test_a_turn_that_the_template_rewrites_is_read_ahead_at_nobodys_expense(actor):
    def count(messages, **body):
        return actor.post("/v1/cache/explain", messages=messages, **body)

    before = actor.metric("prompt_tokens_total")
    first = actor.chat([ASK], max_tokens=7, separate_reasoning=True)
    turn = [ASK, first["choices"][0]["message"]]
    rewritten = count(turn, add_generation_prompt=False, chat_template_kwargs={})
    without_reasoning = count([ASK, {**turn[1], "reasoning_content": None}], add_generation_prompt=False)
    assert first["usage"]["prompt_tokens"] < without_reasoning["prompt_tokens"] < rewritten["prompt_tokens"]
    wait_until(lambda: count([*turn, ASK])["cached_tokens"] == without_reasoning["prompt_tokens"])
    assert actor.metric("prompt_tokens_total") - before == first["usage"]["prompt_tokens"]
    assert cached(actor.chat([*turn, ASK])) == without_reasoning["prompt_tokens"]


def test_a_named_pin_holds_tools_and_retention_pins_the_prompt(actor):
    system = {"role": "system", "content": "Be brief."}
    pinned = actor.post("/v1/prefixes", name="agent", messages=[system], tools=TOOLS)["tokens"]
    assert pinned > len(json.dumps(TOOLS)) // 2
    assert cached(actor.chat([system, ASK], tools=TOOLS)) == pinned
    kept = actor.chat([ASK], prompt_cache_retention="24h", prompt_cache_key="a")
    assert kept["cache"]["pinned_tokens"] == kept["usage"]["prompt_tokens"]
    assert cached(actor.chat([ASK], prompt_cache_key="b")) >= kept["usage"]["prompt_tokens"] - 1
