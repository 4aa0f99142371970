"""One connection to one life of a server. Every reply is checked, and a sample goes to the judge."""

import json
import random
import socket
import time
from http.client import HTTPConnection

from tests.soak import protocols
from tests.soak.asks import CONTEXT_TOKENS, SCHEMA
from tests.soak.tally import HANG_SECONDS
from trunkline.records import CACHE_SOURCES

_JUDGED_SHARE = 0.1
_JUDGED_AT_FIRST = 2  # of each protocol and each source, whatever the share


class Caller:
    def __init__(self, life, tally):
        self.life, self.model, self._tally = life, life.model, tally
        self._http = HTTPConnection(*life.address, timeout=HANG_SECONDS)

    def close(self):
        self._http.close()

    def count(self, group, name, amount=1):
        self._tally.count(self.model.name, group, name, amount)

    def narrow(self):
        """Small packets and a small window keep the kernel's buffers at both ends to about 100 kB."""
        self._http.sock = narrow = socket.socket()
        narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        narrow.connect(self.life.address)

    def send(self, tenant, route, body, method="POST"):
        self._http.request(method, route, json.dumps(body).encode(), {"x-api-key": tenant})

    def wait_for_headers(self):
        self._http.sock.recv(1, socket.MSG_PEEK)

    def receive(self, statuses=(200,), seconds=HANG_SECONDS):
        """The status and the body. Keep-alives do not put off the TimeoutError."""
        deadline, data = time.monotonic() + seconds, bytearray()
        self._http.sock.settimeout(seconds)
        with self._http.getresponse() as response:
            while piece := response.read1(2**16):
                data += piece
                if time.monotonic() > deadline:
                    raise TimeoutError
            if response.length:
                raise ConnectionError("the reply was cut short")
        if response.status not in statuses:
            kind = protocols.RefusedError if response.status == 503 else AssertionError
            raise kind(f"status {response.status}: {data.decode()}")
        return response.status, data

    def call(self, tenant, route, body=None, method="POST", statuses=(200,)):
        """None for an allowed status other than 200."""
        self.send(tenant, route, body or {}, method)
        status, data = self.receive(statuses)
        return json.loads(data) if status == 200 else None

    def begin(self, ask):
        if ask.form == "tool":  # the server words the tools' description itself
            body = {"messages": ask.messages, "tools": protocols.TOOLS}
            ask.prompt = self.call(ask.tenant, "/tokenize", body)["tokens"]
        self.send(ask.tenant, *protocols.write(ask, self.model))

    def finish(self, ask, *, judge=False):
        reply = protocols.read(ask, self.model, self.receive()[1])
        sources = [source for source in CACHE_SOURCES if reply.cache[source]]
        kinds = [ask.protocol, *sources]
        is_rare = any(self._tally.counted(self.model.name, "checked", k) < _JUDGED_AT_FIRST for k in kinds)
        try:
            if "truncation" in ask.fields:
                ask.prompt = self._shortened_prompt(ask, reply.cache["truncated_messages"])
            self._check_shape(ask, reply)
            if judge or is_rare or random.Random(ask.seed).random() < _JUDGED_SHARE:
                self.model.judge(ask, reply.choices[ask.seed % ask.n])
                for kind in kinds:
                    self.count("checked", kind)
        except AssertionError as error:
            options = {name: value for name, value in vars(ask).items() if name not in ("messages", "prompt")}
            raise AssertionError(f"{error}; {len(ask.prompt)} tokens, {options}, {reply.cache}") from None
        self._count_features(ask, reply)
        self.life.answered.append(ask)
        return reply

    def ask(self, ask, *, judge=False):
        self.begin(ask)
        return self.finish(ask, judge=judge)

    def _shortened_prompt(self, ask, left_out):
        system, *history = ask.messages
        assert 0 < left_out < len(history), f"{left_out} of {len(history)} messages were left out"
        assert history[left_out]["role"] == "user", "a turn was cut in two"
        prompt = self.model.render([system, *history[left_out:]])
        assert len(prompt) + ask.max_tokens <= CONTEXT_TOKENS, "the cut leaves no room for the reply"
        return prompt

    def _check_shape(self, ask, reply):
        assert sorted(reply.choices) == list(range(ask.n)), "choices are missing"
        assert reply.prompt_tokens == len(ask.prompt), f"the prompt is counted as {reply.prompt_tokens}"
        most_cached = len(ask.prompt) if ask.fields.get("cache_prompt", True) else 0
        assert cached_tokens(reply.cache) <= most_cached, "too many tokens are counted as cached"
        for choice in reply.choices.values():
            if ask.logprobs is not None:
                scores = len(choice.tokens) + (len(ask.prompt) - 1) * ask.echo
                assert len(choice.scores) == scores, "scores are missing"
            if ask.form:
                sizes = SCHEMA["properties"]["size"]["enum"]
                allowed = [{"ok": ok, "size": size} for ok in (True, False) for size in sizes]
                assert json.loads(choice.text) in allowed, f"{choice.text} does not fit the schema"
            else:
                text = choice.text[-ask.max_tokens :] if ask.echo else choice.text
                assert len(text) == ask.max_tokens, f"the text is {text!r}"
                assert self.model.encode(text) == choice.tokens, "the text and the tokens differ"

    def _count_features(self, ask, reply):
        self.count("answers", ask.protocol + " streamed" * ask.streamed)
        for source in CACHE_SOURCES:
            self.count("cached tokens", source, reply.cache[source])
        features = {
            "n": ask.n > 1,
            "logprobs": ask.logprobs is not None,
            "echo": ask.echo,
            "schema": ask.form == "schema",
            "tool": ask.form == "tool",
            "salt": "cache_salt" in ask.fields,
            "truncation": "truncation" in ask.fields,
            "unnamed pin": "prefix_length" in ask.fields and reply.cache["pinned_tokens"] > 0,
        }
        for name, is_present in features.items():
            self.count("with", name, is_present)


def cached_tokens(cache):
    return sum(cache[source] for source in CACHE_SOURCES)
