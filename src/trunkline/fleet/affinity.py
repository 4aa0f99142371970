"""Remembers which replica got which prompt prefix. It keeps only hashes, so a flush has nothing to erase."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import pydantic_core
import xxhash
from cachetools import FIFOCache
from sortedcontainers import SortedList

from trunkline.settings import MODEL_MARK
from trunkline.text.surrogates import mend_escapes

BLOCK_BYTES = 16  # of a prompt, for each hash
HASH_BYTES = 2
_READ_BYTES = 2**20  # the start of a body is enough to route it, and takes milliseconds to parse
_MAX_VALUES = 2**15
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", "text", "input_ids")
# These can differ while the prompt is the same.
_MARKUP_FIELDS = {"type", "role", "cache_control", "prompt_cache_breakpoint"}
_PIN_HASHES = 64  # so that a pin that is named weighs as 4 KiB of text would
_CAPACITY_BYTES = 128 * 2**20
_ENTRY_BYTES = 400  # Python's overhead for each prompt


class Signature(NamedTuple):
    """A prompt as one hash for each block of its text, so prompts with a common prefix share hashes."""

    namespace: tuple[str, str]  # the tenant, and a hash of the salt
    hashes: bytes
    names_pin: bool = False


def body_signature(tenant: str, body: bytes | bytearray) -> Signature:
    """Takes any protocol's body. An unreadable one gets no hashes, and its replica reports the error."""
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
    namespace = tenant, xxhash.xxh3_64_hexdigest(str(fields.get("cache_salt") or "").encode())
    if (name := _pin_name(fields)) is None:
        return Signature(namespace, hashes)
    return Signature(namespace, xxhash.xxh3_64_digest(name.encode()) * _PIN_HASHES + hashes, names_pin=True)


def _pin_name(fields: dict[str, Any]) -> str | None:
    if isinstance(model := fields.get("model"), str) and model.startswith(MODEL_MARK):
        return model.removeprefix(MODEL_MARK)
    return name if isinstance(name := fields.get("prefix"), str) else None


def label_signature(tenant: str, label: str) -> Signature:
    """For requests that their client groups by a label of its own."""
    return Signature((tenant, "labels"), xxhash.xxh3_128_digest(label.encode()))


def _texts(parts: list[Any]) -> Iterator[bytes]:
    """Yields the strings and the lists of token ids in `parts`, in order."""
    stack = parts[::-1]
    for _ in range(_MAX_VALUES):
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


class Affinity(FIFOCache[tuple[Hashable, Signature], int]):
    """Maps each (replica, signature) to its size in bytes, and evicts the oldest.

    It also keeps each replica's signatures sorted, so that the best match for a new one is a neighbour.
    """

    def __init__(self, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        super().__init__(capacity_bytes, getsizeof=int)
        self._sent: dict[tuple[Hashable, tuple[str, str]], SortedList[bytes]] = {}

    def shared_blocks(self, replica: Hashable, signature: Signature) -> int:
        neighbours = self._neighbours(replica, signature)
        return max((_shared_bytes(signature.hashes, each) for each in neighbours), default=0) // HASH_BYTES

    def remember(self, replica: Hashable, signature: Signature) -> None:
        if not signature.hashes:
            return
        for earlier in self._neighbours(replica, signature):
            if signature.hashes.startswith(earlier):  # the conversation's last turn, which this one covers
                del self[replica, Signature(signature.namespace, earlier)]
        self[replica, signature._replace(names_pin=False)] = len(signature.hashes) + _ENTRY_BYTES
        self._sent.setdefault((replica, signature.namespace), SortedList()).add(signature.hashes)

    def _neighbours(self, replica: Hashable, signature: Signature) -> list[bytes]:
        if not (sent := self._sent.get((replica, signature.namespace))):
            return []
        index = sent.bisect_right(signature.hashes)
        return list(sent[max(index - 1, 0) : index + 1])

    def __delitem__(self, key: tuple[Hashable, Signature]) -> None:
        super().__delitem__(key)
        replica, (namespace, hashes, _) = key
        self._sent[replica, namespace].remove(hashes)
        if not self._sent[replica, namespace]:
            del self._sent[replica, namespace]


def _shared_bytes(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return size - (difference.bit_length() + 7) // 8
