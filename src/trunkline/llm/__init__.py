"""Trunkline as a Python library.

`LLM` and `AsyncLLM` differ only in how they wait. Both read their arguments with `arguments`, and drive one
of `calls` on a `Core`.
"""

from trunkline.llm.awaited import AsyncLLM, AsyncStream
from trunkline.llm.blocking import LLM, Stream
from trunkline.llm.replies import Completion, ParseError, Piece, Reply

__all__ = ["LLM", "AsyncLLM", "AsyncStream", "Completion", "ParseError", "Piece", "Reply", "Stream"]
