"""Runs a Jinja chat template as transformers would, within limits of time and size.

A template is a program, and a request chooses its input: a loop's length, or a schema that refers to itself.
"""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import do_indent, sync_do_join
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Each limit is a base, plus a share for the input's size.
_CPU_SECONDS, _CPU_SECONDS_PER_SIZE, _MAX_CPU_SECONDS = 1.0, 1e-5, 10.0
_LENGTH, _LENGTH_PER_SIZE = 2**21, 8
_REWRITES = 8  # a macro's output is written again by each of its callers
_MAX_INTEGER_BITS = 2**14
_SEQUENCES = (str, list, tuple)
_GIVEN_WIDTH = re.compile(r"%[-#0 +.]?\*|\{\w{0,32}:[^{}]{0,8}\{")  # in a format, as in `%*s` and `{:>{}}`


class LimitError(Exception):
    """A template ran too long, or made something too large."""


class _Budget:
    def __init__(self, input_size: int) -> None:
        self._seconds = min(_CPU_SECONDS + _CPU_SECONDS_PER_SIZE * input_size, _MAX_CPU_SECONDS)
        self._cpu_deadline = time.thread_time() + self._seconds
        self._next_check = time.monotonic() + self._seconds  # much cheaper to read than the CPU clock
        self.max_length = _LENGTH + _LENGTH_PER_SIZE * input_size
        self._chars_left = _REWRITES * self.max_length

    def check_time(self) -> None:
        if time.monotonic() > self._next_check:
            if (left := self._cpu_deadline - time.thread_time()) < 0:
                raise LimitError(f"it ran for over {self._seconds:.1f} s")
            self._next_check = time.monotonic() + left

    def check_length(self, length: int) -> None:
        if length > self.max_length:
            raise LimitError(f"it made a text or a list longer than {self.max_length}")

    def write(self, chars: int) -> None:
        self._chars_left -= chars
        if self._chars_left < 0:
            raise LimitError(f"it wrote over {_REWRITES * self.max_length} characters")


_budget: ContextVar[_Budget] = ContextVar("budget")


def _checked(value: Any) -> Any:
    budget = _budget.get()
    budget.check_time()
    if isinstance(value, _SEQUENCES):
        budget.check_length(len(value))
    return value


def _written(value: Any) -> Any:
    if isinstance(value, str):
        _budget.get().write(len(value))
    return value


def _concat(pieces: Iterable[str]) -> str:
    budget, kept, length = _budget.get(), [], 0
    for piece in pieces:
        length += len(piece)
        budget.check_length(length)
        kept.append(piece)
    return "".join(kept)


def _check_growth(operation: str, text: str, args: tuple[Any, ...]) -> None:
    """Call before one of the few string operations whose result can be any multiple of the input."""
    growth = 0
    match operation, args:
        case "replace", (str(old), str(new), *_) if len(new) > len(old):
            growth = text.count(old) * (len(new) - len(old))
        case "join", (list(items) | tuple(items) | str(items),):
            growth = len(text) * len(items)
        case "center" | "ljust" | "rjust" | "zfill", (int(width), *_):
            growth = width
        case "format", _ if _GIVEN_WIDTH.search(text):
            growth = max((value for value in args if isinstance(value, int)), default=0)
        case "expandtabs", (int(width),):
            growth = width * text.count("\t")
    _budget.get().check_length(growth)


def _check_product(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = math.log2(abs(left) or 1)
        if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_INTEGER_BITS:
            raise LimitError(f"it made a number of over {_MAX_INTEGER_BITS} bits")
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, _SEQUENCES) and isinstance(times, int):
            _budget.get().check_length(len(repeated) * times)
            _budget.get().write(len(repeated) * max(times, 0))


def _replace(text: Any, old: Any, new: Any, count: int | None = None) -> str:
    text, old, new = str(text), str(old), str(new)
    _check_growth("replace", text, (old, new))
    return str.replace(text, old, new, -1 if count is None else count)


def _center(text: Any, width: int = 80) -> str:
    _check_growth("center", "", (width,))
    return str(text).center(width)


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    _budget.get().check_length((len(width) if isinstance(width, str) else width) * (text.count("\n") + 1))
    return do_indent(text, width, first, blank)


@pass_context
def _join(context: Context, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    listed = list(items)
    _check_growth("join", str(d), (listed,))
    return sync_do_join(context.eval_ctx, listed, d, attribute)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's `tojson`, this neither escapes HTML's characters nor sorts keys."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=_as_json
    )
    if indent is None:
        return encoder.encode(value)
    _budget.get().check_length(indent if isinstance(indent, int) else 0)
    return _concat(encoder.iterencode(value))


def _as_json(value: Any) -> dict[Any, Any] | list[Any]:
    if not isinstance(value, Mapping | Iterator):  # filters such as `map` give the second
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    return dict(value) if isinstance(value, Mapping) else list(value)


class _MutableList(list[Any]):
    """A list that the template made itself, and so may change. Kimi K2's keeps a queue of calls."""


@pass_context  # or Jinja would run it at compile time, and keep a plain list
def _mutable_list(context: Context, items: list[Any]) -> _MutableList:
    return _MutableList(items)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training code, and does not change the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_concat)

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=_written)
        self.filters |= {"checked": _checked, "mutable_list": _mutable_list, "tojson": _tojson}
        self.filters |= {"replace": _replace, "center": _center, "indent": _indent, "join": _join}
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda format: datetime.now().strftime(format)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_change = isinstance(obj, _MutableList) and attr in ("append", "pop")
        return is_own_change or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            _checked(value)
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        if args and isinstance(method, BuiltinMethodType) and isinstance(method.__self__, str):
            _check_growth(method.__name__, method.__self__, args)
        return _checked(super().call(context, function, *args, **kwargs))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """Checks the time, since filters such as `select` call this in loops of their own."""
        _budget.get().check_time()
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "%":
            _check_product(operator, left, right)
        elif isinstance(left, str) and isinstance(right, tuple):
            _check_growth("format", left, right)
        return super().call_binop(context, operator, left, right)


_ENVIRONMENT = _Environment()


class SandboxedTemplate:
    def __init__(self, source: str, rewrite: Callable[[str], str] = str) -> None:
        """`rewrite` changes each string in the source. `literals` has them as they were."""
        tree = _ENVIRONMENT.parse(source)
        self.literals: list[str] = []
        for data in tree.find_all(nodes.TemplateData):
            self.literals.append(data.data)
            data.data = rewrite(data.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                self.literals.append(constant.value)
                constant.value = rewrite(constant.value)
        _add_checks(tree)
        _ListLiteralsMutable().visit(tree)
        self._template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))  # type: ignore[arg-type]

    def run(self, variables: Mapping[str, Any], input_size: int) -> str:
        reset = _budget.set(_Budget(input_size))
        try:
            return self._template.render(variables)
        finally:
            _budget.reset(reset)


class _ListLiteralsMutable(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "mutable_list", [], [], None, None, lineno=node.lineno)


def _add_checks(tree: nodes.Template) -> None:
    """Inserts a check in each loop iteration and assignment. The environment checks calls itself."""

    def checked(value: nodes.Node) -> nodes.Filter:
        return nodes.Filter(value, "checked", [], [], None, None, lineno=value.lineno)

    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = checked(assignment.node)
    for loop in list(tree.find_all(nodes.For)):
        nothing = nodes.Const(None, lineno=loop.lineno)
        loop.body.insert(0, nodes.ExprStmt(checked(nothing), lineno=loop.lineno))
        loop.test = loop.test and checked(loop.test)
