"""One request at a time, with nothing cached: the speed of prefill and of decode."""

from dataclasses import dataclass

from trunkline.bench.client import BenchError, Server
from trunkline.bench.comparison import Figure, Progress, option, silent
from trunkline.bench.prompts import PromptSource

_CHANCE_MATCH_TOKENS = 8  # no random prompt shares this many with an earlier one


@dataclass(frozen=True, slots=True)
class ColdRequest:
    prompt_tokens: int
    first_token_seconds: float
    # None if the whole output came at once, for then prefill cannot be told from decode.
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None


@dataclass(frozen=True, slots=True)
class ColdResult:
    requests: list[ColdRequest]

    def figures(self) -> list[Figure]:
        figures = []
        for request in self.requests:
            length = request.prompt_tokens
            prefill, decode = request.prefill_tokens_per_second, request.decode_tokens_per_second
            first = request.first_token_seconds
            figures += [
                Figure(f"prefill_{length}", f"Prefill {length:,}, tokens/s", prefill, "higher"),
                Figure(f"decode_{length}", f"Decode after {length:,}, tokens/s", decode, "higher"),
                Figure(f"first_token_{length}", f"First token after {length:,}, s", first, "lower"),
            ]
        return figures


@dataclass(frozen=True, slots=True)
class Cold:
    """Prefill and decode speed of one request, with nothing cached."""

    lengths: tuple[int, ...] = option((512, 4096), "Prompt lengths, in tokens.", metavar="N,N")
    output_tokens: int = option(64, "Decoded after each prompt.", min=2)

    def typical_request(self) -> tuple[int, int]:
        return max(self.lengths), self.output_tokens

    def run(self, server: Server, prompts: PromptSource, progress: Progress = silent) -> ColdResult:
        requests = []
        for length in self.lengths:
            reply = server.complete(prompts.generate(length), self.output_tokens)
            if (reply.cached_tokens or 0) >= _CHANCE_MATCH_TOKENS:
                raise BenchError(f"{server.url} had this prompt cached already: use another --seed, or none")
            first, decode_seconds = reply.first_token_seconds, reply.last_token_at - reply.first_token_at
            rates = (length / first, (reply.output_tokens - 1) / decode_seconds) if decode_seconds else ()
            requests.append(ColdRequest(length, first, *rates))
            progress(f"  {length:,} tokens: first token after {first:.3f} s")
        return ColdResult(requests)
