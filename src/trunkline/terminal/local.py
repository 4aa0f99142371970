"""Replies from an `LLM`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from trunkline.frontend.flags import make_settings
from trunkline.llm import LLM
from trunkline.terminal.interface import ChatModel, Message, ReplyStream, Summary, Words
from trunkline.terminal.screen import Screen


@contextmanager
def load(flags: Mapping[str, Any], options: Mapping[str, Any]) -> Iterator[ChatModel]:
    settings = make_settings(**flags)
    Screen().note(f"Loading {settings.model}...")
    with LLM(**flags) as llm:
        if settings.pin and "prefix" not in options:
            name, *others = llm.pins()
            if others:
                Screen().note(f"[no pin is in use: choose one of {', '.join([name, *others])} with --prefix]")
            else:
                options = {**options, "prefix": name}
        yield ChatModel(settings.model, partial(_answer, llm, options))


def _answer(llm: LLM, options: Mapping[str, Any], messages: Sequence[Message]) -> ReplyStream:
    with llm.stream(messages, **options) as pieces:
        for piece in pieces:
            yield Words(piece.text, piece.reasoning)
            if reply := piece.reply:
                yield Summary(
                    finish_reason=reply.finish_reason,
                    prompt_tokens=len(reply.prompt_token_ids),
                    cached_tokens=reply.cached_tokens,
                    output_tokens=len(reply.token_ids),
                    cache={**asdict(reply.cache), "miss": reply.miss},
                )
