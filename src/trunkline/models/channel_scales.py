"""Chooses the channel scales of int8 KV, from the sizes that the weights give each channel.

A head has one scale, so a channel far larger than the rest would leave them few bits. Dividing a key's
channel by some number and multiplying the query's by it changes no score. Rounding then costs least if both
end up the same size. Values pair in that way with the output projection's columns.

A "power" here is a channel's mean square, in float64, as [heads, dim].
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.interface import SCALE_BYTES, ChannelScales, HeadNorms
from trunkline.models.caches import KvCache
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import Heads

# Part of the fingerprint. Raise it when the scales or the codes change, since stored codes need their scales.
INT8_KV_REVISION = 1

_NO_POWER = 1e-30  # stands in for zero
# Of its head's mean, the least power with which a channel is stored. What reads it is only estimated, and
# layers that share the KV are not counted.
_LEAST_SHARE = 1 / 16
_SLICE_WEIGHTS = 2**18


class ChannelPowers(NamedTuple):
    keys: Tensor
    values: Tensor
    queries: Tensor | None = None  # these two are for each query head, if they are known
    outputs: Tensor | None = None  # of the weights that read attention's results


def int8_cache(
    load: LayerLoader, heads: Heads, value_dim: int, powers: ChannelPowers, window: int | None = None
) -> KvCache:
    if heads.dim % SCALE_BYTES:  # or the scales would not be aligned
        raise StartupError(
            f"--kv-cache-dtype int8 needs a head size that divides by {SCALE_BYTES}, and not {heads.dim}"
        )
    pairs = (powers.keys, powers.queries), (powers.values, powers.outputs)
    scales = [_balance(*pair).to(load.kernels.device, torch.float32).contiguous() for pair in pairs]
    if not all(each.isfinite().all() for each in scales):
        raise StartupError(
            "--kv-cache-dtype int8 cannot size this model's keys and values: some are not finite"
        )
    return KvCache(heads, value_dim, torch.int8, window, ChannelScales(*scales))


def _balance(stored: Tensor, readers: Tensor | None) -> Tensor:
    stored = stored + _NO_POWER
    if readers is None:
        return stored.sqrt()
    wanted = (stored * (readers.reshape(len(stored), -1, stored.shape[1]).mean(dim=1) + _NO_POWER)).sqrt()
    wanted = (wanted / wanted.mean(dim=1, keepdim=True)).clamp(min=_LEAST_SHARE)
    return (stored / wanted).sqrt()


class AttentionWeights(NamedTuple):
    """The names of an attention layer's projections, and what comes between them and the cache."""

    query: str
    key: str
    value: str
    output: str
    inputs: int
    has_bias: bool
    norms: HeadNorms | None
    turned: int  # elements of a head that RoPE turns
    gated: bool = False  # whether each head's query is followed by as many gates


def attention_cache(
    load: LayerLoader, heads: Heads, weights: AttentionWeights, window: int | None = None
) -> KvCache:
    """In the dtype that the settings ask for."""
    if not load.int8_kv:
        return KvCache(heads, heads.dim, load.kernels.dtype, window)
    norms = weights.norms

    def projected(name: str, count: int, width: int, norm: Tensor | None) -> Tensor:
        powers = output_powers(load, name, count * width, weights.inputs)
        if weights.has_bias:
            powers += load.vector(f"{name}.bias", count * width).cpu().double().square()
        powers = powers.view(count, width)[:, : heads.dim]
        return powers if norm is None else after_norm(powers, norm)

    query_width = heads.dim * (2 if weights.gated else 1)
    queries = projected(weights.query, heads.query, query_width, norms.query if norms else None)
    keys = projected(weights.key, heads.key_value, heads.dim, norms.key if norms else None)
    values = projected(weights.value, heads.key_value, heads.dim, norms.value if norms else None)
    squares = _squares(load, weights.output, load.config.hidden_size, heads.query * heads.dim)
    outputs = torch.stack([rows.sum(dim=0) for rows in squares]).double().sum(dim=0).view(heads.query, -1)
    keys, queries = after_rope(keys, weights.turned), after_rope(queries, weights.turned)
    return int8_cache(load, heads, heads.dim, ChannelPowers(keys, values, queries, outputs), window)


def output_powers(
    load: LayerLoader, name: str, outputs: int, inputs: int, input_norm: Tensor | None = None
) -> Tensor:
    """A projection's, for independent inputs of size 1, or of the sizes that a norm's weight gives them."""
    input_powers = torch.ones(inputs) if input_norm is None else input_norm.cpu().square()
    return torch.cat([rows @ input_powers for rows in _squares(load, name, outputs, inputs)]).double()


def after_norm(powers: Tensor, weight: Tensor) -> Tensor:
    return powers / (powers.mean(dim=1, keepdim=True) + _NO_POWER) * weight.cpu().double().square()


def after_rope(powers: Tensor, turned: int) -> Tensor:
    """Two elements that turn together take turns at being the large one."""
    low, high, rest = powers.tensor_split([turned // 2, turned], dim=1)
    return torch.cat([(low + high) / 2, (low + high) / 2, rest], dim=1)


def _squares(load: LayerLoader, name: str, outputs: int, inputs: int) -> Iterator[Tensor]:
    """Of a weight as it is stored, a few rows at a time."""
    part, count = load.weights.part(f"{name}.weight", outputs, inputs), max(1, _SLICE_WEIGHTS // inputs)
    for start in range(0, outputs, count):
        yield part.select_outputs(slice(start, start + count)).decode().cpu().float().square()
