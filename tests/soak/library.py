"""Pins that are kept on disk, and the asks that name them."""

import random
from typing import NamedTuple

from tests.soak.asks import FLUSHED, STEADY, Ask, turn, vary, words
from tests.soak.caller import cached_tokens

# Its own, or a pin could pass for an ordinary prompt that came back from disk. Asks inherit it from the pin.
_SALT = "library"


class DiskPin(NamedTuple):
    tenant: str
    name: str
    messages: list

    def length(self, model):
        """Its messages' tokens, without the reply's header."""
        header = len(model.render([])) - 1  # but for the start token
        return len(model.render(self.messages)) - header

    def post(self, caller, statuses=(200,)):
        """False if it was refused with another of the `statuses`."""
        body = {"name": self.name, "messages": self.messages, "keep": "disk", "cache_salt": _SALT}
        if reply := caller.call(self.tenant, "/v1/prefixes", body, statuses=statuses):
            assert reply["tokens"] == self.length(caller.model), f"a pin on disk is counted as {reply}"
        return bool(reply)

    def ask(self, caller, dice, field=None):
        """Names it in a request, which is judged and must hit. Returns the reply's `cache`."""
        model, messages = caller.model, [turn("user", dice, 20)]
        ask = Ask(self.tenant, messages, model.render([*self.messages, *messages]))
        ask.named_tokens = self.length(model)
        vary(ask, dice, 8)
        field = field or dice.choice(["prefix", "model"])
        if field == "model" and ask.protocol == "generate":  # which takes no model
            ask.protocol = "chat"
        ask.fields = {field: f"prefix:{self.name}" if field == "model" else self.name}
        cache = caller.ask(ask, judge=True).cache
        assert cached_tokens(cache) >= ask.named_tokens, f"a pin of {ask.named_tokens} tokens gave {cache}"
        caller.count("pins on disk", f"named by {field}")
        return cache

    def check_on_disk(self, caller):
        """For an idle server that has none of it in memory. The shared store must not be needed."""
        cache = self.ask(caller, random.Random(caller.life.name))
        assert cache["disk"] >= self.length(caller.model), f"the disk has lost a pin's state: {cache}"


def _standing_pins():
    """One for each tenant, which every server holds from its first life to the end."""
    dice = random.Random("library")
    manual = [{"role": "system", "content": words(dice, 100)}]
    # So many turns are abridged when a request is rendered after them.
    examples = [turn(role, dice, 4) for role in ["user", "assistant"] * 5]
    return {STEADY: DiskPin(STEADY, "shelf/manual", manual), FLUSHED: DiskPin(FLUSHED, "examples", examples)}


STANDING_PINS = _standing_pins()
