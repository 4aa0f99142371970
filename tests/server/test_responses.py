import json

import openai
import pytest
from openai.types.responses import Response

from tests.server.actor import ARGUMENTS, LINE, REASONING
from tests.text.families import NOTE, WEATHER

ASK = {"role": "user", "content": "Weather?"}
TOOLS = [{"type": "function", **tool} for tool in (WEATHER, NOTE)]
IMAGE = {"type": "input_image", "image_url": "data:,"}


def ask(server, items, streamed=False, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        options |= {"model": "any", "input": items}
        if not streamed:
            return Response.model_validate_json(client.responses.with_raw_response.create(**options).text)
        with client.responses.stream(**options) as stream:
            return stream.get_final_response()


@pytest.mark.parametrize("streamed", [False, True])
def test_each_turn_of_a_tool_loop_reuses_all_of_the_last(actor, streamed):
    items, computed = [ASK], 0
    for _ in range(3):
        with actor.reading_ahead():
            reply = ask(
                actor, items, streamed, tools=[{"type": "web_search"}, *TOOLS], instructions="Be brief."
            )
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text, reply.status) == (REASONING, LINE, "completed")
        assert tuple(call.arguments for call in calls) == ARGUMENTS
        assert [tool.type for tool in reply.tools] == ["function", "function"]
        assert reply.usage.output_tokens_details.reasoning_tokens == 3
        assert reply.usage.input_tokens_details.cached_tokens >= computed
        computed = reply.usage.total_tokens - 1
        items += reply.output
        items += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls
        ]


@pytest.mark.parametrize(("limit", "status"), [(100, "completed"), (6, "incomplete")])
def test_a_reply_that_is_cut_short_is_incomplete(actor, limit, status):
    response = ask(actor, "Weather?", tools=TOOLS, max_output_tokens=limit)
    assert response.status == response.output[-1].status == status


def test_all_three_protocols_make_the_same_prompt(actor):
    first = ask(actor, "Weather?", tools=TOOLS, instructions="Be brief.").usage.input_tokens
    system = {"role": "developer", "content": "x-anthropic-billing-header: cch=1;\r\nBe brief."}
    chat = actor.chat([system, ASK], tools=[{"function": tool} for tool in (WEATHER, NOTE)])["usage"]
    tools = [{**tool, "input_schema": tool["parameters"]} for tool in (WEATHER, NOTE)]
    body = {"system": "Be brief.", "messages": [ASK], "tools": tools, "thinking": {"type": "adaptive"}}
    message = actor.post("/v1/messages", **body)["usage"]
    assert chat["prompt_tokens"] == message["input_tokens"] + message["cache_read_input_tokens"] == first
    assert (
        min(chat["prompt_tokens_details"]["cached_tokens"], message["cache_read_input_tokens"]) >= first - 1
    )


def test_forced_calls_keep_their_namespace_and_text_its_format(server):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": TOOLS[:1]}]
    (call,) = ask(server, "Weather?", tools=tools, tool_choice="required", parallel_tool_calls=False).output
    assert (call.namespace, call.name) == ("sky", "get-weather")
    assert "city" in json.loads(call.arguments)
    shape = {"type": "json_schema", "name": "pair", "schema": {"const": [1, 2]}}
    assert ask(server, "Two?", text={"format": shape}).output_text == "[1, 2]"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_custom_tool_takes_free_text_and_its_turn_is_reused(server, streamed):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a+"}
    group = {
        "type": "namespace",
        "name": "files",
        "tools": [{"type": "custom", "name": "patch", "format": grammar}],
    }
    items = [{"type": "additional_tools", "role": "developer", "tools": [group]}, ASK]
    choice = {"type": "custom", "namespace": "files", "name": "patch"}
    quote = server.post("/tokenize", prompt='"', add_special_tokens=False)["tokens"]
    options = {"tool_choice": choice, "extra_body": {"logit_bias": {quote[0]: 4}, "seed": 0}}
    first = ask(server, items, streamed, **options)
    (call,) = first.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert set(call.input) == {"a"}
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": [IMAGE]}
    second = ask(server, [*items, call, result], streamed, **options)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize(
    ("changes", "field", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]", "whole conversation"),
        ({"input": [{"role": "wizard", "content": "x"}]}, "input[0].role", "wizard"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "whole conversation"),
        ({"input": [{"type": "additional_tools", "tools": TOOLS}]}, "input", "no message"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type", "input_image"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, changes, field, cause):
    error = server.post("/v1/responses", status=400, **{"input": "x"} | changes)["error"]
    assert error["param"] == field
    assert cause in error["message"]
