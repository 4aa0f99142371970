"""Self-attention, over the KV cache or over a sliding window."""

import torch
from torch import Tensor

from trunkline.kernels.interface import HeadNorms
from trunkline.models.caches import KvCache
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.projection import Projection
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader


def head_norms(load: LayerLoader, query: str, key: str, offset: float = 0) -> HeadNorms:
    q, k = (load.vector(f"{name}.weight", load.config.heads.dim) + offset for name in (query, key))
    return HeadNorms(q, k, load.config.norm_eps)


class Attention:
    def __init__(
        self,
        load: LayerLoader,
        name: str,
        rope: Rope,
        *,
        sliding: bool = False,
        norms: HeadNorms | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
        gated: bool = False,
        output: str = "o_proj",
        cache: KvCache | None = None,
    ) -> None:
        """If `gated`, q_proj gives each head its query and then as many gates for its result.

        A layer whose heads, window or KV dtype differ from the config's declares its own `cache`.
        """
        config, kernels = load.config, load.kernels
        window = config.window if sliding else None
        self.cache = cache or KvCache(config.heads, config.heads.dim, kernels.dtype, window)
        self.rope = rope
        self._kernels, self._norms, self._scale = kernels, norms, scale
        heads, hidden, has_bias = self.cache.heads, config.hidden_size, config.attention_bias or qkv_bias
        query_width, kv_width = heads.query * heads.dim, heads.key_value * heads.dim
        q, k, v = (f"{name}.{part}_proj" for part in "qkv")
        self._gate: Projection | None = None
        if gated:
            widths = {q: 2 * query_width, k: kv_width, v: kv_width}
            self._qkv, self._gate = _split_off_gates(load, widths, heads.dim, has_bias)
        else:
            widths = {q: query_width, k: kv_width, v: kv_width}
            self._qkv = load.projection(widths, hidden, split="columns", bias=has_bias)
        self.output = load.projection(
            {f"{name}.{output}": hidden}, query_width, split="rows", bias=config.attention_bias
        )

    def update_cache(self, x: Tensor, step: ForwardContext) -> Tensor:
        """Writes the rows' keys and values, and returns their queries."""
        cache = self.cache
        slots = step.window_slots if cache.window else step.write_slots
        assert slots is not None
        rotation = step.rotations[self.rope]
        return self._kernels.rotate_and_store(
            self._qkv(x), rotation, slots, cache.keys, cache.values, self._norms
        )

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        """Returns the input of `output`."""
        # Every row is stored before any is read, so a span may follow its parent in the same step.
        queries, cache = self.update_cache(x, step), self.cache
        gate = self._gate(x) if self._gate else None
        plan = step.attention[cache.shape]
        return self._kernels.attend(queries, cache.keys, cache.values, plan, self._scale, gate)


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
