import json

import anthropic
import pytest
from anthropic.types import Message

from tests.server.actor import ARGUMENTS, LINE, REASONING
from tests.text.families import NOTE, WEATHER
from trunkline.server.anthropic.routes import read_messages

ASK = {"role": "user", "content": "Weather?"}
TOOLS = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in (WEATHER, NOTE)]
THINK = {"type": "enabled", "budget_tokens": 1024}
MARK = {"cache_control": {"type": "ephemeral"}}


def connect(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)


def ask(server, messages, streamed=False, **options):
    options = {"model": "any", "max_tokens": 100, "messages": messages} | options
    with connect(server) as client:
        if not streamed:
            return Message.model_validate(
                client.messages.with_raw_response.create(**options).http_response.json()
            )
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def prompt_tokens(reply):
    usage = reply.usage
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


def answer_calls(reply, *more):
    uses = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "rain"} for use in uses]
    return [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [*results, *more]}]


@pytest.mark.parametrize("streamed", [False, True])
def test_each_turn_of_a_tool_loop_reuses_all_of_the_last(actor, streamed):
    messages, computed = [ASK], 0
    for _ in range(3):
        with actor.reading_ahead():
            reply = ask(actor, messages, streamed, tools=TOOLS, thinking=THINK)
        thought, line, *uses = reply.content
        assert (thought.thinking, line.text, reply.stop_reason) == (REASONING, LINE, "tool_use")
        assert [use.input for use in uses] == [json.loads(arguments) for arguments in ARGUMENTS]
        assert reply.usage.cache_read_input_tokens >= computed
        computed = prompt_tokens(reply) + reply.usage.output_tokens - 1
        messages += answer_calls(reply)


def test_a_stream_reports_the_cache_at_both_ends(actor):
    lines = actor.http.post("/v1/messages", json={"messages": [ASK], "stream": True}).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line[:5] == "data:" and '"ping"' not in line]
    assert [events[index]["type"] for index in (0, -2, -1)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    assert events[0]["message"]["cache"]["device"] == events[-2]["cache"]["device"] == 0


def test_cache_control_pins_and_the_three_counts_add_up(actor):
    request = {"tools": [TOOLS[0], TOOLS[1] | MARK], "system": "Be brief."}
    with connect(actor) as client:
        count = client.messages.count_tokens(model="any", messages=[ASK], **request).input_tokens
    first = ask(actor, [ASK], **request)
    assert prompt_tokens(first) == count
    assert 0 == first.usage.cache_read_input_tokens < first.usage.input_tokens < 60
    actor.post("/flush_cache")
    second = ask(actor, [ASK], **request | {"system": [text("Be brief.", **MARK)]})
    assert prompt_tokens(second) == count
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens
    assert second.usage.cache_creation_input_tokens > len("Be brief.")


def test_stop_reasons_prefill_and_forced_output(actor, server):
    stopped = ask(actor, [ASK], stop_sequences=["moment"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One ",
        "stop_sequence",
        "moment",
    )
    assert ask(actor, [ASK], max_tokens=1).stop_reason == "max_tokens"
    assert (
        ask(actor, [ASK, {"role": "assistant", "content": "One mom"}], max_tokens=1).content[0].text
        == "ent.\n"
    )
    (use,) = ask(
        server, [ASK], max_tokens=300, tools=TOOLS, tool_choice={"type": "tool", "name": "get-weather"}
    ).content
    assert use.input["city"] in ("Oslo", "東京", "7")
    shaped = ask(
        server, [ASK], output_config={"format": {"type": "json_schema", "schema": {"const": [1, 2]}}}
    )
    assert (shaped.content[0].text, shaped.stop_reason) == ("[1, 2]", "end_turn")


def test_a_long_agent_conversation_reuses_what_it_has_sent_before(actor):
    messages, reusable, reused, last = [ASK], 0, 0, 0
    for turn in range(30):
        billing = text(f"x-anthropic-billing-header: cc_version=2.1; cch={turn * 7919:05x};")
        reply = ask(
            actor,
            messages,
            turn % 2,
            tools=TOOLS,
            system=[billing, text("Be an agent. " * 20, **MARK)],
            extra_body=MARK,
        )
        reusable += last
        reused += min(last, reply.usage.cache_read_input_tokens)
        last = prompt_tokens(reply)
        messages += answer_calls(
            reply, *[text(f"<system-reminder>{turn}</system-reminder>")] * (turn % 3 == 0)
        )
        if turn % 5 == 0:
            messages.append({"role": "system", "content": f"It is turn {turn}."})
            ask(
                actor,
                [{"role": "user", "content": f"Give turn {turn} a title."}],
                system=[billing, text("Titles.")],
            )
    assert reused >= 0.98 * reusable > 30 * 1000


def test_a_miss_names_its_place_as_the_caller_numbers_it(actor):
    def detail(system, remark):
        calling = {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "note", "input": {}}],
        }
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}, text(remark)]}
        return ask(actor, [ASK, calling, result], system=system, max_tokens=1).cache["miss"]["detail"]

    rest = " and so on" * 20
    detail("At 10:40" + rest, "At 10:40" + rest)
    assert detail("At 10:40" + rest, "At 10:41" + rest).startswith("messages[2]")
    assert detail("At 10:41" + rest, "At 10:40" + rest).startswith("system")


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (
            {"type": "image", "source": {}},
            "[An image or a file is left out here: this model reads only text.]",
        ),
        ({"type": "tool_reference", "tool_name": "note"}, "You can call note.\n"),
    ],
)
def test_a_result_that_is_not_text_is_put_into_words(actor, block, words):
    def answer(content):
        use = {"type": "tool_use", "id": "1", "name": "note", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        return ask(actor, [ASK, *turns], max_tokens=1)

    count = prompt_tokens(answer([block]))
    assert answer(words).usage.cache_read_input_tokens == count - 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"output_config": {"format": {"schema": {"type": "wizard"}}}}, "output_config.format"),
    ],
)
def test_errors_have_anthropics_shape(server, changes, cause):
    body = server.post(
        "/v1/messages", status=400, **{"messages": [ASK], "max_tokens": 1, "stream": True} | changes
    )
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert cause in body["error"]["message"]


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "abc"), ({"type": "thinking_turns", "value": 2}, "bc"), (None, "c")]
)
def test_old_thinking_is_cleared_as_asked(keep, kept):
    user = {"role": "user", "content": "hi"}
    turns = [
        [user, {"role": "assistant", "content": [{"type": "thinking", "thinking": each}]}] for each in "abc"
    ]
    edit = {"type": "clear_thinking_20251015", "keep": keep}
    body = {
        "messages": [*(message for turn in turns for message in turn), user],
        "context_management": {"edits": [edit]},
    }
    _, (request,) = read_messages(body, "")
    assert "".join(message.get("reasoning_content", "") for message in request.prompt.chat.messages) == kept
