"""What each layer caches. Pools, attention plans and a token's size all follow from these declarations."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.interface import ChannelScales, slot_width
from trunkline.sources.shapes import Heads


class PoolShape(NamedTuple):
    """State that is kept for every token, in a pool of [planes, slots, dim]. A plane is one head."""

    planes: int
    dim: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.planes * self.dim * self.dtype.itemsize


class AttentionShape(NamedTuple):
    """Layers of one shape share one attention plan in each step."""

    heads: Heads
    window: int | None = None


@dataclass(eq=False)
class KvCache:
    """One attention layer's keys and values. A layer that reads another's KV declares the same object."""

    heads: Heads
    value_dim: int  # 0 if values are computed from the keys, as in latent attention
    dtype: torch.dtype
    window: int | None = None  # a sliding window's KV is sequence state, and takes no slots in the cache
    channel_scales: ChannelScales | None = None  # if the dtype is int8
    keys: Tensor = field(init=False)  # [heads, slots, dim], once it is bound
    values: Tensor = field(init=False)

    @property
    def shape(self) -> AttentionShape:
        return AttentionShape(self.heads, self.window)


@dataclass(eq=False)
class RecurrentCache:
    """One recurrent layer's state, which has the same size for every sequence."""

    shapes: list[tuple[int, ...]]  # of its float32 parts
    states: list[Tensor] = field(init=False)  # each [working slots, *shape], once it is bound


class KvLayout:
    """Puts the caches' heads in pools, one for each head size and dtype.

    Each layer's key heads are followed by its value heads. Stored KV has this layout, so it must not change.
    """

    def __init__(self, caches: Iterable[KvCache]) -> None:
        self._caches = list(dict.fromkeys(caches))
        self._planes: Counter[tuple[int, torch.dtype]] = Counter()
        for cache in self._caches:
            for dim in filter(None, (cache.heads.dim, cache.value_dim)):
                self._planes[slot_width(dim, cache.dtype), cache.dtype] += cache.heads.key_value
        self.pool_shapes = tuple(PoolShape(planes, *kind) for kind, planes in self._planes.items())
        self.attention_shapes = tuple(dict.fromkeys(cache.shape for cache in self._caches))

    def bind(self, pools: Sequence[Tensor]) -> None:
        unbound = dict(zip(self._planes, pools, strict=True))

        def take(cache: KvCache, dim: int) -> Tensor:
            kind = slot_width(dim, cache.dtype), cache.dtype
            pool = unbound[kind]
            unbound[kind] = pool[cache.heads.key_value :]
            return pool[: cache.heads.key_value]

        for cache in self._caches:
            cache.keys = take(cache, cache.heads.dim)
            cache.values = take(cache, cache.value_dim) if cache.value_dim else cache.keys
