import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.support import Server, cached

HELLO = [{"role": "user", "content": "héllo"}]


def test_replies_fit_the_official_types_and_a_stream_matches_the_whole(server, client):
    body = {"messages": HELLO, "seed": 5, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 3}
    whole = ChatCompletion.model_validate(server.post("/v1/chat/completions", **body))
    (choice,) = whole.choices
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [
        3
    ] * whole.usage.completion_tokens

    usage = {"include_usage": True}
    *chunks, last = server.stream("/v1/chat/completions", **body, stream_options=usage, return_progress=True)
    assert all(ChatCompletionChunk.model_validate(chunk).usage is None for chunk in chunks)
    assert last["choices"] == []
    assert last["cache"]["device"] == cached(last) >= whole.usage.prompt_tokens - 1

    with client.chat.completions.stream(model="any", **body, extra_body={"return_progress": True}) as stream:
        for _ in stream:
            pass
        (streamed,) = stream.current_completion_snapshot.choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
    assert [e.bytes for e in streamed.logprobs.content] == [e.bytes for e in choice.logprobs.content]


def test_messages_become_the_templates_text(server):
    def render(messages, **body):
        return server.post(
            "/detokenize", tokens=server.post("/tokenize", messages=messages, **body)["tokens"]
        )

    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    chat = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": None},
    ]
    start = "<s><|turn|>system\na b</s>\n<|turn|>assistant\n"
    assert render(chat, add_generation_prompt=False) == {"prompt": f"{start}</s>\n"}
    assert render(chat[:1], chat_template_kwargs={"opening": "Well"}) == {"prompt": f"{start}Well"}
    chat[1]["content"] = "So"
    assert render(chat, continue_final_message=True) == {"prompt": f"{start}So"}


def test_chat_runs_to_the_end_of_the_context(server, client):
    messages = [{"role": "user", "content": "x" * 1990}]
    reply = client.chat.completions.create(model="any", messages=messages, extra_body={"ignore_eos": True})
    assert reply.usage.total_tokens == client.models.list().data[0].max_model_len == 2048
    assert reply.choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="any", messages=messages * 2)
    assert refusal.value.code == "context_length_exceeded"


def test_a_real_model_answers_and_its_next_turn_reuses_the_first():
    with Server("HuggingFaceTB/SmolLM2-135M-Instruct", "--cache-tokens", 512) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        first = server.chat(messages, max_tokens=60)
        (choice,) = first["choices"]
        assert "Paris" in choice["message"]["content"]
        assert choice["finish_reason"] == "stop"
        second = server.chat([*messages, choice["message"], {"role": "user", "content": "And of Spain?"}])
        assert cached(second) >= first["usage"]["total_tokens"] - 1
