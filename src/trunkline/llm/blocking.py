"""`LLM`, whose calls block."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Any, Literal, Self, overload

from trunkline.engine.client import EngineClient
from trunkline.frontend.generation import Generation
from trunkline.frontend.startup import Frontend
from trunkline.llm.arguments import (
    Batch,
    Format,
    Item,
    ItemOptions,
    Messages,
    ModelPath,
    Prompt,
    read_one,
    read_settings,
    takes_flags,
)
from trunkline.llm.calls import BatchCall, Call, PinCall, StreamCall, Update
from trunkline.llm.core import Core, check_owner
from trunkline.llm.replies import Parsed, Piece, Reply
from trunkline.records import Keep


class Stream(Iterator[Piece[Parsed]]):
    """A reply's pieces. Closing or dropping it cancels the request."""

    def __init__(self, core: Core, item: Item) -> None:
        self._core = core
        self._updates: SimpleQueue[Update] = SimpleQueue()
        self._call = StreamCall(item, self._updates.put)
        weakref.finalize(self, self._call.close)
        with self._call.closed_on_error():
            self._call.start(core)

    def __next__(self) -> Piece[Parsed]:
        check_owner(self._core.owner_pid)
        with self._call.closed_on_error():
            if not self._call.is_closed and (piece := self._call.receive(self._core, self._updates.get())):
                return piece
        raise StopIteration

    def close(self) -> None:
        """Cancels the request. Any thread may call it."""
        self._call.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@takes_flags
class LLM:
    """A model and its cache, in a process of their own. Calls block, and are safe from any thread.

    The arguments are the flags of `trunkline serve` that are not about HTTP. None takes a flag's value from
    the `config` file, or else its default.
    """

    def __init__(self, model: ModelPath | None = None, **settings: Any) -> None:
        self._core = Core(read_settings(model, settings), EngineClient())

    @property
    def _frontend(self) -> Frontend:
        return self._core.frontend

    @overload
    def generate(
        self,
        prompts: Prompt,
        *,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed]: ...
    @overload
    def generate(
        self,
        prompts: Prompt,
        *,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed] | Exception: ...
    @overload
    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed]]: ...
    @overload
    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed] | Exception]: ...
    def generate(
        self,
        prompts: Any,
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool = False,
        **shared: Any,
    ) -> Any:
        """Continues one prompt, or each of a list. A prompt is text or token ids.

        Options are named as in the HTTP API: `max_tokens` (256 by default; None runs to the end of the
        context), `temperature`, `stop`, `seed`, `n`, `logprobs`, `prefix_length` and so on. `response_format`
        may also be a pydantic class, whose instance is then the reply's `parsed`.

        `options` has a dictionary for each prompt, which overrides those. `progress` shows a bar on stderr.
        `return_exceptions` puts a failed prompt's error in its reply's place, and lets the others finish.
        """
        batch = Batch(prompts, shared, options, are_chats=False)
        return self._run(BatchCall(batch, progress=progress, return_exceptions=return_exceptions))

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed]: ...
    @overload
    def chat(
        self,
        messages: Messages,
        *,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> Reply[Parsed] | Exception: ...
    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed]]: ...
    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool,
        response_format: Format[Parsed] = None,
        **shared: Any,
    ) -> list[Reply[Parsed] | Exception]: ...
    def chat(
        self,
        messages: Any,
        *,
        options: ItemOptions = None,
        progress: bool = False,
        return_exceptions: bool = False,
        **shared: Any,
    ) -> Any:
        """Answers one chat, or each of a list. Messages are in OpenAI's format.

        Takes `generate`'s options, with no default limit on `max_tokens`, and the chat route's own:
        `tools`, `tool_choice`, `truncation`, `chat_template_kwargs`, `continue_final_message` and so on.
        """
        batch = Batch(messages, shared, options, are_chats=True)
        return self._run(BatchCall(batch, progress=progress, return_exceptions=return_exceptions))

    def stream(
        self, prompt: Prompt | Messages, *, response_format: Format[Parsed] = None, **options: Any
    ) -> Stream[Parsed]:
        """Answers one chat as `chat` does, or one prompt as `generate` does. The last piece has `reply`."""
        return Stream(self._core, read_one(prompt, {**options, "response_format": response_format}))

    def tokenize(self, prompt: Prompt | Messages, **options: Any) -> list[int]:
        """The ids that `chat` or `generate` would give the model, with these options."""
        return self._core.tokenize(prompt, options)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of these tokens."""
        return self._core.detokenize(token_ids, skip_special_tokens)

    def pin(
        self,
        name: str,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        ttl: float | str | None = None,
        keep: Keep = "device",
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """Computes a prompt or a chat's first messages now, and keeps them. Returns the tokens pinned.

        `generate` and `chat` then take `prefix=name`. Raises `RequestError` if its tier has no room.
        """
        tokens: int = self._run(PinCall(dict(locals())))
        return tokens

    def unpin(self, name: str, *, all_models: bool = False) -> bool:
        """Whether there was a pin of that name. Its tokens stay cached until they are evicted or flushed.

        `all_models` also removes it from what other weights, dtypes or quantizations have stored.
        """
        return bool(self._core.unpin(name, all_models).result().pins)

    def unpin_all(self, *, all_models: bool = False) -> None:
        """Removes every pin, those of `prefix_length` and `cache_control` too."""
        self._core.unpin_all(all_models).result()

    def pins(self) -> dict[str, int]:
        """Each named pin's length in tokens."""
        return self._core.pins()

    def flush(self) -> None:
        """Erases all unpinned state, from every tier."""
        self._core.flush().result()

    def close(self) -> None:
        """Writes the disk tier, if there is one, and stops the engine. Open calls raise `EngineError`."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Call) -> Any:
        ended: SimpleQueue[Generation] = SimpleQueue()
        with closing(call):
            call.start(self._core, ended.put)
            while not call.is_done:
                call.receive(self._core, ended.get())
        return call.result
