"""The stack of pre-norm blocks that every family wires its layers into."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.models.interface import Activations, Batch, PoolShape, SequenceState
from trunkline.models.layers.attention import Attention, ForwardContext, share_out
from trunkline.models.layers.dense import LayerLoader, Linear, RmsNorm
from trunkline.models.layers.recurrent import Recurrent
from trunkline.models.state import HybridState, Recurrences, Rings


class DecoderLayer(NamedTuple):
    mixer_norm: RmsNorm
    mixer: Attention | Recurrent
    mlp_norm: RmsNorm
    mlp: Callable[[Tensor], Tensor]
    mixer_output_norm: RmsNorm | None = None
    mlp_output_norm: RmsNorm | None = None


def named_layers(load: LayerLoader) -> list[tuple[str, str]]:
    """Each layer's prefix in the checkpoint, and its type."""
    return [(f"model.layers.{index}", kind) for index, kind in enumerate(load.config.layer_types)]


class Decoder:
    def __init__(
        self, load: LayerLoader, blocks: list[DecoderLayer], norm: RmsNorm, input_scale: float | None = None
    ) -> None:
        self.config = config = load.config
        self._kernels, self._blocks, self._norm, self._input_scale = load.kernels, blocks, norm, input_scale
        self._embedding = Linear(load, {"model.embed_tokens": config.vocab_size}, config.hidden_size)
        if config.tied_embeddings and "lm_head.weight" not in load.weights:
            self._head = self._embedding
        else:
            self._head = Linear(load, {"lm_head": config.vocab_size}, config.hidden_size)

        attention = [block.mixer for block in blocks if isinstance(block.mixer, Attention)]
        recurrent = [block.mixer for block in blocks if isinstance(block.mixer, Recurrent)]
        sliding = [layer for layer in attention if layer.sliding]
        self._full = [layer for layer in attention if not layer.sliding]
        self._ropes = {layer.rope for layer in attention}
        # With no full layer, one unused plane gives the cache's tokens something to count.
        planes = len(self._full) * 2 * config.heads.key_value or 1
        self.pool_shapes: tuple[PoolShape, ...] = (PoolShape(planes, config.heads.dim),)
        rings = Rings(sliding, config, load.kernels) if sliding else None
        recurrences = Recurrences(recurrent, load.kernels) if recurrent else None
        self._hybrid_state = HybridState(rings, recurrences) if rings or recurrences else None
        self.state: SequenceState | None = self._hybrid_state
        self.capturable = self.state is None

    def bind(self, pools: Sequence[Tensor]) -> None:
        (pool,) = pools
        if self._full:
            share_out(pool, self._full)

    def forward(self, batch: Batch) -> Activations:
        step = ForwardContext(batch, {rope: rope.rotation(batch.positions) for rope in self._ropes})
        residual = self.embed(batch.tokens)
        if self._input_scale:
            residual *= self._input_scale
        update, aux_states = None, {}
        wants_last_output = len(self._blocks) in batch.aux_layers
        for index, block in enumerate(self._blocks):
            # Once the last layer has stored what they leave behind, nobody needs the other rows.
            rows = batch.output_rows if block is self._blocks[-1] and not wants_last_output else None
            normed = block.mixer_norm(residual, update)
            if index in batch.aux_layers:
                aux_states[index] = residual.clone()
            update = block.mixer(normed, step, rows)
            residual = residual if rows is None else residual[rows]
            if rows is None or len(rows):
                update = _normed(block.mixer_output_norm, update)
                update = _normed(block.mlp_output_norm, block.mlp(block.mlp_norm(residual, update)))
        if self._hybrid_state:
            self._hybrid_state.finish(batch.state)
        if wants_last_output:
            assert update is not None
            aux_states[len(self._blocks)] = residual = residual + update
            residual, update = residual if batch.output_rows is None else residual[batch.output_rows], None
        features = (
            torch.cat([aux_states[index] for index in batch.aux_layers], dim=1) if batch.aux_layers else None
        )
        return Activations(self._norm(residual, update) if len(residual) else residual, features)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._kernels.embed(self._embedding.weight, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()


def _normed(norm: RmsNorm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x, None)
