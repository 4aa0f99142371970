"""The internal `Request`, into which every protocol and `LLM` translate theirs, and its fields' checks."""

import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, TypeAlias, get_origin, get_type_hints

import numpy as np

from trunkline.errors import GenerationError, RequestError, TrunklineError
from trunkline.frontend import fields as ft
from trunkline.frontend.answer_formats import ANSWER_FORMAT_FIELDS, read_answer_format
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.chat.tools import RESPONSE_FORMAT
from trunkline.frontend.pins.names import ANY_PIN_NAME, read_pin_name
from trunkline.messages import MAX_CHOICES
from trunkline.records import MAX_SALT_CHARS, MAX_TOP_LOGPROBS, Namespace, Tokens
from trunkline.text.grammar.answers import AnswerFormat

MAX_PROMPTS = 2048
_UNLIMITED = 2**63 - 1
_MAX_TOTAL_CHOICES = 4096
_MAX_TOTAL_LISTED = 2**21  # biases or stop tokens, of which the engine holds a copy for each choice
BANNED = -100.0  # as a logit bias
_LLAMA_CPP_PENALTY_WINDOW = 64

_LENGTH = ft.converted(ft.integer(-1, _UNLIMITED), lambda given: _UNLIMITED if given < 0 else given)
_BIAS = ft.number(-100, 100)
_MAX_LISTED = 2**19  # twice the largest vocabulary
_BIASES = ft.at_most(_MAX_LISTED, ft.OBJECT, maxProperties=_MAX_LISTED)
_PAIR = ft.satisfying(
    lambda value: isinstance(value, list | tuple) and len(value) == 2, "a token id and a bias", type="array"
)
_BIAS_PAIRS = ft.list_of(_PAIR, 0, _MAX_LISTED)
_STOP = ft.string(0, 1024)
_STOPS = ft.string_or(ft.converted(_STOP, lambda stop: [stop]), ft.list_of(_STOP, 0, 256))


def _check_logit_bias(value: Any, name: str) -> dict[int, float]:
    """llama.cpp also takes a list of pairs, and false for a ban."""
    biases = {}
    is_list = isinstance(value, list | tuple)
    for token, bias in _BIAS_PAIRS.check(value, name) if is_list else _BIASES.check(value, name).items():
        if not re.fullmatch(r"[0-9]{1,9}", str(token)):
            ft.refuse(name, "keyed by token ids", token)
        biases[int(token)] = BANNED if bias is False else _BIAS.check(bias, f"{name}.{token}")
    return biases


_BIAS_SCHEMA = {
    "propertyNames": {"pattern": "^[0-9]{1,9}$"},
    "additionalProperties": {"anyOf": [_BIAS.schema, {"const": False}]},
}
_LOGIT_BIAS = ft.FieldType(
    _check_logit_bias, {"anyOf": [{**(_BIASES.schema or {}), **_BIAS_SCHEMA}, _BIAS_PAIRS.schema]}
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to answer a prompt. The fields that a request gives directly are annotated with a `FieldType`.

    The fields for which a model may have its own defaults are None if the request left them out.
    """

    max_tokens: Annotated[int | None, _LENGTH] = None  # None runs to the end of the context
    min_tokens: Annotated[int, ft.integer(0)] = 0
    n: Annotated[int, ft.integer(1, MAX_CHOICES)] = 1
    temperature: Annotated[float | None, ft.number(0, 100)] = None
    top_k: Annotated[int | None, ft.integer(-1)] = None
    top_p: Annotated[float | None, ft.number(0, 1)] = None
    min_p: Annotated[float | None, ft.number(0, 1)] = None
    seed: Annotated[int | None, ft.integer(-(2**63), 2**64 - 1)] = None
    presence_penalty: Annotated[float | None, ft.number(-2, 2)] = None
    frequency_penalty: Annotated[float | None, ft.number(-2, 2)] = None
    repetition_penalty: Annotated[float | None, ft.number(0.01, 100)] = None
    repeat_last_n: Annotated[int | None, ft.integer(-1)] = None  # the penalties' window; -1 is all tokens
    logit_bias: Annotated[Mapping[int, float], _LOGIT_BIAS] = field(default_factory=dict)
    stop: Annotated[Sequence[str], ft.converted(_STOPS, lambda stops: [stop for stop in stops if stop])] = ()
    stop_token_ids: Annotated[Sequence[int], ft.at_most(_MAX_LISTED, ft.TOKEN_IDS)] = ()
    include_stop_str_in_output: Annotated[bool, ft.BOOLEAN] = False
    ignore_eos: Annotated[bool, ft.BOOLEAN] = False
    add_special_tokens: Annotated[bool, ft.BOOLEAN] = True  # to text prompts; a chat template writes its own
    skip_special_tokens: Annotated[bool, ft.BOOLEAN] = True
    logprobs: Annotated[int | None, ft.integer(0, MAX_TOP_LOGPROBS)] = None
    prompt_logprobs: Annotated[int | None, ft.integer(0, MAX_TOP_LOGPROBS)] = None
    answer_format: AnswerFormat | None = None
    priority: Annotated[int, ft.integer(-ft.INT32_MAX - 1)] = 0
    prefix: Annotated[str | None, ANY_PIN_NAME] = None  # the named pin that comes before the prompt
    cache_salt: Annotated[str, ft.string(0, MAX_SALT_CHARS)] = ""
    cache_prompt: Annotated[bool, ft.BOOLEAN] = True
    prefix_length: Annotated[int, ft.integer(0)] = 0
    prefix_ttl: Annotated[float, ft.SECONDS] = 3600.0

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens must be at most max_tokens, which is {self.max_tokens}"
            raise RequestError(f"{message}, not {self.min_tokens}", "min_tokens")

    @classmethod
    def pick(cls, checked: Mapping[str, Any], format_field: str = "response_format") -> Self:
        """Takes the options out of a checked body, which may have other fields too.

        `format_field` is the route's own name for "response_format", for errors.
        """
        given = {**with_our_names(checked), "prefix": read_pin_name(checked)}
        own = {name: given[name] for name in _OWN_FIELDS if given.get(name) is not None}
        return cls(**own, answer_format=read_answer_format(checked, format_field))


_OWN_FIELDS: dict[str, ft.FieldType] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
    if get_origin(hint) is Annotated
}
# Every server's names for our options. If a request has several, the first that is listed counts.
OPTION_NAMES = {
    "max_tokens": (
        *("max_completion_tokens", "max_output_tokens", "max_tokens"),
        *("max_new_tokens", "n_predict", "num_predict"),
    ),
    "min_tokens": ("min_tokens", "min_new_tokens"),
    "n": ("n", "n_cmpl"),
    "seed": ("seed", "sampling_seed"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "stop": ("stop_sequences", "stop"),
    "include_stop_str_in_output": ("include_stop_str_in_output", "no_stop_trim"),
}
_OUR_NAME = {name: ours for ours, names in OPTION_NAMES.items() for name in names}
_LLAMA_CPP_LENGTH = ft.converted(ft.integer(-2, _UNLIMITED), lambda given: _UNLIMITED if given < 0 else given)
OPTION_FIELDS = {
    **_OWN_FIELDS,
    **{name: _OWN_FIELDS[ours] for name, ours in _OUR_NAME.items()},
    **dict.fromkeys(["n_predict", "num_predict"], _LLAMA_CPP_LENGTH),  # -2 is "until the context is full"
    "response_format": RESPONSE_FORMAT,
    **ANSWER_FORMAT_FIELDS,
}
# Options that every protocol accepts under all of their names, even if its own specification lacks them.
SHARED_OPTION_FIELDS = {
    name: kind
    for name, kind in OPTION_FIELDS.items()
    if _OUR_NAME.get(name, name)
    not in ("n", "logprobs", "prompt_logprobs", "add_special_tokens", "response_format")
}


def with_our_names(checked: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the options that a checked body has under other servers' names."""
    renamed = {name: value for name, value in checked.items() if name not in _OUR_NAME}
    for name, ours in _OUR_NAME.items():
        if checked.get(name, []) != []:  # an empty list of stops hides no other
            renamed.setdefault(ours, checked[name])
    if checked.get("repeat_penalty", 1) != 1 and "repetition_penalty" not in checked:
        renamed.setdefault("repeat_last_n", _LLAMA_CPP_PENALTY_WINDOW)
    return renamed


def overridden(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """An option replaces its default, whatever name each of them has."""
    given = {_OUR_NAME.get(name, name) for name in options}
    return {name: value for name, value in defaults.items() if _OUR_NAME.get(name, name) not in given} | {
        **options
    }


Prompt: TypeAlias = "str | Tokens | Conversation"


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    options: Options
    tenant: str = ""
    prompt_field: str = "prompt"  # the prompt's name in the caller's body, for errors
    opening: Tokens = field(default_factory=lambda: array("i"))  # a pin's, before a prompt that is no chat
    item: str | None = None  # its path, such as "prompt[2]", if it is one of a list

    @property
    def pinned_tokens(self) -> int:
        """The length of the pin that it names, once that has been found."""
        pin = self.prompt.pin if isinstance(self.prompt, Conversation) else None
        return len(pin.tokens if pin else self.opening)

    @property
    def cache_namespace(self) -> Namespace | None:
        """None if nothing about this request may be cached."""
        return Namespace(self.tenant, self.options.cache_salt) if self.options.cache_prompt else None


@contextmanager
def naming(item: str | None, prompt_field: str) -> Iterator[None]:
    """Labels errors with the list `item` being worked on, unless they are about a field that all share."""
    try:
        yield
    except RequestError as error:
        if (error.field or prompt_field).startswith(prompt_field):
            error.item = item
        raise
    except Exception as error:
        if item is not None:
            error.add_note(f"while reading {item}")
        raise


def labelled_error(request: Request, error: TrunklineError) -> TrunklineError:
    """Labels an error with the request's list item, unless it is about the engine as a whole."""
    if isinstance(error, RequestError | GenerationError):
        error.item = request.item
    return error


def each_prompt(prompts: Sequence[Prompt], options: Options, tenant: str, field: str) -> list[Request]:
    return [
        Request(prompt, options, tenant, field, item=f"{field}[{index}]" if len(prompts) > 1 else None)
        for index, prompt in enumerate(prompts)
    ]


def check_batch(requests: Sequence[Request]) -> None:
    """Limits a list of prompts with the same options, so that a short body cannot exhaust memory."""
    options, field = requests[0].options, requests[0].prompt_field
    for request in requests:
        if not request.prompt:
            raise RequestError(f"{request.item or field} is empty", request.item or field)
    choices = len(requests) * options.n
    if choices > _MAX_TOTAL_CHOICES:
        raise RequestError(f"n times the number of prompts must be at most {_MAX_TOTAL_CHOICES}", "n")
    for name, listed in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
        if len(listed) * choices > _MAX_TOTAL_LISTED:
            message = f"{name} has {len(listed)} entries, which times n and the number of prompts"
            raise RequestError(f"{message} must be at most {_MAX_TOTAL_LISTED}", name)


PROMPT = ft.string_or(ft.STRING, ft.TOKEN_IDS)
_PROMPT_LIST = ft.list_of(PROMPT, 1, MAX_PROMPTS)


def is_prompt_list(value: Any) -> bool:
    """Distinguishes a list of prompts from one prompt's list of token ids."""
    if not isinstance(value, list | tuple):
        return False
    # Look at the second item too, so that an invalid first prompt is reported as a prompt.
    return any(isinstance(item, Sequence | np.ndarray) for item in value[:2])


def _check_prompts(value: Any, name: str) -> Any:
    return _PROMPT_LIST.check(value, name) if is_prompt_list(value) else [PROMPT.check(value, name)]


PROMPTS = ft.FieldType(_check_prompts, ft.any_of(PROMPT, _PROMPT_LIST).schema)
