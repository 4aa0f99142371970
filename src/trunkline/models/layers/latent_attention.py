"""Latent attention, which caches one short vector for each token in place of every head's key and value."""

import torch
from torch import Tensor

from trunkline.kernels.formats import StoredPart
from trunkline.models.caches import KvCache
from trunkline.models.channel_scales import ChannelPowers, after_norm, after_rope, int8_cache, output_powers
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.feed_forward import RmsNorm
from trunkline.models.layers.mixer import Mixer
from trunkline.models.layers.projection import Projection
from trunkline.models.layers.rope import Rope, yarn_score_gain
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import Heads, LatentShape

_INNER_NORM_EPS = 1e-6  # whatever the config says, as in transformers


class LatentAttention(Mixer):
    """A token's slot holds the rotated part of its key, which all heads share, and then its latent.

    A head's key and value are linear in the latent, and are never made. The key's weights are applied to the
    query instead, and the value's to the weighted sum of latents. So the slot serves as both key and value.
    Prefill works this way too, though expanding the latents would be cheaper, so that it has decode's bits.
    """

    cache: KvCache
    rope: Rope

    def __init__(self, load: LayerLoader, name: str, rope: Rope, input_norm: str) -> None:
        config, kernels, shape = load.config, load.kernels, load.config.latent
        assert shape is not None
        heads, hidden = config.heads.query, config.hidden_size
        self.cache = _cache(load, name, shape, input_norm)
        self.rope = rope
        self._kernels, self._shape, self._query_dim = kernels, shape, shape.rotary_dim + shape.plain_dim
        self._scale = self._query_dim**-0.5 * yarn_score_gain(config.rope)

        compress = load.part(f"{name}.kv_a_proj_with_mqa", shape.rank + shape.rotary_dim, hidden)
        self._compress = Projection(kernels, [_rotary_first(compress, 1, shape)])
        self._latent_norm = RmsNorm(load, f"{name}.kv_a_layernorm", width=shape.rank, eps=_INNER_NORM_EPS)
        self._narrow_query: tuple[Projection, RmsNorm] | None = None
        if rank := shape.query_rank:
            norm = RmsNorm(load, f"{name}.q_a_layernorm", width=rank, eps=_INNER_NORM_EPS)
            self._narrow_query = load.projection({f"{name}.q_a_proj": rank}, hidden), norm
        query = load.part(
            f"{name}.{'q_b_proj' if rank else 'q_proj'}", heads * self._query_dim, rank or hidden
        )
        self._query = Projection(kernels, [_rotary_first(query, heads, shape)])
        self._key_weights, self._value_weights = (
            kernels.pack_by_head(part.split_outputs(heads)) for part in _expansions(load, name, shape)
        )
        self.output = load.projection({f"{name}.o_proj": hidden}, heads * shape.value_dim)

    def update_cache(self, x: Tensor, step: ForwardContext) -> None:
        kernels, turned, both = self._kernels, self._shape.rotary_dim, self._compress(x)
        key, latent = (
            kernels.select_columns(both, 0, turned),
            kernels.select_columns(both, turned, both.shape[1]),
        )
        kernels.rotate(key, step.rotations[self.rope], turned)
        stored = kernels.concatenate([key, self._latent_norm(latent)])
        kernels.store_keys(stored, step.write_slots, self.cache.keys, self.cache.channel_scales)

    def mix(self, x: Tensor, step: ForwardContext) -> Tensor:
        kernels, cache = self._kernels, self.cache
        self.update_cache(x, step)
        if self._narrow_query:
            narrow, norm = self._narrow_query
            x = norm(narrow(x))
        queries = self._query(x)
        kernels.rotate(queries, step.rotations[self.rope], self._query_dim)
        queries = kernels.linear_by_head(queries, self._key_weights, keeps_rest=True)
        plan = step.attention[cache.shape]
        latents = kernels.attend(
            queries, cache.keys, cache.values, plan, self._scale, None, cache.channel_scales
        )
        return kernels.linear_by_head(latents, self._value_weights, keeps_rest=False)


def _cache(load: LayerLoader, name: str, shape: LatentShape, input_norm: str) -> KvCache:
    heads, hidden = Heads(load.config.heads.query, 1, shape.rotary_dim + shape.rank), load.config.hidden_size
    if not load.int8_kv:
        return KvCache(heads, 0, load.kernels.dtype)
    # The two parts share a scale and only the latent is normalized, so the input's size matters here.
    input_sizes = load.vector(f"{input_norm}.weight", hidden)
    both = output_powers(load, f"{name}.kv_a_proj_with_mqa", heads.dim, hidden, input_sizes)
    key, latent = _in_kernel_order(both[None], shape).tensor_split([shape.rotary_dim], dim=1)
    latent = after_norm(latent, load.vector(f"{name}.kv_a_layernorm.weight", shape.rank))
    powers = torch.cat([after_rope(key, shape.rotary_dim), latent], dim=1)
    return int8_cache(load, heads, 0, ChannelPowers(powers, powers))


def _in_kernel_order(by_head: Tensor, shape: LatentShape) -> Tensor:
    """Moves each head's rotated elements from its end to its start, paired as the kernels pair them."""
    plain, rotary = by_head.tensor_split([-shape.rotary_dim], dim=1)
    halves = [rotary[:, 0::2], rotary[:, 1::2]] if shape.interleaved else [rotary]
    return torch.cat([*halves, plain], dim=1)


def _rotary_first(part: StoredPart, heads: int, shape: LatentShape) -> StoredPart:
    outputs = torch.arange(part.shape[0], device=part.data.device).view(heads, -1)
    return part.select_outputs(_in_kernel_order(outputs, shape).flatten())


def _expansions(load: LayerLoader, name: str, shape: LatentShape) -> tuple[StoredPart, StoredPart]:
    """Head by head: the weights from a query to the latent's space, and from a latent to a value."""
    heads, (rank, _, plain_dim, _, value_dim, _) = load.config.heads.query, shape
    keys, values = f"{name}.k_b_proj", f"{name}.v_b_proj"
    if f"{keys}.weight" in load.weights:  # as GGUF files have them
        return load.part(keys, heads * rank, plain_dim), load.part(values, heads * value_dim, rank)
    both = load.weights.part(f"{name}.kv_b_proj.weight", heads * (plain_dim + value_dim), rank).decode()
    to_keys, to_values = both.view(heads, -1, rank).split_with_sizes([plain_dim, value_dim], dim=1)
    return (
        load.prepare(keys, StoredPart.of(to_keys.mT.flatten(0, 1))),
        load.prepare(values, StoredPart.of(to_values.flatten(0, 1))),
    )
