"""Plays a trace through the real tree and eviction policy, with no model.

Traces are in Mooncake's format: a JSON object a line, with `input_length` and `hash_ids`.
"""

import json
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from trunkline.cache.eviction.policies import POLICIES
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import ReuseRecord
from trunkline.errors import StartupError
from trunkline.records import Namespace, Tokens

MAX_PROMPT_TOKENS = 2**24
_MAX_CACHE_TOKENS = 2**31 - 1
_PAGE_SIZE = 16  # has no bearing on the hit rate


class TracedPrompt(NamedTuple):
    length: int
    blocks: list[int]  # renumbered from 0, so that each can stand as a token id
    block_size: int

    def tokens(self) -> Tokens:
        """Each block is its number repeated, so prompts share just the tokens that the trace says."""
        tokens = array("i")
        for block in self.blocks:
            tokens += array("i", [block]) * min(self.block_size, self.length - len(tokens))
        return tokens


@dataclass(frozen=True)
class SimulationOutcome:
    cache_tokens: int
    hit_rate: float
    cached_tokens: int
    oversized_requests: int  # longer than the cache


def parse_tokens(text: str) -> int:
    """Tokens in a count such as `1M`, `2.5m`, `500k` or `1,000,000`. The units are powers of 1000."""
    match = re.fullmatch(r"((?:\d{1,3}(?:[,_]\d{3})+|\d+)(?:\.\d+)?)\s*([kmg]?)", text.strip().lower())
    if match is None:
        raise StartupError(f"--cache-tokens takes a count such as 1M, 500k or 1,000,000, not {text!r}")
    count = Decimal(match[1].replace(",", "")) * 1000 ** " kmg".index(match[2] or " ")
    if not 1 <= count <= _MAX_CACHE_TOKENS or count % 1:
        raise StartupError(
            f"--cache-tokens must be a whole number from 1 to {_MAX_CACHE_TOKENS:,}, not {text}"
        )
    return int(count)


def replay(
    prompts: Iterable[TracedPrompt], total_tokens: int, cache_tokens: int, eviction: str
) -> SimulationOutcome:
    """Serves one request at a time. One too long for the cache is a miss: a server would refuse it."""
    # Room that the trace could never fill would only cost memory.
    room = min(cache_tokens, total_tokens)
    cache = PrefixCache(POLICIES[eviction](), lambda: 0.0, device_tokens=room, page_size=_PAGE_SIZE)
    reuse, oversized = ReuseRecord(), 0
    for prompt in prompts:
        if prompt.length > cache_tokens:
            oversized += 1
        elif prompt.length:
            path = cache.acquire(Namespace(), prompt.tokens(), reuse)
            assert path is not None
            path.advance(prompt.length)
            cache.release(path)
    return SimulationOutcome(cache_tokens, reuse.device / total_tokens, reuse.device, oversized)


def read_trace(path: Path, block_size: int) -> list[TracedPrompt]:
    numbers: dict[object, int] = {}
    prompts = []
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for line_number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                try:
                    length, ids = _parse(line, block_size)
                except (ValueError, RecursionError) as error:
                    raise StartupError(f"{path}, line {line_number}: {error}") from None
                blocks = [numbers.setdefault(block, len(numbers)) for block in ids]
                prompts.append(TracedPrompt(length, blocks, block_size))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if not any(prompt.length for prompt in prompts):
        raise StartupError(f"{path} has no requests with any tokens")
    return prompts


def _whole_if_possible(text: str) -> float:
    """Tables with gaps export their integers as 6758.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _parse(line: str, block_size: int) -> tuple[int, list[object]]:
    if "\0" in line:  # as UTF-16 has, which is what PowerShell's > writes
        raise ValueError("not UTF-8 text (it has NUL bytes): save it as UTF-8")
    try:
        request = json.loads(line, parse_float=_whole_if_possible)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON: {error.msg} (column {error.pos + 1}); a trace has one object a line"
        ) from None
    if not isinstance(request, dict):
        raise ValueError("not a JSON object")
    for field in ("input_length", "hash_ids"):
        if field not in request:
            raise ValueError(f"{field} is missing")
    length, ids = request["input_length"], request["hash_ids"]
    if type(length) is not int or not 0 <= length <= MAX_PROMPT_TOKENS:
        raise ValueError(
            f"input_length must be an integer from 0 to {MAX_PROMPT_TOKENS:,}, not {json.dumps(length):.40}"
        )
    if not isinstance(ids, list) or not all(type(block) in (int, str) for block in ids):
        raise ValueError("hash_ids must be a list of integers or strings")
    needed = -(-length // block_size)
    if not length // block_size <= len(ids) <= needed:
        raise ValueError(
            f"input_length {length:,} needs {needed:,} hash_ids at --block-size {block_size}, not {len(ids)}"
        )
    # A last part-block without an id is shared with nothing.
    return length, ids + [object()] * (needed - len(ids))
