"""Whether a pinned prefix outlasts unrelated traffic, beside one that is not pinned."""

import math
from dataclasses import dataclass

from trunkline.bench.client import BenchError, Server, TimedReply
from trunkline.bench.comparison import Figure, Progress, option, silent
from trunkline.bench.prompts import PromptSource, TokenPrompt


@dataclass(frozen=True, slots=True)
class PinnedResult:
    traffic_tokens: int
    granted_tokens: int | None  # earlier runs' pins count against the server's budget until they expire
    pinned_reused_tokens: int | None
    pinned_first_token_seconds: float
    control_reused_tokens: int | None
    control_first_token_seconds: float

    def figures(self) -> list[Figure]:
        pinned_wait, control_wait = self.pinned_first_token_seconds, self.control_first_token_seconds
        return [
            Figure("granted_tokens", "Pinned: tokens granted", self.granted_tokens),
            Figure("pinned_reused_tokens", "Pinned: tokens reused", self.pinned_reused_tokens, "higher"),
            Figure("pinned_first_token", "Pinned: first token, s", pinned_wait, "lower"),
            Figure("control_reused_tokens", "Not pinned: tokens reused", self.control_reused_tokens),
            Figure("control_first_token", "Not pinned: first token, s", control_wait, "lower"),
            Figure("traffic_tokens", "Unrelated tokens in between", self.traffic_tokens),
        ]


@dataclass(frozen=True, slots=True)
class Pinned:
    """What is left of a pinned prefix after the cache is flooded. Quickest on a server with a small cache."""

    prefix_tokens: int = option(180, "Pinned with prefix_length.")
    question_tokens: int = option(32, "Follow the prefix.")
    traffic_ratio: float = option(
        4.0, "Unrelated tokens, as a multiple of the cache.", flags=["--traffic"], metavar="R"
    )
    request_tokens: int = option(512, "Of each unrelated prompt.")
    cache_tokens: int | None = option(None, "The cache's size, if /server_info does not say.")
    pin_seconds: int = option(3600, "The pin's prefix_ttl, which must outlast the traffic.")

    def typical_request(self) -> tuple[int, int]:
        return self.prefix_tokens + self.question_tokens, 1

    def cache_tokens_of(self, server: Server) -> int:
        if tokens := self.cache_tokens or server.cache_tokens:
            return tokens
        raise BenchError(f"{server.url} does not give its cache's size at /server_info: use --cache-tokens")

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> PinnedResult:
        cache_tokens = self.cache_tokens_of(server)
        pinned, control = prompts.generate(self.prefix_tokens), prompts.generate(self.prefix_tokens)
        pin = {"prefix_length": self.prefix_tokens, "prefix_ttl": self.pin_seconds}

        def ask(prefix: TokenPrompt, **fields: int) -> TimedReply:
            return server.complete(prefix + prompts.generate(self.question_tokens), 1, **fields)

        granted_tokens = ask(pinned, **pin).pinned_tokens
        ask(control)
        traffic_tokens = self._flood(server, prompts, cache_tokens, progress)
        pinned_reply, control_reply = ask(pinned, **pin), ask(control)
        return PinnedResult(
            traffic_tokens=traffic_tokens,
            granted_tokens=granted_tokens,
            pinned_reused_tokens=pinned_reply.cached_tokens,
            pinned_first_token_seconds=pinned_reply.first_token_seconds,
            control_reused_tokens=control_reply.cached_tokens,
            control_first_token_seconds=control_reply.first_token_seconds,
        )

    def _flood(self, server: Server, prompts: PromptSource, cache_tokens: int, progress: Progress) -> int:
        # A pin yields to a request that cannot fit beside it, and that is not what is measured here.
        length = min(self.request_tokens, math.ceil(cache_tokens / 4))
        requests = math.ceil(self.traffic_ratio * cache_tokens / length)
        for sent in range(requests):
            if sent % math.ceil(requests / 10) == 0:
                progress(f"  unrelated traffic: {sent * length:,} of {requests * length:,} tokens")
            server.complete(prompts.generate(length), 1)
        return requests * length
