"""The stored form of state, whatever the store: segments, their keys and their payloads.

A sequence is cut every `SEGMENT_TOKENS`. Each segment's key hashes its tokens and its parent's key, and
the first one's parent is a root that hashes the fingerprint and the namespace. A key therefore stands
for everything that the KV depends on. Keys are SHA-256 because tenants choose what goes into them.
"""

import hashlib
import io
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from torch import Tensor

from trunkline.records import Namespace, Tokens, common_length

FORMAT_VERSION = 1  # of keys, payloads and the index together
SEGMENT_TOKENS = 128
ID_BYTES = 4
MOST_HEADER_BYTES = 2**14
_DTYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int8: "I8"}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class DamagedPayloadError(Exception):
    """What was read is not what was written under that key."""


class Segment(NamedTuple):
    key: bytes
    parent: bytes
    start: int  # the position of its first token
    ids: bytes  # its tokens, as int32

    @classmethod
    def under(cls, parent: bytes, start: int, ids: bytes) -> "Segment":
        return cls(hashlib.sha256(b"segment" + parent + ids).digest(), parent, start, ids)

    @property
    def length(self) -> int:
        return len(self.ids) // ID_BYTES

    @property
    def end(self) -> int:
        return self.start + self.length

    def head(self, length: int) -> "Segment":
        return Segment.under(self.parent, self.start, self.ids[: length * ID_BYTES])

    def common_length(self, sibling: "Segment") -> int:
        return common_length(self.ids, sibling.ids)


def owner_of(tenant: str) -> bytes:
    """Stands for the tenant in a store, so that a flush can find its segments."""
    return hashlib.sha256(json.dumps(tenant).encode()).digest()


def cut(fingerprint: bytes, namespace: Namespace, tokens: Tokens) -> Iterator[Segment]:
    """Lazy, so that a miss hashes only one segment."""
    root = json.dumps([FORMAT_VERSION, fingerprint.hex(), *namespace])
    parent = hashlib.sha256(b"root" + root.encode()).digest()
    for start in range(0, len(tokens), SEGMENT_TOKENS):
        segment = Segment.under(parent, start, tokens[start : start + SEGMENT_TOKENS].tobytes())
        yield segment
        parent = segment.key


def encode(segment: Segment, state: list[Tensor]) -> list[memoryview]:
    """The pieces of a safetensors file, in order. They share `state`'s memory.

    The safetensors library would copy every byte, and has no way to read into our own buffers.
    """
    body = [memoryview(segment.ids), *(_memory(pool.contiguous()) for pool in state)]
    return [memoryview(_header(segment, state, body)), *body]


def decode(source: io.RawIOBase | io.BufferedIOBase, segment: Segment, state: list[Tensor]) -> None:
    """Fills `state`, which is contiguous and has `segment.length` tokens, or raises.

    Nothing that was read is parsed: the header must equal the one that `encode` would give these bytes.
    """
    header = bytearray(len(_header(segment, state, [])))
    ids = bytearray(len(segment.ids))
    body = [memoryview(ids), *map(_memory, state)]
    for piece in [memoryview(header), *body]:
        if source.readinto(piece) != len(piece):
            raise DamagedPayloadError("it is truncated")
    if ids != segment.ids or header != _header(segment, state, body):
        raise DamagedPayloadError("its checksum or its key does not match")


def trim(payload: bytes, segment: Segment, length: int) -> list[memoryview]:
    """The payload of `segment.head(length)`. Shapes come from the header, so any model's will do."""
    with _parsing():
        fields = _read_header(io.BytesIO(payload))
        pools = [fields[name] for name in fields if name.startswith("pool.")]
        if any(min(pool["shape"]) < 1 or math.prod(pool["shape"]) > len(payload) for pool in pools):
            raise DamagedPayloadError("its shapes do not fit its size")
        state = [torch.empty(pool["shape"], dtype=_DTYPES[pool["dtype"]]) for pool in pools]
    decode(io.BytesIO(payload), segment, state)
    return encode(segment.head(length), [pool[:length] for pool in state])


def read_ids(source: BinaryIO) -> bytes:
    """The token ids that a payload claims to hold. Only its key can show that they are right."""
    with _parsing():
        (length,) = _read_header(source)["tokens"]["shape"]
        if not 0 < length <= SEGMENT_TOKENS or len(ids := source.read(length * ID_BYTES)) < length * ID_BYTES:
            raise DamagedPayloadError("it is truncated")
        return ids


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedPayloadError("its header cannot be read") from None


def _read_header(source: BinaryIO) -> Any:
    return json.loads(source.read(min(int.from_bytes(source.read(8), "little"), MOST_HEADER_BYTES)))


def _memory(pool: Tensor) -> memoryview:
    return pool.view(torch.uint8).view(-1).numpy().data


def _header(segment: Segment, state: list[Tensor], body: list[memoryview]) -> bytes:
    checksum = xxhash.xxh3_128()
    for piece in body:
        checksum.update(piece)
    metadata = {"version": str(FORMAT_VERSION), "key": segment.key.hex(), "xxh3_128": checksum.hexdigest()}
    offset = len(segment.ids)
    fields: dict[str, object] = {
        "__metadata__": metadata,
        "tokens": {"dtype": "I32", "shape": [segment.length], "data_offsets": [0, offset]},
    }
    for number, pool in enumerate(state):
        fields[f"pool.{number}"] = {
            "dtype": _DTYPE_NAMES[pool.dtype],
            "shape": list(pool.shape),
            "data_offsets": [offset, offset + pool.nbytes],
        }
        offset += pool.nbytes
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
