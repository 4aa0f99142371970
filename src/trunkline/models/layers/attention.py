"""Self-attention, over the slot pool or over a sliding window's rings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.interface import HeadNorms
from trunkline.models.interface import Batch
from trunkline.models.layers.dense import LayerLoader, Linear, Projection
from trunkline.models.layers.rope import Rope


class ForwardContext(NamedTuple):
    """What all layers of one forward pass share."""

    batch: Batch
    rotations: dict[Rope, Tensor]


def head_norms(load: LayerLoader, query: str, key: str, offset: float = 0) -> HeadNorms:
    q, k = (load.vector(f"{name}.weight", load.config.heads.dim) + offset for name in (query, key))
    return HeadNorms(q, k, load.config.norm_eps)


class Attention:
    keys: Tensor
    values: Tensor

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
    ) -> None:
        """If `gated`, q_proj gives each head its query and then as many gates for its result."""
        hidden, heads, bias = load.config.hidden_size, load.config.heads, load.config.attention_bias
        self.rope, self.sliding = rope, sliding
        self._kernels, self._norms, self._scale = load.kernels, norms, scale

        def projections(suffix: str, *inputs: int) -> tuple[Tensor, Tensor]:
            counts = {"q": heads.query * (1 + gated), "k": heads.key_value, "v": heads.key_value}
            q, k, v = (
                load.weights.get(f"{name}.{part}_proj.{suffix}", count * heads.dim, *inputs)
                for part, count in counts.items()
            )
            q, gate = q.view(heads.query, -1, *inputs).tensor_split([heads.dim], dim=1)
            return torch.cat([q.flatten(0, 1), k, v]), gate.flatten(0, 1)

        qkv, gate = projections("weight", hidden)
        biases, gate_biases = projections("bias") if bias or qkv_bias else (None, None)
        self._qkv = Projection(load.kernels, qkv, biases)
        self._gate = Projection(load.kernels, gate, gate_biases) if gated else None
        self._output = Linear(load, {f"{name}.{output}": hidden}, heads.query * heads.dim, bias=bias)

    def __call__(self, x: Tensor, step: ForwardContext, wanted_rows: Tensor | None) -> Tensor:
        where = step.batch.state.window if self.sliding else step.batch
        # Every row is stored before any is read, so a span may follow its parent in the same step.
        queries = self._kernels.rotate_and_store(
            self._qkv(x), step.rotations[self.rope], where.write_slots, self.keys, self.values, self._norms
        )
        if wanted_rows is not None and not len(wanted_rows):
            return x[:0]
        gate = None if self._gate is None else self._gate(x)
        attended = self._kernels.attend(queries, self.keys, self.values, where.attention, self._scale, gate)
        return self._output(attended if wanted_rows is None else attended[wanted_rows])


def share_out(pool: Tensor, layers: Sequence[Attention]) -> None:
    """A pool's planes are each layer's key heads and then its value heads."""
    for layer, planes in zip(layers, pool.chunk(len(layers)), strict=True):
        layer.keys, layer.values = planes.chunk(2)
