"""Turns tensors into the C++ kernels' handles, and checks them. C++ trusts what passes here."""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.interface import SCALE_BYTES, Activation, ChannelScales, head_dim

native: Any = import_module("trunkline.kernels._native")
DTYPES = {getattr(torch, dtype.name): dtype for dtype in native.Dtype}


class Placeholder:
    """Stands for activations while a function is being recorded. No torch operation accepts one."""

    def __init__(self, free_buffers: list[Any], row_shape: tuple[int, ...]) -> None:
        self.shape = (-1, *row_shape)
        self.buffer = free_buffers.pop() if free_buffers else native.Buffer(math.prod(row_shape))
        self._free_buffers = free_buffers

    def __del__(self) -> None:
        """No later call can read it, so the next may write to its buffer, which is still in the cache."""
        self._free_buffers.append(self.buffer)


def check(tensor: Tensor, dtype: torch.dtype, fits: bool = True) -> None:
    if not (fits and tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()):
        found = f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        raise ValueError(f"a kernel needs a contiguous {dtype} tensor of another shape or kind than {found}")


def buffer(x: Tensor | Placeholder | None, width: int) -> Any:
    """A handle on float32 rows of `width` elements."""
    if x is None:
        return None
    if math.prod(x.shape[1:]) != width:
        raise ValueError(f"a kernel needs rows of {width} elements, not {list(x.shape)}")
    if isinstance(x, Placeholder):
        return x.buffer
    check(x, torch.float32)
    return native.Buffer(x, x.data_ptr(), x.shape[0], width)


def vector(values: Tensor | None, width: int) -> Any:
    if values is None:
        return None
    check(values, torch.float32, values.shape == (width,))
    return native.Buffer(values, values.data_ptr(), 1, width)


def indices(values: Tensor | Any) -> Any:
    """While a function is being recorded, its index inputs are handles already."""
    if not isinstance(values, Tensor):
        return values
    handle = native.Indices()
    fill_indices(handle, values)
    return handle


def fill_indices(handle: Any, values: Tensor) -> None:
    check(values, torch.int32)
    handle.fill(values.data_ptr(), values.numel())


def activation(given: Activation) -> Any:
    return native.Activation(native.ActivationKind[given.kind], given.sharpness, given.limit)


def pool(keys: Tensor, values: Tensor, channel_scales: ChannelScales | None) -> Any:
    (heads, slots, _), dim, is_int8 = keys.shape, head_dim(keys), keys.dtype == torch.int8
    check(keys, keys.dtype, dim > 0 and dim % (SCALE_BYTES if is_int8 else 2) == 0)
    check(values, keys.dtype, values.shape == keys.shape)
    if is_int8 != (channel_scales is not None):
        raise ValueError("a kernel needs channel scales for int8 keys and values, and for no others")
    for scales in channel_scales or ():
        check(scales, torch.float32, scales.shape == (heads, dim))
    scales_at = [scales.data_ptr() for scales in channel_scales] if channel_scales else [0, 0]
    layout = keys.data_ptr(), values.data_ptr(), heads, slots, dim, *scales_at
    return native.Pool((keys, values, channel_scales), DTYPES[keys.dtype], *layout)


def states(by_slot: Tensor, *shape: int) -> Any:
    check(by_slot[0], torch.float32, by_slot.shape[1:] == shape)
    return native.States(by_slot, by_slot.data_ptr(), len(by_slot), by_slot.stride(0))
