"""What the model is asked: a user's prompts, or ones that it writes itself.

A conversation is a generator that yields what to continue and is sent the generated tokens.
"""

import json
from collections.abc import Generator, Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TypeAlias

from trunkline.errors import RequestError, StartupError
from trunkline.records import Tokens
from trunkline.sources.files import read_text
from trunkline.sources.source import ModelSource
from trunkline.text.chat import Chat
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer
from trunkline.training import openers

REPLY_TOKENS = 224
PROMPT_TOKENS = 1024
_QUESTION_TOKENS = 40
# Drafts are mostly used near greedy decoding, but greedy text alone repeats itself and teaches less.
_TEMPERATURES = (0.0, 0.5, 0.7)
_MARK = "\U0010fffd"  # private use: no template writes it, and none strips it

Messages: TypeAlias = list[dict[str, str]]
Prompt: TypeAlias = str | Messages  # text to continue, or a chat to answer


class Turn(NamedTuple):
    prompt: Tokens
    max_tokens: int
    temperature: float
    recorded: bool  # whether the head learns from it


Conversation: TypeAlias = Generator[Turn, list[int], None]


class Prompter:
    def __init__(self, model: ModelSource, context: int) -> None:
        self._tokenizer = load_tokenizer(model, required=True)
        self._template = load_template(model, None)
        self._prompt_tokens = min(PROMPT_TOKENS, context // 2)
        self._reply_tokens = min(REPLY_TOKENS, context // 2)
        self.stop_tokens = self._tokenizer.eos_tokens
        self._has_template = self._accepts([_user("Hello")])
        self._has_system_role = self._accepts([{"role": "system", "content": "Hello"}, _user("Hello")])

    def check(self, prompts: list[Prompt]) -> None:
        """A template refuses a chat for its roles, which should be found before any time is spent."""
        chats = (prompt for prompt in prompts if not isinstance(prompt, str))
        for chat in {tuple(message["role"] for message in chat): chat for chat in chats}.values():
            self._render(chat)

    def from_prompts(
        self, prompts: list[Prompt], random: Random, *, held_out: bool
    ) -> Iterator[Conversation]:
        """Held-out prompts are asked once. The others repeat, at the highest temperature."""
        for prompt in random.sample(prompts, len(prompts)):
            yield self._answer(prompt, 0 if held_out else random.choice(_TEMPERATURES))
        while not held_out:
            for prompt in random.sample(prompts, len(prompts)):
                yield self._answer(prompt, _TEMPERATURES[-1])

    def self_written(self, random: Random, *, held_out: bool) -> Iterator[Conversation]:
        """Held-out conversations have beginnings and topics that no other has."""
        requests, topics = (split(entries)[held_out] for entries in (openers.REQUESTS, openers.TOPICS))
        while True:
            opener = random.choice(requests).replace("{}", random.choice(topics))
            yield self._converse(opener, random, 0 if held_out else random.choice(_TEMPERATURES))

    def encode(self, prompt: Prompt) -> Tokens:
        """Cuts a long prompt in the middle: both of its ends hold a template's markup."""
        is_plain = isinstance(prompt, str) or not self._has_template
        return self._shortened(self._tokenizer.encode(self._render(prompt), add_special_tokens=is_plain))

    def _answer(self, prompt: Prompt, temperature: float) -> Conversation:
        yield Turn(self.encode(prompt), self._reply_tokens, temperature, True)

    def _converse(self, opener: str, random: Random, temperature: float) -> Conversation:
        chat = []
        if self._has_system_role and random.random() < 0.1:
            chat.append({"role": "system", "content": random.choice(openers.SYSTEM_MESSAGES)})
        chat.append((yield from self._finish_question(chat, opener)))
        reply = self._text((yield Turn(self.encode(chat), self._reply_tokens, temperature, True)))
        sequel = random.random()
        if sequel < 0.12:
            chat.append({"role": "assistant", "content": reply})
            chat.append((yield from self._finish_question(chat, random.choice(openers.FOLLOW_UPS))))
            yield from self._answer(chat, temperature)
        elif sequel < 0.27:
            passage = _whole_sentences(reply[: random.randrange(200, 700)])
            yield from self._answer([_user(f"{random.choice(openers.REVISIONS)}\n\n{passage}")], temperature)

    def _finish_question(self, chat: Messages, opener: str) -> Generator[Turn, list[int], dict[str, str]]:
        """Given a prompt that stops inside the user's message, a model writes the rest of that message."""
        text = self._render([*chat, _user(opener + _MARK)]).rpartition(_MARK)[0]
        prompt = self._shortened(self._tokenizer.encode(text, add_special_tokens=not self._has_template))
        rest = yield Turn(prompt, min(_QUESTION_TOKENS, self._reply_tokens), 1.0, False)
        return _user(_whole_sentences(opener + self._text(rest)))

    def _render(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        if self._has_template:
            return self._template.render(Chat(prompt))
        return "".join(f"{message['content']}\n\n" for message in prompt)

    def _accepts(self, chat: Messages) -> bool:
        try:
            return bool(self._template.render(Chat(chat)))
        except RequestError:
            return False

    def _shortened(self, tokens: Tokens) -> Tokens:
        half = self._prompt_tokens // 2
        return tokens if len(tokens) <= self._prompt_tokens else tokens[:half] + tokens[-half:]

    def _text(self, tokens: list[int]) -> str:
        special = self._tokenizer.special_tokens
        return self._tokenizer.decode([token for token in tokens if token not in special])


def split(entries: list[Any]) -> tuple[list[Any], list[Any]]:
    """Those to learn from, and one in twelve to hold out."""
    return [entry for index, entry in enumerate(entries) if index % 12 != 1], entries[1::12]


def read_prompts(path: Path) -> list[Prompt]:
    """Distinct prompts, one a line: a user's message, or JSON with `messages` or `prompt`."""
    lines = {line.strip(): number for number, line in enumerate(read_text(path).split("\n"), 1)}
    lines.pop("", None)
    is_json = path.suffix.lower() in (".jsonl", ".json") or all(line.startswith("{") for line in lines)
    prompts: dict[bytes, Prompt] = {}
    for line, number in lines.items():
        try:
            prompt = _parse(json.loads(line)) if is_json else [_user(line)]
            prompts[json.dumps(prompt, ensure_ascii=False).encode()] = prompt  # refuses a lone surrogate
        except (ValueError, RecursionError) as error:
            raise StartupError(f"{path}, line {number}, is not a JSON prompt: {error}") from None
    if len(prompts) < 2:
        raise StartupError(f"{path} needs at least two different prompts, since some are held out")
    return list(prompts.values())


def _parse(entry: object) -> Prompt:
    match entry:
        case {"prompt": str(text)} if text:
            return text
        case {"messages": list(messages)} if all(map(_is_message, messages)):
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()  # the model writes its own
            if messages:
                return messages
    raise ValueError('give "prompt" as text, or "messages" that each have "role" and "content" as text')


def _is_message(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("role", "content"))


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _whole_sentences(text: str) -> str:
    end = max(map(text.rfind, '.?!"')) + 1
    return (text[:end] if end > len(text) // 3 else text).strip()
