import json
from typing import Literal

from pydantic import BaseModel

from tests.server.actor import ARGUMENTS, LINE, REASONING, save_actor
from tests.server.support import save_tiny_chat_model, wait_until
from tests.text.families import TOOLS
from trunkline import LLM

ASK = {"role": "user", "content": "Weather?"}
SETTINGS = {"device": "cpu", "dtype": "float32", "threads": 1, "cache_tokens": 4096}


class Answer(BaseModel):
    sure: Literal[True]


def test_a_reply_holds_reasoning_and_calls_that_can_be_sent_back(tmp_path):
    with LLM(save_actor(tmp_path), **SETTINGS) as llm:
        first = llm.chat([ASK], tools=TOOLS)
        assert (first.reasoning, first.text, first.finish_reason) == (REASONING, LINE, "tool_calls")
        assert tuple(call["function"]["arguments"] for call in first.tool_calls) == ARGUMENTS
        turn = {"role": "assistant", "content": LINE, "reasoning": REASONING, "tool_calls": first.tool_calls}
        result = {"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "rain"}
        # The actor spells its second call's marker in pieces, so the reply is read ahead.
        wait_until(lambda: llm._frontend.dispatcher.stats.prefill_tokens > len(first.prompt_token_ids))
        second = llm.chat([ASK, turn, result], tools=TOOLS)
        assert second.cached_tokens >= len(first.prompt_token_ids) + len(first.token_ids) - 1
        assert second.miss is None

        pieces = list(llm.stream([ASK], tools=TOOLS))
        assert "".join(piece.reasoning for piece in pieces) == REASONING
        assert "".join(piece.text for piece in pieces) == LINE
        calls = [call for piece in pieces for call in piece.tool_calls]
        assert tuple(call["function"]["arguments"] for call in calls) == ARGUMENTS
        assert calls == pieces[-1].reply.tool_calls

        called = llm.chat([ASK], tools=TOOLS, tool_choice="required", response_format=list[int])
        assert (called.finish_reason, called.parsed) == ("tool_calls", None)
        assert llm.chat([ASK], response_format=Answer).parsed == Answer(sure=True)


def test_speculation_changes_no_structured_answer(tmp_path):
    item = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}, "required": ["colour"]}
    schema = {"type": "array", "items": item | {"additionalProperties": False}, "minItems": 8, "maxItems": 8}
    options = {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "temperature": 0,
    }
    prompts = [
        '[{"colour": "blue"}, {"colour": "grey", "size": 1}]',
        '{"colour": "red"}]</s>{"colour": "red"}',
    ]
    replies = {}
    for speculate in ("off", "lookup"):
        with LLM(save_tiny_chat_model(tmp_path), speculate=speculate, **SETTINGS) as llm:
            replies[speculate] = llm.generate(prompts, **options)
    for plain, drafted in zip(*replies.values(), strict=True):
        assert drafted.token_ids == plain.token_ids
        assert len(json.loads(drafted.text)) == 8
        assert drafted.speculation.acceptance_length > 1
