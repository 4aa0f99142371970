"""Self-attention, over the KV cache or over a sliding window."""

import torch
from torch import Tensor

from trunkline.kernels.interface import HeadNorms
from trunkline.models.caches import KvCache
from trunkline.models.channel_scales import AttentionWeights, attention_cache
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.mixer import Mixer
from trunkline.models.layers.projection import Projection
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import Heads


def head_norms(
    load: LayerLoader, query: str, key: str, offset: float = 0, dim: int | None = None
) -> HeadNorms:
    q, k = (load.vector(f"{name}.weight", dim or load.config.heads.dim) + offset for name in (query, key))
    return HeadNorms(q, k, load.config.norm_eps)


class Attention(Mixer):
    cache: KvCache

    def __init__(
        self,
        load: LayerLoader,
        name: str,
        rope: Rope | None,
        *,
        sliding: bool = False,
        heads: Heads | None = None,
        norms: HeadNorms | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
        gated: bool = False,
        keys_as_values: bool = False,
        has_sinks: bool = False,
        output: str = "o_proj",
        cache: KvCache | None = None,
    ) -> None:
        """If `gated`, q_proj gives each head its query and then as many gates for its result.

        With `keys_as_values`, k_proj gives the values too, before its keys are normalized and rotated.
        """
        config, kernels = load.config, load.kernels
        heads, window = cache.heads if cache else heads or config.heads, config.window if sliding else None
        self.rope, self.scale = rope, scale
        self._kernels, self._norms = kernels, norms
        hidden, has_bias = config.hidden_size, config.attention_bias or qkv_bias
        query_width, kv_width = heads.query * heads.dim, heads.key_value * heads.dim
        q, k, v = (f"{name}.{part}_proj" for part in "qkv")
        self._gate: Projection | None = None
        if gated:
            widths = {q: 2 * query_width, k: kv_width, v: kv_width}
            self._qkv, self._gate = _split_off_gates(load, widths, heads.dim, has_bias)
        else:
            widths = {q: query_width, k: kv_width} | ({} if keys_as_values else {v: kv_width})
            self._qkv = load.projection(widths, hidden, split="columns", bias=has_bias)
        self._value_columns = (query_width, query_width + kv_width) if keys_as_values else None
        self._sinks = load.vector(f"{name}.sinks", heads.query) if has_sinks else None
        self.output = _output_projection(load, f"{name}.{output}", heads)
        names, turned = (q, k, k if keys_as_values else v, f"{name}.{output}"), rope.dim if rope else 0
        weights = AttentionWeights(*names, hidden, has_bias, norms, turned, gated)
        self.cache = cache or attention_cache(load, heads, weights, window)

    def update_cache(self, x: Tensor, step: ForwardContext) -> Tensor:
        """Writes the rows' keys and values, and returns their queries."""
        kernels, cache, qkv = self._kernels, self.cache, self._qkv(x)
        if self._value_columns:
            qkv = kernels.concatenate([qkv, kernels.select_columns(qkv, *self._value_columns)])
        slots = step.window_slots if cache.window else step.write_slots
        assert slots is not None
        rotation = step.rotations[self.rope] if self.rope else None
        return kernels.rotate_and_store(
            qkv, rotation, slots, cache.keys, cache.values, self._norms, cache.channel_scales
        )

    def mix(self, x: Tensor, step: ForwardContext) -> Tensor:
        # Every row is stored before any is read, so a span may follow its parent in the same step.
        queries, cache = self.update_cache(x, step), self.cache
        gates = self._gate(x) if self._gate else None
        plan = step.attention[cache.shape]
        attended = self._kernels.attend(
            queries, cache.keys, cache.values, plan, self.scale, self._sinks, cache.channel_scales
        )
        if gates is not None:
            self._kernels.gate(attended, gates)
        return attended


class SharedKvAttention(Mixer):
    """Has normalized queries of its own, and the keys and values of an earlier layer."""

    cache: KvCache
    rope: Rope
    owns_cache = False

    def __init__(self, load: LayerLoader, name: str, source: Attention) -> None:
        assert source.rope is not None
        config, heads = load.config, source.cache.heads
        self.cache, self.rope, self._scale = source.cache, source.rope, source.scale
        self._kernels, self._eps = load.kernels, config.norm_eps
        widths = {f"{name}.q_proj": heads.query * heads.dim}
        self._queries = load.projection(
            widths, config.hidden_size, split="columns", bias=config.attention_bias
        )
        self._norm = load.vector(f"{name}.q_norm.weight", heads.dim)
        self.output = _output_projection(load, f"{name}.o_proj", heads)

    def mix(self, x: Tensor, step: ForwardContext) -> Tensor:
        queries, cache = self._queries(x), self.cache
        self._kernels.rotate(queries, step.rotations[self.rope], cache.heads.dim, self._norm, self._eps)
        plan = step.attention[cache.shape]
        return self._kernels.attend(
            queries, cache.keys, cache.values, plan, self._scale, None, cache.channel_scales
        )


def _output_projection(load: LayerLoader, name: str, heads: Heads) -> Projection:
    config = load.config
    return load.projection(
        {name: config.hidden_size}, heads.query * heads.dim, split="rows", bias=config.attention_bias
    )


def _split_off_gates(
    load: LayerLoader, widths: dict[str, int], head_dim: int, has_bias: bool
) -> tuple[Projection, Projection]:
    """The projections of queries, keys and values, and of the gates that q_proj holds between its queries."""
    q, k, v = (load.part(name, width, load.config.hidden_size) for name, width in widths.items())
    by_head = torch.arange(q.shape[0], device=q.data.device).view(-1, 2, head_dim)
    queries, gates = by_head[:, 0].flatten(), by_head[:, 1].flatten()
    qkv_bias, gate_bias = None, None
    if has_bias:
        q_bias, *kv_biases = (load.vector(f"{name}.bias", width) for name, width in widths.items())
        qkv_bias, gate_bias = torch.cat([q_bias[queries], *kv_biases]), q_bias[gates]
    qkv = Projection(load.kernels, [q.select_outputs(queries), k, v], bias=qkv_bias)
    return qkv, Projection(load.kernels, [q.select_outputs(gates)], bias=gate_bias)
