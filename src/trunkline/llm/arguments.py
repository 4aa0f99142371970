"""Reads the arguments of the library's calls into requests. Nothing here needs the model."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, ValuesView
from functools import cache, cached_property, partial
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, get_origin

import numpy as np

from trunkline.frontend import fields as ft
from trunkline.frontend.chat.conversation import CHAT_FIELDS, Conversation, read_conversation
from trunkline.frontend.flags import advice_on, make_settings
from trunkline.frontend.request import (
    OPTION_FIELDS,
    PROMPT,
    Options,
    Request,
    is_prompt_list,
    naming,
    overridden,
)
from trunkline.llm.replies import Parsed
from trunkline.settings import FLAGS, Settings

if TYPE_CHECKING:
    from trunkline.llm.class_format import ClassFormat

ModelPath: TypeAlias = str | os.PathLike[str]
Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
ItemOptions: TypeAlias = Sequence[Mapping[str, Any] | None] | None
Format: TypeAlias = type[Parsed] | Mapping[str, Any] | None

_Class = TypeVar("_Class", bound=type)
_FLAGS = [flag for flag in FLAGS.values() if flag.scope == "engine" and flag.name != "model"]
_SIGNATURE = Signature(
    [Parameter("model", Parameter.POSITIONAL_OR_KEYWORD, default=None)]
    + [Parameter(flag.name, Parameter.KEYWORD_ONLY, default=None) for flag in _FLAGS]
)
_OPTIONS = ft.record(OPTION_FIELDS)
_MESSAGES = ft.record({"messages": CHAT_FIELDS["messages"]}, required=["messages"])
_CHAT_OPTION_FIELDS = {name: kind for name, kind in CHAT_FIELDS.items() if name != "messages"}
_CHAT_OPTIONS = ft.record(_CHAT_OPTION_FIELDS)
_PROMPT_DEFAULTS = {"max_tokens": 256}


def takes_flags(cls: _Class) -> _Class:
    """For help() and for completion, which would otherwise show only **settings."""
    cls.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    cls.__doc__ = "\n    ".join([cls.__doc__ or "", *(f"{flag.name}: {flag.help}" for flag in _FLAGS)])
    return cls


def read_settings(model: ModelPath | None, settings: Mapping[str, Any]) -> Settings:
    for name in settings:
        if name not in FLAGS:
            raise TypeError(f"unexpected keyword argument {name!r}; {advice_on(name)}")
    arguments = _SIGNATURE.bind(model, **settings)
    arguments.apply_defaults()
    return make_settings(**arguments.arguments)


class Item(NamedTuple):
    """One prompt or chat of a call."""

    request: Request
    format: "ClassFormat | None" = None


class Unread(NamedTuple):
    """An item before it is checked, so that a bad one need not fail the others."""

    read: Callable[[], Item]
    name: str | None  # such as "prompts[2]", if it is one of a list
    has_own_options: bool


class _Checked(NamedTuple):
    options: Options
    chat_fields: Mapping[str, Any]
    format: "ClassFormat | None"


class _Reader:
    """Reads the items of one call. The options that they share are checked once, and at once."""

    def __init__(self, shared: Mapping[str, Any], *, are_chats: bool) -> None:
        self._are_chats = are_chats
        self._shared = shared if are_chats else overridden(_PROMPT_DEFAULTS, shared)
        self._class_format = cache(_class_format)
        self._checked = self._check(self._shared)

    def read(self, given: Any, name: str | None = None, own: Mapping[str, Any] | None = None) -> Item:
        field = "messages" if self._are_chats else "prompt"
        with naming(name, field):
            checked = (
                self._checked
                if own is None
                else self._check(overridden(self._shared, ft.OBJECT.check(own, "options")))
            )
            prompt = _read_chat(given, checked) if self._are_chats else _read_prompt(given, name or field)
        return Item(Request(prompt, checked.options, prompt_field=field, item=name), checked.format)

    def _check(self, given: Mapping[str, Any]) -> _Checked:
        known = OPTION_FIELDS | _CHAT_OPTION_FIELDS if self._are_chats else OPTION_FIELDS
        if unknown := given.keys() - known.keys():
            raise TypeError(f"unknown option {min(unknown, key=str)!r}; the options are {', '.join(known)}")
        kind, format = given.get("response_format"), None
        if isinstance(kind, type) or get_origin(kind) is not None:
            format = self._class_format(kind)
            given = {**given, "response_format": format.as_json}
        return _Checked(Options.pick(_OPTIONS.check(given, "")), _CHAT_OPTIONS.check(given, ""), format)


class Batch:
    """The arguments of `generate` or `chat`. `given` is a list of items, or one item."""

    def __init__(
        self, given: Any, shared: Mapping[str, Any], options: ItemOptions, *, are_chats: bool
    ) -> None:
        self._given = _as_list(given)
        self._shared = shared
        self._options = options
        self._are_chats = are_chats

    @cached_property
    def is_list(self) -> bool:
        """True however many of a list's first items are bad."""
        given = self._given
        if not isinstance(given, list | tuple):
            return False
        if not given:
            return isinstance(given, list) and not self._are_chats
        item_types = (list, tuple) if self._are_chats else (str, list, tuple, np.ndarray)
        return is_prompt_list(given) or any(issubclass(kind, item_types) for kind in set(map(type, given)))

    def split(self) -> list[Unread]:
        """Raises for what the items share."""
        reader = _Reader(self._shared, are_chats=self._are_chats)
        noun, is_list = "chat" if self._are_chats else "prompt", self.is_list
        items = self._given if is_list else [self._given]
        options = [None] * len(items) if self._options is None else self._options
        if not isinstance(options, list | tuple) or len(options) != len(items):
            ft.refuse("options", f"a list of {len(items)}, with a dictionary for each {noun}", options)
        unread = []
        for index, (item, own) in enumerate(zip(items, options, strict=True)):
            name = f"{noun}s[{index}]" if is_list else None
            unread.append(Unread(partial(reader.read, item, name, own), name, own is not None))
        return unread


def read_one(given: Any, options: Mapping[str, Any]) -> Item:
    """For the calls that take either a chat or a prompt."""
    is_chat = _is_chat(given)
    if not is_chat and is_prompt_list(given):
        ft.refuse("prompt", "one text, one list of token ids or one list of messages", given)
    return _Reader(options, are_chats=is_chat).read(given)


def _as_list(given: Any) -> Any:
    """Takes a generator, an array or a table's column too. A whole table would iterate over its headings."""
    if isinstance(given, Iterator | ValuesView):
        return list(given)
    return given.tolist() if hasattr(given, "tolist") else given


def _read_prompt(given: Any, name: str) -> Any:
    if _is_chat(given):
        ft.refuse(name, "text or token ids (messages go to chat)", given)
    if not isinstance(given, Collection) or isinstance(given, Mapping):
        ft.refuse(name, "text or token ids", given)
    return PROMPT.check(given, name)


def _is_chat(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(each, Mapping) for each in given[:2])


def _read_chat(messages: Any, checked: _Checked) -> Conversation:
    fields = _MESSAGES.check({"messages": messages}, "")
    return read_conversation({**checked.chat_fields, **fields, "prefix": checked.options.prefix})


def _class_format(kind: Any) -> "ClassFormat":
    from trunkline.llm.class_format import ClassFormat

    return ClassFormat(kind)
