"""Which replica was sent a prompt's beginning. Only hashes are kept, so a flush has no text to erase here."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import pydantic_core
import xxhash
from sortedcontainers import SortedList  # type: ignore[import-untyped]

from trunkline.text.surrogates import mend_escapes

BLOCK_BYTES = 16  # of a prompt, for each hash
HASH_BYTES = 2
_READ_BYTES = 2**20  # a body's beginning is enough to place it, and takes milliseconds to parse
_MOST_VALUES = 2**15
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", "text", "input_ids")
_MARKUP_FIELDS = {"type", "role", "cache_control", "prompt_cache_breakpoint"}  # they vary as text does not
_CAPACITY_BYTES = 128 * 2**20
_ENTRY_BYTES = 400  # Python's own, for each prompt


class Signature(NamedTuple):
    """Prompts that begin alike have hashes that begin alike."""

    namespace: tuple[str, str]  # the tenant, and a hash of the salt
    hashes: bytes


def sign_body(tenant: str, body: bytes | bytearray) -> Signature:
    """For any protocol's body. One that cannot be read has no hashes: its replica says what is wrong."""
    try:
        mend_escapes(head := bytearray(body[:_READ_BYTES]))
        text = head.decode("utf-8-sig", "ignore")
        fields = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        fields = None
    if not isinstance(fields, dict) or fields.get("cache_prompt") is False:
        return Signature((tenant, ""), b"")
    hashes = b"".join(
        xxhash.xxh3_64_digest(text[start : start + BLOCK_BYTES])[:HASH_BYTES]
        for text in _texts([fields.get(name) for name in _PROMPT_FIELDS])
        for start in range(0, len(text), BLOCK_BYTES)
    )
    return Signature((tenant, xxhash.xxh3_64_hexdigest(str(fields.get("cache_salt") or "").encode())), hashes)


def sign_label(tenant: str, label: str) -> Signature:
    """For requests that their client groups by a label of its own."""
    return Signature((tenant, "labels"), xxhash.xxh3_128_digest(label.encode()))


def _texts(parts: list[Any]) -> Iterator[bytes]:
    """Their strings and lists of token ids, in order."""
    stack = parts[::-1]
    for _ in range(_MOST_VALUES):
        if not stack:
            return
        match value := stack.pop():
            case str():
                yield value.encode()
            case [int(), *_]:
                yield pydantic_core.to_json(value)
            case list():
                stack += reversed(value)
            case dict():
                stack += (value[name] for name in sorted(value.keys() - _MARKUP_FIELDS, reverse=True))


class Affinity:
    """The signatures sent to each replica, sorted, so that the closest to a new one is its neighbour."""

    def __init__(self, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        self._sent: dict[tuple[Hashable, tuple[str, str]], SortedList[bytes]] = {}
        self._by_age: OrderedDict[tuple[Hashable, Signature], None] = OrderedDict()
        self._free_bytes = capacity_bytes

    def shared_blocks(self, replica: Hashable, signature: Signature) -> int:
        neighbours = self._neighbours(replica, signature)
        return max((_shared_bytes(signature.hashes, each) for each in neighbours), default=0) // HASH_BYTES

    def remember(self, replica: Hashable, signature: Signature) -> None:
        if not signature.hashes:
            return
        for earlier in self._neighbours(replica, signature):
            if signature.hashes.startswith(earlier):  # the conversation's last turn, which this one covers
                self._forget(replica, signature._replace(hashes=earlier))
        self._sent.setdefault((replica, signature.namespace), SortedList()).add(signature.hashes)
        self._by_age[replica, signature] = None
        self._free_bytes -= len(signature.hashes) + _ENTRY_BYTES
        while self._free_bytes < 0:
            self._forget(*next(iter(self._by_age)))

    def _neighbours(self, replica: Hashable, signature: Signature) -> list[bytes]:
        if not (sent := self._sent.get((replica, signature.namespace))):
            return []
        place = sent.bisect_right(signature.hashes)
        return list(sent[max(place - 1, 0) : place + 1])

    def _forget(self, replica: Hashable, signature: Signature) -> None:
        sent = self._sent[replica, signature.namespace]
        sent.remove(signature.hashes)
        if not sent:
            del self._sent[replica, signature.namespace]
        del self._by_age[replica, signature]
        self._free_bytes += len(signature.hashes) + _ENTRY_BYTES


def _shared_bytes(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return size - (difference.bit_length() + 7) // 8
