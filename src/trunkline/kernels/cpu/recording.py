"""Records a function's kernel calls as a C++ program, and replays that in its place."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.cpu.handles import Placeholder, fill_indices, native
from trunkline.kernels.interface import Recordable


class _Recording(NamedTuple):
    program: Any
    operands: list[tuple[Any, ...]]  # which the program points to
    inputs: list[Any]  # a handle or None for each, filled before each run
    results: list[Placeholder | None]


class Recorder:
    """Every kernel call goes through `call`, which runs it at once unless a function is being recorded."""

    def __init__(self, variant: Any) -> None:
        self._variant = variant
        self._open: _Recording | None = None
        # By width. Programs run one at a time, so they can all share their buffers.
        self._free_buffers: defaultdict[int, list[Any]] = defaultdict(list)

    def call(self, name: str, *operands: Any, result: tuple[int, ...] = ()) -> Any:
        """`result` is the shape of each row of the result, if the call has one."""
        if self._open:
            placeholder = Placeholder(self._free_buffers[math.prod(result)], result) if result else None
            operands += (placeholder.buffer,) if placeholder else ()
            getattr(self._open.program, name)(*operands)
            self._open.operands.append(operands)
            return placeholder
        outputs = [native.Buffer(math.prod(result))] if result else []
        program = native.Program(self._variant)
        getattr(program, name)(*operands, *outputs)
        program.run()
        return _take(outputs[0], result) if result else None

    def replayed(self, function: Recordable) -> Recordable:
        recordings: dict[Hashable, _Recording] = {}

        def replay(options: Hashable, *inputs: Any) -> Sequence[Tensor | None]:
            key = options, *map(type, inputs)
            if (recording := recordings.get(key)) is None:
                recording = recordings[key] = self._record(function, options, inputs)
            for handle, value in zip(recording.inputs, inputs, strict=True):
                if type(value) is Tensor:
                    fill_indices(handle, value)
                elif value is not None:
                    handle.assign(value)
            recording.program.run()
            return [_take(each.buffer, each.shape[1:]) if each else None for each in recording.results]

        return replay

    def _record(self, function: Recordable, options: Hashable, inputs: Sequence[Any]) -> _Recording:
        handles = [native.Indices() if isinstance(value, Tensor) else type(value)() for value in inputs]
        self._open = _Recording(native.Program(self._variant), [], handles, [])
        try:
            results: Any = function(options, *handles)
            return self._open._replace(results=list(results))
        finally:
            self._open = None


def _take(buffer: Any, row_shape: tuple[int, ...]) -> Tensor:
    rows = torch.from_numpy(buffer.take())
    return rows if len(row_shape) == 1 else rows.view(len(rows), *row_shape)
