"""What passes between `RetrievalClient` and its process. A slice of items goes out, and outcomes return."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

InputType: TypeAlias = Literal["query", "document"]


@dataclass(frozen=True)
class RetrievalInfo:
    max_tokens: int
    dimensions: int | None  # None for a rerank model


@dataclass(frozen=True)
class Task:
    """What to do with each text of a request."""

    truncate: bool = False
    query: str | None = None  # that a rerank model scores the text against
    max_document_tokens: int | None = None
    input_type: InputType | None = None  # chooses among an embedding model's own prompts
    dimensions: int | None = None
    normalize: bool = False  # to unit length, even if the model does not
    base64: bool = False


@dataclass(frozen=True)
class Item:
    task: Task
    text: str


@dataclass(frozen=True)
class Slice:
    """Items that are computed together. They may be of several requests."""

    items: list[Item]
    beside_streams: bool


@dataclass(frozen=True)
class Output:
    tokens: int
    truncated: bool
    embedding: bytes = b""  # as JSON, which is too slow to write beside the streams
    score: float = 0.0


@dataclass(frozen=True)
class TooLong:
    size: str  # such as "300 tokens"


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome: TypeAlias = Output | TooLong | Failure
