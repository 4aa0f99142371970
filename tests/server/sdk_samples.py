"""Samples of whatever an SDK's parameter types allow."""

import functools
import types
import typing
from collections import abc
from typing import get_args, get_origin

import typing_extensions
from typing_extensions import get_type_hints, is_typeddict

# They configure a tool or a cache, and say nothing of a history.
_SETTINGS = {"cache_control", "prompt_cache_breakpoint", "configs", "filters"}


@functools.cache
def samples(kind):
    """Each alternative at any depth is in at least one. Every string is "x"."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated):
        return samples(arguments[0])
    if origin is typing.Literal:
        return list(arguments[:4])
    if origin in (typing.Union, types.UnionType):
        return [sample for each in arguments for sample in samples(each)]
    if origin in (dict, abc.Mapping):
        return [{"key": "x"}]
    if is_typeddict(kind):
        return _records(kind)
    if origin is not None and issubclass(origin, abc.Iterable) and origin is not typing.IO:
        return [[sample] for sample in samples(arguments[0])]
    if hasattr(kind, "__value__"):  # an alias
        return samples(kind.__value__)
    return {str: ["x"], int: [1], float: [1.5], bool: [True], object: [{"key": "x"}], type(None): [None]}.get(
        kind, []
    )


def _records(kind):
    """One with only the required keys, one as `model_dump` fills in the rest, and each value of each key."""
    hints = get_type_hints(kind, include_extras=True)
    values = {key: samples(hint) for key, hint in hints.items() if key not in _SETTINGS}
    least = {
        key: each[0] for key, each in values.items() if get_origin(hints[key]) is typing_extensions.Required
    }
    if "type" in values and not least.keys() & {"type", "role"}:
        least["type"] = values["type"][0]
    dumped = {**dict.fromkeys(hints), **least, "added_later": None}
    others = ({**least, key: value} for key, each in values.items() for value in each)
    return [least, dumped, *(other for other in others if other != least)]
