"""An `Ask` in each protocol's words, and its reply read back into one shape."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from tests.soak.asks import SCHEMA

TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA, "strict": True}}]
_FORMS = {
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}},
    "tool": {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
}


class RefusedError(AssertionError):
    """An error in a stream, or a 503: what a dying server may still say."""


@dataclass
class Choice:
    text: str = ""  # or a call's arguments
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)


@dataclass
class Reply:
    choices: dict = field(default_factory=lambda: defaultdict(Choice))
    cache: dict | None = None
    prompt_tokens: int | None = None
    longest_chunk: int = 0  # in tokens


def write(ask, model):
    """The route and the body."""
    sampling = {"temperature": 0 if ask.logprobs is None else 0.8, "seed": ask.seed}
    if not ask.form:
        sampling["logit_bias"] = dict.fromkeys(model.encode(ask.letters), 100)
    body, prompt = ask.fields | {"stream": ask.streamed}, ask.prompt[ask.named_tokens :]
    if ask.protocol == "generate":
        sampling["max_new_tokens"] = ask.max_tokens
        return "/generate", body | {"input_ids": prompt, "sampling_params": sampling}
    body = {"model": model.name} | body | sampling
    if ask.protocol == "responses":
        return "/v1/responses", body | {"input": ask.messages, "max_output_tokens": ask.max_tokens}
    body["max_tokens"] = ask.max_tokens
    if ask.protocol == "messages":
        first, *rest = ask.messages
        if first["role"] != "system":
            return "/v1/messages", body | {"messages": ask.messages}
        return "/v1/messages", body | {"system": first["content"], "messages": rest}
    body |= {"n": ask.n, "return_token_ids": True}
    if ask.protocol == "completions":
        return "/v1/completions", body | {"prompt": prompt, "logprobs": ask.logprobs, "echo": ask.echo}
    body |= {"messages": ask.messages, "logprobs": ask.logprobs is not None, "top_logprobs": ask.logprobs}
    return "/v1/chat/completions", body | _FORMS.get(ask.form, {})


def read(ask, model, data):
    reply = Reply()
    for event in _events(ask, data.decode()):
        _READERS[ask.protocol](event, reply)
        reply.cache = event.get("cache", reply.cache)
    if ask.protocol in ("responses", "messages"):
        reply.choices[0].tokens = model.encode(reply.choices[0].text)
    return reply


def _events(ask, text):
    if not ask.streamed:
        return [json.loads(text)]
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    if ask.protocol not in ("responses", "messages"):
        assert lines.pop() == "[DONE]", "a stream ended without [DONE]"
    events = [json.loads(line) for line in lines]
    for event in events:
        if error := event.get("response", event).get("error"):
            raise RefusedError(f"an error in a stream: {error}")
    return events


def _read_openai(event, reply):
    for part in event["choices"]:
        choice, scores = reply.choices[part["index"]], part["logprobs"] or {}
        message = part.get("message") or part.get("delta") or {}
        choice.text += part.get("text") or message.get("content") or ""
        choice.text += "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
        choice.tokens += part["token_ids"]
        choice.scores += [entry["logprob"] for entry in scores.get("content", ())]
        choice.scores += [score for score in scores.get("token_logprobs", ()) if score is not None]
        reply.longest_chunk = max(reply.longest_chunk, len(part["token_ids"]))
    if event.get("usage"):
        reply.prompt_tokens = event["usage"]["prompt_tokens"]


def _read_responses(event, reply):
    if event.get("type") == "response.output_text.delta":
        reply.choices[0].text += event["delta"]
    elif (response := event.get("response", event)).get("usage"):
        whole = response["output"][0]["content"][0]["text"]
        assert response is event or whole == reply.choices[0].text, "the deltas do not add up to the response"
        reply.choices[0].text = whole
        reply.cache, reply.prompt_tokens = response["cache"], response["usage"]["input_tokens"]


def _read_messages(event, reply):
    for block in event.get("content") or [event.get("delta", {})]:
        reply.choices[0].text += block.get("text", "")
    if usage := event.get("usage"):
        reply.prompt_tokens = sum(count for name, count in usage.items() if name.endswith("input_tokens"))


def _read_generate(event, reply):
    reply.choices[0] = Choice(event["text"], event["output_ids"])
    reply.prompt_tokens = event["meta_info"]["prompt_tokens"]


_READERS = {
    "chat": _read_openai,
    "completions": _read_openai,
    "responses": _read_responses,
    "messages": _read_messages,
    "generate": _read_generate,
}
