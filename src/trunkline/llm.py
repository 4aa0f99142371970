"""`LLM`: Trunkline as a Python library."""

import os
import queue
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any, Self, TypeAlias, overload

from trunkline.engine.client import EngineClient
from trunkline.errors import EngineError
from trunkline.frontend.chat.calls import write_call
from trunkline.frontend.chat.conversation import CHAT_FIELDS, Conversation, read_conversation
from trunkline.frontend.fields import record
from trunkline.frontend.flags import make_settings
from trunkline.frontend.generation import FinishReason, Generation
from trunkline.frontend.pins.names import ANY_PIN_NAME
from trunkline.frontend.pins.prefix import read_prefix
from trunkline.frontend.prepare import PreparedRequest, new_request_id
from trunkline.frontend.request import (
    OPTION_FIELDS,
    PROMPT,
    Options,
    Request,
    is_prompt_list,
    labelled_error,
    naming,
)
from trunkline.frontend.startup import Frontend, start_frontend
from trunkline.messages import Event, Pins, Stop, Unpin
from trunkline.records import CacheUsage, Keep, Score, SpeculationCounts
from trunkline.settings import FLAGS
from trunkline.text.reply import as_message

_Path: TypeAlias = str | os.PathLike[str]
_Prompt: TypeAlias = str | Sequence[int]
_Messages: TypeAlias = Sequence[Mapping[str, Any]]

_OPTIONS = record(OPTION_FIELDS)
_CHAT = record(CHAT_FIELDS, required=["messages"])
_ARGUMENTS = [flag for flag in FLAGS.values() if flag.scope == "engine" and flag.name != "model"]
_SIGNATURE = Signature(
    [Parameter("model", Parameter.POSITIONAL_OR_KEYWORD, default=None)]
    + [Parameter(flag.name, Parameter.KEYWORD_ONLY, default=None) for flag in _ARGUMENTS]
)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One continuation of a prompt."""

    text: str
    token_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason
    logprobs: list[Score] | None  # one for each token, if asked for
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as an assistant's message takes them


@dataclass(frozen=True, kw_only=True)
class Reply(Completion):
    """The answer to one prompt. It reads as the first of its `n` choices."""

    choices: list[Completion]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Score] | None  # for each prompt token but the first, if asked for
    cache: CacheUsage
    speculation: SpeculationCounts = field(default_factory=SpeculationCounts)
    miss: dict[str, Any] | None = None  # why the prompt did not simply extend what was cached

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that were not computed on this request's account."""
        return self.cache.cached_tokens


class LLM:
    """A model and its cache, in a process of their own. Calls block, and are safe from any thread.

    The arguments are the flags of `trunkline serve` that are not about HTTP. None takes a flag's value from
    the `config` file, or else its default.
    """

    # For help() and for completion, which would otherwise show only **settings.
    __signature__ = _SIGNATURE
    __doc__ = "\n    ".join([__doc__ or "", *(f"{flag.name}: {flag.help}" for flag in _ARGUMENTS)])

    def __init__(self, model: _Path | None = None, **settings: Any) -> None:
        arguments = _SIGNATURE.bind(model, **settings)
        arguments.apply_defaults()
        self._started = frontend = start_frontend(make_settings(**arguments.arguments), EngineClient())
        self._owner_pid = os.getpid()
        # Neither the thread nor the finalizer refers to self, so a forgotten LLM still stops its engine.
        reader = threading.Thread(target=_read_reports, args=[frontend], name="trunkline", daemon=True)
        reader.start()
        self._stop = weakref.finalize(self, _stop, frontend, reader, self._owner_pid)

    @property
    def _frontend(self) -> Frontend:
        # A fork copies no threads, so nobody would send a child's requests or read their answers.
        if os.getpid() != self._owner_pid:
            raise EngineError(
                f"this LLM belongs to process {self._owner_pid} and cannot be used in a forked child: "
                "call it from threads, or make an LLM in the child"
            )
        return self._started

    @overload
    def generate(self, prompts: _Prompt, **options: Any) -> Reply: ...
    @overload
    def generate(self, prompts: Sequence[_Prompt], **options: Any) -> list[Reply]: ...
    def generate(self, prompts: Any, **options: Any) -> Reply | list[Reply]:
        """Continues one prompt, or each of a list. A prompt is text or token ids.

        Options are named as in the HTTP API: `max_tokens` (256 by default; None runs to the end of the
        context), `temperature`, `stop`, `seed`, `n`, `logprobs`, `prefix_length` and so on.
        """
        checked = _read_options({"max_tokens": 256} | options)
        if isinstance(prompts, list) and not prompts:
            return []
        if not is_prompt_list(prompts):
            return self._answer([Request(PROMPT.check(prompts, "prompt"), checked)])[0]
        items = {f"prompts[{index}]": prompt for index, prompt in enumerate(prompts)}
        return self._answer(
            [Request(PROMPT.check(prompt, item), checked, item=item) for item, prompt in items.items()]
        )

    @overload
    def chat(self, messages: _Messages, **options: Any) -> Reply: ...
    @overload
    def chat(self, messages: Sequence[_Messages], **options: Any) -> list[Reply]: ...
    def chat(self, messages: Any, **options: Any) -> Reply | list[Reply]:
        """Answers one chat, or each of a list. Messages are in OpenAI's format.

        Takes `generate`'s options, with no default limit on `max_tokens`, and the chat route's own:
        `tools`, `tool_choice`, `truncation`, `chat_template_kwargs`, `continue_final_message` and so on.
        """
        chat_options = {name: options.pop(name) for name in CHAT_FIELDS if name in options}
        checked = _read_options(options)
        if not is_prompt_list(messages):
            return self._answer([_read_chat(messages, chat_options, checked, None)])[0]
        return self._answer(
            [
                _read_chat(chat, chat_options, checked, f"chats[{index}]")
                for index, chat in enumerate(messages)
            ]
        )

    def pin(
        self,
        name: str,
        prompt: _Prompt | None = None,
        *,
        messages: _Messages | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        ttl: float | str | None = None,
        keep: Keep = "device",
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """Computes a prompt or a chat's first messages now, and keeps them. Returns the tokens pinned.

        `generate` and `chat` then take `prefix=name`. Raises `RequestError` if its tier has no room.
        """
        prefix = read_prefix(dict(locals()))
        (generation,) = self._run([self._frontend.preparer.prepare_pin(prefix, "")])
        return len(generation.prompt)

    def unpin(self, name: str, *, all_models: bool = False) -> bool:
        """Whether there was a pin of that name. Its tokens stay cached until they are evicted or flushed.

        `all_models` also removes it from what other weights, dtypes or quantizations have stored.
        """
        command = Unpin(new_request_id(), "", ANY_PIN_NAME.check(name, "name"), all_models)
        return bool(self._frontend.dispatcher.ask(command, Pins).result().pins)

    def unpin_all(self, *, all_models: bool = False) -> None:
        """Removes every pin, those of `prefix_length` and `cache_control` too."""
        self._frontend.dispatcher.ask(Unpin(new_request_id(), "", None, all_models), Pins).result()

    def pins(self) -> dict[str, int]:
        """Each named pin's length in tokens."""
        dispatcher = self._frontend.dispatcher
        dispatcher.check_open()
        return {pin.name: len(pin.tokens) for pin in dispatcher.pins.of("")}

    def flush(self) -> None:
        """Erases all unpinned state, from every tier."""
        self._frontend.dispatcher.flush("").result()

    def close(self) -> None:
        """Writes the disk tier, if there is one, and stops the engine. Open calls raise `EngineError`."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, requests: list[Request]) -> list[Reply]:
        jobs = list(self._frontend.prepare_each(requests))
        return [_make_reply(generation) for generation in self._run(jobs)]

    def _run(self, jobs: list[PreparedRequest]) -> list[Generation]:
        dispatcher = self._frontend.dispatcher
        ended: queue.SimpleQueue[Generation] = queue.SimpleQueue()

        def listen(generation: Generation, event: Event | None) -> None:
            if generation.ended:
                ended.put(generation)

        try:
            generations = [dispatcher.submit(job, listen) for job in jobs]
            for _ in jobs:
                if (generation := ended.get()).error:
                    raise labelled_error(generation.request, generation.error)
                self._frontend.read_ahead.offer(generation)
            return generations
        finally:  # also on KeyboardInterrupt
            for job in jobs:
                dispatcher.abort(job)


def _read_options(options: dict[str, Any]) -> Options:
    if unknown := options.keys() - OPTION_FIELDS.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(OPTION_FIELDS)}")
    return Options.pick(_OPTIONS.check(options, ""))


def _read_chat(messages: Any, chat_options: Mapping[str, Any], options: Options, item: str | None) -> Request:
    with naming(item, "messages"):
        checked = _CHAT.check({**chat_options, "messages": messages}, "")
        conversation = read_conversation({**checked, "prefix": options.prefix})
    return Request(conversation, options, prompt_field="messages", item=item)


def _make_reply(generation: Generation) -> Reply:
    scored = generation.request.options.logprobs is not None
    prompt = generation.request.prompt
    custom_tools = prompt.tool_use.custom if isinstance(prompt, Conversation) else ()
    choices = []
    for choice in generation.choices:
        _, tokens, scores, _, reason = choice.take()
        assert reason is not None
        message = as_message(choice.parts)
        calls = [write_call(call, custom_tools) for call in message.get("tool_calls", ())]
        choices.append(
            Completion(
                text=message["content"],
                token_ids=tokens,
                finish_reason=reason,
                logprobs=list(scores) if scored else None,
                reasoning=message.get("reasoning_content", ""),
                tool_calls=calls,
            )
        )
    return Reply(
        **vars(choices[0]),
        choices=choices,
        prompt_token_ids=generation.prompt.tolist(),
        prompt_logprobs=None if generation.prompt_scores is None else list(generation.prompt_scores),
        cache=generation.cache,
        speculation=generation.speculation,
        miss=generation.miss,
    )


def _read_reports(frontend: Frontend) -> None:
    try:
        while True:
            frontend.dispatcher.dispatch(frontend.engine.receive())
    except EngineError as error:
        frontend.dispatcher.close(str(error))
    finally:
        frontend.dispatcher.close("the thread that reads the engine's reports has failed")
        frontend.engine.close()


def _stop(frontend: Frontend, reader: threading.Thread, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child is exiting; the engine is its parent's
        return
    frontend.engine.send(Stop())
    if threading.current_thread() is not reader:  # the garbage collector can run on any thread
        frontend.dispatcher.close("this LLM is closed")
        reader.join()
