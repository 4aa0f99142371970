"""Whatever a protocol's SDK can put in a history is answered, and the model is shown all that it can read."""

import base64
import json

import pytest
from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from tests.server.sdk_samples import samples
from trunkline.errors import RequestError
from trunkline.frontend.chat.unknown_blocks import AUDIO_NOTE, MEDIA_NOTE
from trunkline.frontend.pins.prefix import read_prefix
from trunkline.server.anthropic.routes import read_messages
from trunkline.server.openai.routes import read_chat
from trunkline.server.responses.routes import read_responses
from trunkline.text.calls import ToolCall

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
READERS = {CHAT: read_chat, RESPONSES: read_responses, MESSAGES: read_messages}
ASK = {"role": "user", "content": "Go on."}
PDF = base64.b64encode(b"%PDF-1.7 plain enough").decode()
WORDS = base64.b64encode("Déjà vu".encode()).decode()
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def body_of(path, history):
    return {"input" if path == RESPONSES else "messages": history}


def read(path, history, **fields):
    _, (request,) = READERS[path](body_of(path, history) | fields, "")
    return request


def messages_of(path, *history):
    return read(path, list(history)).prompt.chat.messages


def say(role, *content, **fields):
    return {"role": role, "content": list(content), **fields}


def text(words):
    return {"type": "text", "text": words}


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def calling(*call):
    return turn("assistant", tool_calls=[ToolCall(*call)])


def result(call_id, content):
    return turn("tool", content, tool_call_id=call_id)


def is_reference(item):
    return item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))


SDK_TYPES = [
    (CHAT, ChatCompletionMessageParam),
    (RESPONSES, ResponseInputItemParam),
    (RESPONSES, BetaResponseInputItemParam),
    (MESSAGES, MessageParam),
    (MESSAGES, BetaMessageParam),
]


@pytest.mark.parametrize(
    ("path", "kind"), SDK_TYPES, ids=["chat", "items", "beta items", "blocks", "beta blocks"]
)
def test_all_that_an_sdk_allows_is_read_and_stays_the_same_as_the_history_grows(path, kind):
    entries = [entry for entry in samples(kind) if not is_reference(entry)]
    assert len(entries) > 50
    for entry in entries:
        messages = messages_of(path, ASK, entry, ASK)
        assert messages[0] == messages[-1] == ASK, entry
        assert all(isinstance(each["content"], str) for each in messages), entry
        assert all(isinstance(each["tool_call_id"], str) for each in messages if each["role"] == "tool")
        assert messages_of(path, ASK, entry, ASK, entry, ASK) == [*messages, *messages[1:]], entry


@pytest.mark.parametrize(("path", "kind"), SDK_TYPES[::2], ids=["chat", "beta items", "beta blocks"])
def test_each_type_that_an_sdk_allows_is_answered_and_counted_alike_on_every_route(actor, path, kind):
    def types_of(entry):
        parts = entry["content"] if isinstance(entry.get("content"), list) else []
        return entry.get("role"), entry.get("type"), *(part.get("type") for part in parts)

    entries = {types_of(entry): entry for entry in reversed(samples(kind)) if not is_reference(entry)}
    history = [ASK, *(each for entry in entries.values() for each in (entry, ASK))]
    body = body_of(path, history) | {"max_tokens": 1, "cache_prompt": False}
    usage = actor.post(path, **body)["usage"]
    count = usage.get("prompt_tokens", usage.get("input_tokens"))
    assert actor.post("/tokenize", **body)["count"] == count
    assert actor.post("/v1/cache/explain", **body)["prompt_tokens"] == count
    if path == CHAT:
        assert 0 < actor.post("/v1/prefixes", name="all", messages=history)["tokens"] < count
    else:
        counting = {RESPONSES: "input_tokens", MESSAGES: "count_tokens"}[path]
        assert actor.post(f"{path}/{counting}", **body)["input_tokens"] == count


@pytest.mark.parametrize("path", READERS)
@pytest.mark.parametrize(
    ("part", "shown"),
    [
        ({"type": "refusal", "refusal": "I cannot."}, "I cannot."),
        ({"type": "compaction", "content": "So far.", "encrypted_content": "abc"}, "So far."),
        (IMAGE, MEDIA_NOTE),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, AUDIO_NOTE),
        ({"type": "file", "file": {"file_data": PDF}}, MEDIA_NOTE),
        ({"type": "input_file", "file_id": "file-1"}, MEDIA_NOTE),
        (
            {"type": "input_file", "filename": "a.txt", "file_data": f"data:text/plain;base64,{WORDS}"},
            "<document>\ntitle: a.txt\nDéjà vu\n</document>\n",
        ),
        (
            {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "Body"}},
            "<document>\ntitle: T\ncontext: C\nBody\n</document>\n",
        ),
        (
            {"type": "document", "source": {"type": "content", "content": [text("One"), IMAGE]}},
            f"<document>\nOne\n{MEDIA_NOTE}\n</document>\n",
        ),
        (
            {"type": "document", "title": "T", "source": {"type": "url", "url": "a.pdf"}},
            f"<document>\ntitle: T\nsource: a.pdf\n{MEDIA_NOTE}\n</document>\n",
        ),
        (
            {"type": "search_result", "source": "S", "title": "T", "content": [text("One"), text("Two")]},
            "<document>\ntitle: T\nsource: S\nOne\nTwo\n</document>\n",
        ),
        ({"type": "hologram", "id": "1", "extra": None}, "[hologram]\n"),
        (
            {"type": "hologram", "text": "Hi", "size": 2, "blob": "QUJD" * 500, "frames": [IMAGE]},
            f"[hologram]\nHi\nsize: 2\nblob: {MEDIA_NOTE}\nframes: {MEDIA_NOTE}\n",
        ),
    ],
)
def test_a_part_is_shown_as_its_text_or_as_a_note(path, part, shown):
    for role in ("user", "assistant"):
        assert messages_of(path, say(role, part), ASK) == [turn(role, shown), ASK]


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:,"}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (RESPONSES, {"type": "input_file", "file_data": f"data:application/pdf;base64,{PDF}"}),
        (MESSAGES, IMAGE),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": [IMAGE]}}),
    ],
)
def test_only_the_users_newest_message_is_refused_for_what_the_model_cannot_read(path, part):
    later = [{"type": "tool_result", "tool_use_id": "1"}] if path == MESSAGES else []
    with pytest.raises(RequestError, match=r"^\w+\[1\]\.content\[1\].* reads only text"):
        read(path, [ASK, say("user", text("Look."), part, *later)])
    answer = {
        CHAT: say("tool", part, tool_call_id="1"),
        RESPONSES: {"type": "function_call_output", "call_id": "1", "output": [part]},
        MESSAGES: say("user", {"type": "tool_result", "tool_use_id": "1", "content": [part]}),
    }
    (message,) = messages_of(path, answer[path])
    assert (message["role"], "left out here" in message["content"]) == ("tool", True)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        *((empty, "{}") for empty in (None, "", {})),
        *((same, same) for same in ('{"a": "cut', '{ "a":1 }', "null", "words")),
        *(({"é": [1]}, '{"é": [1]}'), ([1], "[1]"), (0, "0"), (False, "false")),
        *(({"a": "\ud83d"}, '{"a": "\ufffd"}'), (r'{"a": "\ud83d"}', r'{"a": "\ufffd"}')),
    ],
)
def test_an_old_calls_arguments_may_be_anything(given, kept):
    function = {"name": "a b/ç", "arguments": given}
    for path, entry in [
        (CHAT, {"role": "assistant", "tool_calls": [{"function": function}]}),
        (CHAT, {"role": "assistant", "content": None, "function_call": function}),
        (RESPONSES, {"type": "function_call", **function}),
        (MESSAGES, say("assistant", {"type": "tool_use", "id": None, "name": "a b/ç", "input": given})),
    ]:
        assert messages_of(path, entry) == [calling("", "a b/ç", kept)]


@pytest.mark.parametrize(
    ("path", "history", "expected"),
    [
        (
            CHAT,
            [{"role": "tool"}, {"role": "user", "content": None}, {"role": "assistant"}, say("system")],
            [result("", ""), turn("user"), turn("assistant"), turn("system")],
        ),
        (
            CHAT,
            [{"role": "assistant", "tool_calls": [{"id": 7, "function": {"name": None}}] * 2}],
            [turn("assistant", tool_calls=[ToolCall("7", "", "{}")] * 2)],
        ),
        (CHAT, [turn("function", "4", name="add")], [result("", "4") | {"name": "add"}]),
        (CHAT, [turn("assistant", None, refusal="No.")], [turn("assistant", "No.")]),
        (CHAT, [turn("assistant", None, audio={"id": "1"})], [turn("assistant", AUDIO_NOTE)]),
        (
            CHAT,
            [say("assistant", {"type": "thinking", "thinking": [text("Hm.")]}, text("Yes."))],
            [turn("assistant", "Yes.", reasoning_content="Hm.")],
        ),
        (
            CHAT,
            [
                turn(
                    "assistant",
                    tool_calls=[{"id": "1", "type": "custom", "custom": {"name": "f", "input": "a"}}],
                )
            ],
            [calling("1", "f", '{"input": "a"}')],
        ),
        (
            RESPONSES,
            [
                {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": each} for each in "AB"]},
                turn("assistant", "Yes."),
            ],
            [turn("assistant", "Yes.", reasoning_content="A\n\nB")],
        ),
        (
            RESPONSES,
            [
                {
                    "type": "web_search_call",
                    "id": "1",
                    "status": "completed",
                    "action": {"query": "q", "url": None},
                }
            ],
            [
                calling("1", "web_search", '{"action": {"query": "q"}}'),
                result("1", "[The result is left out here.]"),
            ],
        ),
        (
            RESPONSES,
            [{"type": "mcp_call", "id": "1", "name": "add", "arguments": '{"a":1}', "output": "2"}],
            [calling("1", "add", '{"a":1}'), result("1", "2")],
        ),
        (
            RESPONSES,
            [
                {"type": "shell_call", "id": "a", "call_id": "1", "action": {"commands": ["ls"]}},
                {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a\nb", "stderr": ""}]},
                {"type": "computer_call_output", "call_id": "2", "output": {"type": "computer_screenshot"}},
                {"type": "apply_patch_call_output", "call_id": "3", "status": "failed"},
                {"type": "compaction", "encrypted_content": "abc"},
            ],
            [
                calling("1", "shell", '{"action": {"commands": ["ls"]}}'),
                *(result("1", "stdout: a\nb"), result("2", MEDIA_NOTE), result("3", "status: failed")),
                turn("user", "[compaction]\nencrypted_content: [Encrypted content is left out here.]\n"),
            ],
        ),
        (
            MESSAGES,
            [
                say(
                    "assistant",
                    {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "q"}},
                    {
                        "type": "web_search_tool_result",
                        "tool_use_id": "1",
                        "content": [{"title": "T", "url": "U"}],
                    },
                    text("Found."),
                )
            ],
            [
                calling("1", "web_search", '{"query": "q"}'),
                result("1", "title: T\nurl: U"),
                turn("assistant", "Found."),
            ],
        ),
        (
            MESSAGES,
            [say("user", {"type": "tool_result", "content": None}, text("Hi")), say("assistant")],
            [result("", ""), turn("user", "Hi"), turn("assistant")],
        ),
    ],
)
def test_odd_turns_are_passed_on(path, history, expected):
    assert messages_of(path, *history) == expected


def test_a_block_that_is_too_large_to_describe_is_refused_by_name():
    many = [0] * (2**17 + 1)
    for block in ({"type": "hologram", "points": many}, {"type": "tool_use", "input": {"points": many}}):
        with pytest.raises(RequestError, match=r"messages\[0\].content\[0\].* is too long"):
            read(MESSAGES, [say("assistant", block)])


def test_a_last_turn_of_only_thinking_is_answered(actor):
    thought = say("assistant", {"type": "thinking", "thinking": "Hm.", "signature": "s"})
    assert actor.post(MESSAGES, messages=[ASK, thought], max_tokens=1)["usage"]["output_tokens"] == 1


def test_tools_that_a_history_defines_can_be_called_and_a_later_definition_wins():
    def described(request):
        return [
            (tool["function"]["name"], tool["function"]["description"]) for tool in request.prompt.chat.tools
        ]

    old, new, other = ({"name": name, "description": about} for name, about in ("f1", "f2", "g3"))
    found = {"type": "tool_search_output", "tools": [{"type": "function", **new}]}
    update = {
        "type": "configuration_update",
        "tools": {"add": [{"definition": {"type": "function", **other}}]},
        "reasoning": {"effort": "low"},
    }
    request = read(RESPONSES, [ASK, found, found, update], tools=[{"type": "function", **old}])
    assert described(request) == [("f", "2"), ("g", "3")]
    assert request.prompt.chat.thinking.effort == "low"
    old, new, other = (tool | {"input_schema": {}} for tool in (old, new, other))
    added = [{"type": "tool_addition", "tool": {"definition": tool}} for tool in (new, other)]
    assert described(read(MESSAGES, [ASK, say("system", *added)], tools=[old])) == [("f", "2"), ("g", "3")]


def test_a_chat_with_a_thinking_part_is_not_taken_for_anthropics(actor):
    messages = [ASK, say("assistant", {"type": "thinking", "thinking": "Hm."}), turn("tool", "rain")]
    assert (
        actor.post("/tokenize", messages=messages)["count"] == actor.chat(messages)["usage"]["prompt_tokens"]
    )


def chat_holding(odd):
    function = {"name": f"f{odd}", "arguments": {odd: odd}}
    schema = {"properties": {odd: {"description": odd}}, "required": [odd]}
    return {
        "messages": [
            turn("user", f"a{odd}b", name=odd),
            turn("assistant", reasoning_content=odd, tool_calls=[{"id": odd, "function": function}]),
            result(odd, odd),
        ],
        "tools": [{"function": {"name": "f", "description": odd, "parameters": schema}}],
        "chat_template_kwargs": {"note": [odd]},
    }


@pytest.mark.parametrize(("odd", "mended"), [("\ud83d", "\ufffd"), ("\ude00\ud83d\ude00", "\ufffd😀")])
def test_half_an_emoji_becomes_a_replacement_character(actor, odd, mended):
    as_library_reads = [
        read_prefix({"name": "a", **chat_holding(each)}).prompt.chat for each in (odd, mended)
    ]
    assert as_library_reads[0] == as_library_reads[1]
    tokens = actor.http.post("/tokenize", content=json.dumps(chat_holding(odd))).json()["tokens"]
    assert tokens == actor.post("/tokenize", **chat_holding(mended))["tokens"]
    for path in READERS:
        body = body_of(path, [turn("user", odd)]) | {"max_tokens": 1}
        assert actor.http.post(path, content=json.dumps(body)).status_code == 200
        assert actor.http.post(path, content=json.dumps(body | {"cache_salt": odd})).status_code == 400
