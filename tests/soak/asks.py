"""What clients ask for: conversations about a slowly changing set of documents."""

import random
import string
from dataclasses import dataclass, field

from tests.soak.models import FEW_LETTERS
from tests.soak.tally import PROTOCOLS

# They are their own keys too. The first is never flushed, so that no leak is cleared away.
STEADY, FLUSHED = TENANTS = ("steady", "flushed")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": [1, 22, 333]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
# It outgrows the limits of the soak's servers.
COSTLY_SCHEMA = {"type": "string", "pattern": r"^(?:\S+\s+){0,49}\S+$", "maxLength": 400}
_DOCUMENTS = 24  # in use at a time: with their salts and tenants, many times what memory holds
_MOST_TURNS = 3
CONTEXT_TOKENS = 2048  # which is all of a server's cache
_CHAT_PROTOCOLS = ("chat", "responses", "messages")


@dataclass
class Ask:
    tenant: str
    messages: list
    prompt: list
    protocol: str = "completions"
    streamed: bool = False
    max_tokens: int = 8
    letters: str = string.ascii_lowercase  # a reply is biased to these, so that its text gives its tokens
    n: int = 1
    logprobs: int | None = 0  # alternatives; without scores a reply is greedy
    echo: bool = False
    form: str | None = None  # "schema" or "tool"
    seed: int = 0
    fields: dict = field(default_factory=dict)  # those that every protocol takes, such as cache_salt
    named_tokens: int = 0  # of the prompt, which are not sent: they are those of the pin that `fields` name


def words(dice, length):
    return "".join(dice.choices(string.ascii_lowercase + " ", k=length)).strip() + "."


def turn(role, dice, length):
    return {"role": role, "content": words(dice, length)}


def vary(ask, dice, max_tokens, protocols=PROTOCOLS):
    """Chooses its protocol, and whether it is streamed and scored."""
    ask.protocol, ask.streamed = dice.choice(protocols), dice.random() < 0.5
    ask.logprobs = dice.choice([None, 0]) if ask.protocol in ("chat", "completions") else None
    ask.max_tokens, ask.seed = max_tokens, dice.getrandbits(32)


def document(seed, number):
    dice = random.Random(f"document {seed} {number}")
    return {"role": "system", "content": words(dice, dice.randrange(30, 480))}


def garbled(model):
    """Options for a reply of stray bytes. Their text has other tokens, so the reply is read ahead."""
    return {"max_tokens": 12, "temperature": 0, "logit_bias": {model.encode("é")[1]: 100}}


def lone_ask(model, tenant, dice, system, length=20, **options):
    messages = [system, turn("user", dice, length)]
    return Ask(tenant, messages, model.render(messages), **options)


def overlong_ask(tenant, dice, messages):
    """Its prompt is known only once the reply says how many messages were left out."""
    ask = Ask(tenant, messages, [], fields={"truncation": "auto"})
    vary(ask, dice, 8, _CHAT_PROTOCOLS)
    return ask


def overlong_history(dice, system, *, is_even):
    """An even one is cut to over half of the context. The other loses one huge turn, and is then cheap."""
    lengths = [130] * 16 if is_even else [CONTEXT_TOKENS, 20, 20, 20]
    turns = [turn(("user", "assistant")[number % 2], dice, length) for number, length in enumerate(lengths)]
    return [system, *turns, turn("user", dice, 20)]


class Conversation:
    """`newest` numbers the latest document. Recent ones are the most asked about."""

    def __init__(self, model, dice, seed, newest):
        self._model, self._dice = model, dice
        self._tenant = dice.choice(TENANTS)
        self._salt = {"cache_salt": "pepper"} if dice.random() < 0.15 else {}
        self._messages = [document(seed, newest - int(_DOCUMENTS * dice.random() ** 3))]
        self.turns = dice.randint(1, _MOST_TURNS)

    def ask(self):
        dice = self._dice
        messages = [*self._messages, {"role": "user", "content": words(dice, dice.randrange(4, 60))}]
        ask = Ask(
            self._tenant, messages, self._model.render(messages), logprobs=None, fields=dict(self._salt)
        )
        ask.protocol = dice.choice([*PROTOCOLS, "chat", "completions"])
        ask.streamed = dice.random() < 0.5
        ask.max_tokens = dice.choice([1, 4, 8, 12, 24, 64])
        ask.letters = dice.choice([FEW_LETTERS, ask.letters])
        ask.seed = dice.getrandbits(32)
        if dice.random() < 0.15:
            ask.fields |= {
                "prefix_length": dice.randrange(1, len(ask.prompt)),
                "prefix_ttl": dice.randint(1, 9),
            }
        elif dice.random() < 0.05:
            ask.fields["cache_prompt"] = False
        if dice.random() < 0.1:
            ask.fields["priority"] = dice.choice([-1, 1])
        if ask.protocol in ("chat", "completions"):
            ask.logprobs = dice.choice([None, 0, 0, 3])
            ask.n = dice.choice([1, 1, 1, 3])
            ask.echo = ask.protocol == "completions" and ask.logprobs == 3
        if ask.protocol == "chat" and dice.random() < 0.3:
            ask.form, ask.logprobs, ask.max_tokens = dice.choice(["schema", "tool"]), 0, 200
        return ask

    def hear(self, ask, reply):
        if not ask.form:
            text = reply.choices[0].text[-ask.max_tokens :]
            self._messages = [*ask.messages, {"role": "assistant", "content": text}]
