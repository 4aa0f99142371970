"""The Llama family."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline.models.interface import Activations, Batch, RowGroup, State
from trunkline.models.layers import Attention, GatedMlp, Linear, Loader, RmsNorm
from trunkline.models.rope import Rope


class Block:
    def __init__(self, load: Loader, name: str) -> None:
        self.attention_norm = RmsNorm(load, f"{name}.input_layernorm")
        self.attention = Attention(load, f"{name}.self_attn")
        self.mlp_norm = RmsNorm(load, f"{name}.post_attention_layernorm")
        self.mlp = GatedMlp(load, f"{name}.mlp")


class Llama:
    state: State | None = None
    capturable = True

    def __init__(self, load: Loader) -> None:
        self.config = config = load.config
        self.row_groups: tuple[RowGroup, ...] = (
            RowGroup(config.layers * 2 * config.heads.key_value, config.heads.dim),
        )
        self._kernels = load.kernels
        self._rope = Rope(config.rope, config.heads.dim, load.kernels.device)
        self._embedding = Linear(load, {"model.embed_tokens": config.vocab_size}, config.hidden_size)
        self._blocks = [Block(load, f"model.layers.{index}") for index in range(config.layers)]
        self._norm = RmsNorm(load, "model.norm")
        if config.tied_embeddings and "lm_head.weight" not in load.weights:
            self._head = self._embedding
        else:
            self._head = Linear(load, {"lm_head": config.vocab_size}, config.hidden_size)

    def bind(self, pools: Sequence[Tensor]) -> None:
        (pool,) = pools
        for block, planes in zip(self._blocks, pool.chunk(len(self._blocks)), strict=True):
            block.attention.keys, block.attention.values = planes.chunk(2)

    def forward(self, batch: Batch) -> Activations:
        rotation = self._rope.rotation(batch.positions)
        residual = self.embed(batch.tokens)
        update, tapped = None, {}
        for index, block in enumerate(self._blocks):
            # Once the last layer has stored their keys and values, nobody needs the other rows.
            rows = batch.output_rows if block is self._blocks[-1] else None
            normed = block.attention_norm(residual, update)
            if index in batch.taps:
                tapped[index] = residual.clone()
            update = block.attention(normed, rotation, batch, rows)
            residual = residual if rows is None else residual[rows]
            if len(residual):
                update = block.mlp(block.mlp_norm(residual, update))
        features = torch.cat([tapped[index] for index in batch.taps], dim=1) if batch.taps else None
        return Activations(self._norm(residual, update) if len(residual) else residual, features)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._kernels.embed(self._embedding.weight, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()
