"""The 64 clients. Each is a thread with its own dice, and one in three behaves badly."""

import random
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from http.client import HTTPException
from itertools import cycle, islice
from urllib.parse import quote

from tests.soak.asks import (
    COSTLY_SCHEMA,
    FLUSHED,
    STEADY,
    TENANTS,
    Ask,
    Conversation,
    document,
    garbled,
    lone_ask,
    overlong_ask,
    overlong_history,
    turn,
)
from tests.soak.caller import Caller, cached_tokens
from tests.soak.library import STANDING_PINS, DiskPin
from tests.soak.models import POISON
from tests.soak.protocols import RefusedError

CLIENTS = 64
_BEAT_SECONDS = 2.0  # clients wake together, as a new document comes out
_LONGEST_REST_SECONDS = 60.0
_COALESCED_TOKENS = 32  # in one chunk, which a server sends only after a full socket has held it back


class Crowd:
    def __init__(self, nodes, tally, seed, seconds):
        self.nodes, self.tally, self.seed = nodes, tally, seed
        self.longest_stall = max(5.0, min(60.0, seconds / 10))
        self.rest_seconds = min(_LONGEST_REST_SECONDS, seconds / 2)  # or flushes would leave no hits
        self.even_history_share = 0.25 if seconds >= 60 else 0  # each holds up a whole server
        self.leaving = threading.Event()
        self.lingering = []  # connections that are still open, and unread, once their clients have left
        self._began = time.monotonic()
        self._threads = [threading.Thread(target=Client(self, n).run, daemon=True) for n in range(CLIENTS)]
        for thread in self._threads:
            thread.start()

    def beat(self):
        return int((time.monotonic() - self._began) / _BEAT_SECONDS)

    def wait_for_beat(self):
        self.leaving.wait(-(time.monotonic() - self._began) % _BEAT_SECONDS)

    def leave(self):
        self.leaving.set()
        for thread in self._threads:
            thread.join()


class Client:
    def __init__(self, crowd, number):
        self._crowd, self._name = crowd, f"client {number}"
        self._nodes = islice(cycle(crowd.nodes), number, None)
        self._dice = random.Random(f"client {crowd.seed} {number}")
        # What must happen has clients of its own, so that a short soak does not wait for the dice.
        if number % 3 == 0:
            self._acts = [self._hang_up if number % 2 else self._stall]
        elif number in (1, 2):
            self._acts = [self._flush if number == 1 else self._flush_during_a_stream]
        elif number in (4, 5):
            self._acts = [self._squeeze]
        elif number in (7, 8):
            self._acts = [self._break_a_grammar if number == 7 else self._yield_nan_beside_another]
        elif number in (10, 11):
            self._acts = [self._name_a_standing_pin]
        elif number in (13, 14):
            self._acts = [self._outgrow_the_context]
        elif number == 16:
            self._acts = [self._revise_a_pin_on_disk]
        else:
            self._acts = [self._converse] * 6 + [self._pin, self._explain, self._use_a_new_salt]
            self._acts += [self._send_back_other_tokens]

    def run(self):
        crowd = self._crowd
        while not crowd.leaving.is_set():
            dice = random.Random(self._dice.random())  # so that an act cut short does not change the next
            if life := next(self._nodes).life:
                act = dice.choice(self._acts)
                with crowd.tally.noting_faults(f"{life.name}, {self._name}, {act.__name__}"):
                    self._act(act, life, dice)
            crowd.wait_for_beat()

    def _act(self, act, life, dice):
        try:
            with closing(Caller(life, self._crowd.tally)) as caller:
                act(caller, dice)
        except (ConnectionError, HTTPException, RefusedError):
            if not life.killed:
                raise
            caller.count("restarts", "requests cut off")

    def _conversation(self, caller, dice):
        return Conversation(caller.model, dice, self._crowd.seed, self._crowd.beat())

    def _document(self, dice):
        return document(self._crowd.seed, self._crowd.beat() - dice.randrange(4))

    def _converse(self, caller, dice):
        conversation = self._conversation(caller, dice)
        for _ in range(conversation.turns):
            ask = conversation.ask()
            conversation.hear(ask, caller.ask(ask))

    def _send_back_other_tokens(self, caller, dice):
        """The next turn comes before, during or after the reading, and is judged."""
        first = lone_ask(caller.model, dice.choice(TENANTS), dice, self._document(dice))
        body = {"messages": first.messages, **garbled(caller.model)}
        (choice,) = caller.call(first.tenant, "/v1/chat/completions", body)["choices"]
        self._crowd.leaving.wait(dice.choice([0, 0.1, 1, 5]))
        messages = [*first.messages, {"role": "assistant", "content": choice["message"]["content"]}]
        messages.append(first.messages[-1])
        ask = Ask(first.tenant, messages, caller.model.render(messages), seed=dice.getrandbits(32))
        is_read = cached_tokens(caller.ask(ask, judge=True).cache) > len(first.prompt)
        caller.count("calls", "reply read ahead" if is_read else "reply not read in time")

    def _squeeze(self, caller, dice):
        """Its choices outgrow the device tier, so that somebody is preempted."""
        options = {"n": 16, "max_tokens": 80, "seed": dice.getrandbits(32)}
        caller.ask(lone_ask(caller.model, dice.choice(TENANTS), dice, self._document(dice), 400, **options))
        self._crowd.leaving.wait(self._crowd.rest_seconds / 4)

    def _hang_up(self, caller, dice):
        ask = self._conversation(caller, dice).ask()
        caller.begin(replace(ask, max_tokens=100))
        with suppress(TimeoutError):
            return caller.receive(seconds=10 ** dice.uniform(-3, 0.3))
        caller.count("clients", "hung up")

    def _stall(self, caller, dice):
        """Reads nothing of a reply of 200 kB or more. Some come back for it, and it must then be whole."""
        crowd, seed = self._crowd, dice.getrandbits(32)
        options = {"streamed": True, "echo": True, "logprobs": 20, "max_tokens": 40, "seed": seed}
        ask = lone_ask(caller.model, dice.choice(TENANTS), dice, self._document(dice), 200, **options)
        stalled = Caller(caller.life, crowd.tally)
        crowd.lingering.append(stalled)
        stalled.narrow()
        stalled.begin(ask)
        if crowd.leaving.wait(dice.uniform(0.5, 1) * crowd.longest_stall):
            return caller.count("clients", "never read")
        crowd.lingering.remove(stalled)
        with closing(stalled):
            if dice.random() < 0.5:
                return caller.count("clients", "never read")
            caller.count(
                "clients", "filled the socket", stalled.finish(ask).longest_chunk >= _COALESCED_TOKENS
            )

    def _break_a_grammar(self, caller, dice):
        form = {"type": "json_schema", "json_schema": {"name": "words", "schema": COSTLY_SCHEMA}}
        body = {"messages": [self._document(dice)], "response_format": form, "max_tokens": 300}
        body["logit_bias"] = {caller.model.encode('"')[0]: -100}
        caller.send(dice.choice(TENANTS), "/v1/chat/completions", body)
        assert b"could not be held to its schema" in (error := caller.receive([400])[1]), error
        caller.count("faults", "failing grammar")

    def _yield_nan_beside_another(self, caller, dice):
        ask = lone_ask(caller.model, dice.choice(TENANTS), dice, self._document(dice))
        with closing(Caller(caller.life, self._crowd.tally)) as broken:
            broken.send(ask.tenant, "/v1/completions", {"prompt": [*ask.prompt[:-5], POISON, 9]})
            caller.ask(ask, judge=True)
            assert b"not finite" in (error := broken.receive([500])[1]), error
        caller.count("faults", "NaN beside a shared prefix")

    def _pin(self, caller, dice):
        tenant, name = dice.choice(TENANTS), f"pin-{dice.randrange(2)}"
        body = {"name": name, "messages": [self._document(dice)], "ttl": dice.choice([None, 20])}
        if caller.call(tenant, "/v1/prefixes", body, statuses=(200, 409)):
            caller.count("calls", "pin")
            caller.ask(lone_ask(caller.model, tenant, dice, body["messages"][0], seed=dice.getrandbits(32)))
        if dice.random() < 0.7 and caller.call(tenant, f"/v1/prefixes/{name}", None, "DELETE", (200, 404)):
            caller.count("calls", "unpin")

    def _name_a_standing_pin(self, caller, dice):
        """Its tenant is never flushed, so only the others' traffic can have pushed it out of memory."""
        caches = [
            STANDING_PINS[STEADY].ask(caller, dice, field) for field in dice.sample(["prefix", "model"], 2)
        ]
        caller.count("pins on disk", "read after a flood", any(cache["disk"] for cache in caches))
        self._crowd.leaving.wait(self._crowd.rest_seconds / 4)

    def _revise_a_pin_on_disk(self, caller, dice):
        """No other client uses the name, so it must stand for the latest text, and then for nothing."""
        tenant, name = dice.choice(TENANTS), f"notes of {self._name}"
        for _ in range(2):
            pin = DiskPin(tenant, name, [turn("system", dice, dice.randrange(30, 200))])
            if pin.post(caller, statuses=(200, 409)):
                pin.ask(caller, dice)
                caller.count("pins on disk", "written")
        caller.call(tenant, f"/v1/prefixes/{quote(name)}", None, "DELETE", (200, 404))
        caller.call(tenant, "/v1/completions", {"prefix": name, "prompt": "a"}, statuses=(404,))
        self._crowd.leaving.wait(self._crowd.rest_seconds / 4)

    def _outgrow_the_context(self, caller, dice):
        tenant, system = dice.choice(TENANTS), self._document(dice)
        messages = overlong_history(dice, system, is_even=dice.random() < self._crowd.even_history_share)
        for _ in range(2):
            reply = caller.ask(overlong_ask(tenant, dice, messages), judge=True)
            answer = {"role": "assistant", "content": reply.choices[0].text}
            messages = [*messages, answer, turn("user", dice, 20)]
        self._crowd.leaving.wait(self._crowd.rest_seconds / 4)

    def _explain(self, caller, dice):
        ask = self._conversation(caller, dice).ask()
        answer = caller.call(ask.tenant, "/v1/cache/explain", {"messages": ask.messages})
        assert answer["cached_tokens"] <= answer["prompt_tokens"] == len(ask.prompt), f"explained as {answer}"
        caller.count("calls", "explain")

    def _use_a_new_salt(self, caller, dice, tenant=None):
        options = {"fields": {"cache_salt": str(dice.random())}, "seed": dice.getrandbits(32)}
        ask = lone_ask(caller.model, tenant or dice.choice(TENANTS), dice, self._document(dice), **options)
        assert not cached_tokens(caller.ask(ask).cache), "a new salt found cached tokens"
        return ask

    def _flush(self, caller, dice):
        ask = self._use_a_new_salt(caller, dice, FLUSHED)
        caller.call(FLUSHED, "/flush_cache")
        cache = caller.ask(ask).cache
        assert not cached_tokens(cache), f"tokens outlived a flush: {cache}"
        caller.count("calls", "flush")
        self._name_a_pin_after_a_flush(caller, dice)
        self._crowd.leaving.wait(self._crowd.rest_seconds)

    def _flush_during_a_stream(self, caller, dice):
        """The reply is a call, which would be read ahead."""
        options = {"protocol": "chat", "form": "tool", "streamed": True, "max_tokens": 200}
        salt = {"cache_salt": str(dice.random())}
        ask = lone_ask(caller.model, FLUSHED, dice, self._document(dice), **options)
        ask.fields = salt | {"priority": -1}  # or shorter prompts overtake it for minutes
        caller.begin(ask)
        caller.wait_for_headers()
        with closing(Caller(caller.life, self._crowd.tally)) as other:
            other.call(FLUSHED, "/flush_cache")
        caller.finish(ask)
        self._crowd.wait_for_beat()
        cache = caller.call(FLUSHED, "/v1/cache/explain", {"prompt": ask.prompt, **salt})["cache"]
        assert not cached_tokens(cache), f"a stream outlived a flush: {cache}"
        caller.count("faults", "flush during a stream")
        self._name_a_pin_after_a_flush(caller, dice)
        self._crowd.leaving.wait(self._crowd.rest_seconds)

    def _name_a_pin_after_a_flush(self, caller, dice):
        cache = STANDING_PINS[FLUSHED].ask(caller, dice)
        caller.count("pins on disk", "read after a flush", cache["disk"] > 0)
