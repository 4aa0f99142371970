"""Trunkline: an LLM server and library that computes each token's state once."""

import importlib
from typing import TYPE_CHECKING, Any

from trunkline.errors import EngineError, RequestError, StartupError, TrunklineError

if TYPE_CHECKING:
    from trunkline.llm import LLM, AsyncLLM, AsyncStream, Completion, ParseError, Piece, Reply, Stream

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncStream",
    "Completion",
    "EngineError",
    "ParseError",
    "Piece",
    "Reply",
    "RequestError",
    "StartupError",
    "Stream",
    "TrunklineError",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, since the command line and the engine's process import this package too.
    if name in __all__:
        return getattr(importlib.import_module("trunkline.llm"), name)
    raise AttributeError(f"module 'trunkline' has no attribute {name!r}")
