"""The network of an EAGLE-3 head: one decoder layer over a token and the state before it."""

from typing import Any

import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.models.interface import Model
from trunkline.models.layers import GatedMlp, Linear, Loader, RmsNorm
from trunkline.models.rope import Rope
from trunkline.models.weights import SafetensorsWeights
from trunkline.speculation.head_config import HeadConfig


class Head:
    keys: Tensor
    values: Tensor

    def __init__(self, config: HeadConfig, load: Loader, model: Model, vocabulary: list[int]) -> None:
        name, width, heads = config.layer_name, config.layer.hidden_size, config.layer.heads
        query_width, kv_width = heads.query * heads.dim, heads.key_value * heads.dim
        attention, bias = f"{name}.self_attn", config.layer.attention_bias
        self.config = config
        self.vocabulary = vocabulary  # the model's id for each of the head's logits
        self.fuse = Linear(load, {"fc": width}, len(config.taps) * model.config.hidden_size)
        self._kernels = kernels = load.kernels
        self._rope = Rope(config.layer.rope, heads.dim, kernels.device)
        self._token_norm = RmsNorm(load, f"{name}.input_layernorm")
        self._state_norm = RmsNorm(load, f"{name}.hidden_norm")
        widths = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        projections = {f"{attention}.{part}": outputs for part, outputs in widths.items()}
        self._qkv = Linear(load, projections, 2 * width, bias=bias)
        self._output = Linear(load, {f"{attention}.o_proj": width}, query_width, bias=bias)
        self._mlp_norm = RmsNorm(load, f"{name}.post_attention_layernorm")
        self._mlp = GatedMlp(load, f"{name}.mlp")
        self._norm = RmsNorm(load, "norm")
        self._embed, self._score = model.embed, model.logits
        self.activations = model.embed(torch.zeros(1, dtype=torch.int32, device=kernels.device)).dtype
        if "embed_tokens.weight" in load.weights or width != model.config.hidden_size:
            table = Linear(load, {"embed_tokens": config.layer.vocab_size}, width).weight
            self._embed = lambda tokens: kernels.embed(table, tokens)
        if "lm_head.weight" in load.weights or config.draft_vocab_size or width != model.config.hidden_size:
            lm_head = Linear(load, {"lm_head": len(vocabulary)}, width)
            self._score = lambda hidden: lm_head(hidden).float()

    def store(self, states: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Writes keys and values, and returns queries and the residual. `inputs` are as a Layout's."""
        tokens, positions, write_slots = inputs
        normed = self._state_norm(states, None)
        qkv = self._qkv(torch.cat([self._token_norm(self._embed(tokens), None), normed], dim=1))
        rotation = self._rope.rotation(positions)
        queries = self._kernels.rotate_and_store(qkv, rotation, write_slots, self.keys, self.values)
        return queries, normed if self.config.norm_before_residual else states

    def step(self, states: Tensor, inputs: Tensor, attention: Any) -> tuple[Tensor, Tensor]:
        """The next states, and logits over `vocabulary`. Overwrites `states`."""
        queries, residual = self.store(states, inputs)
        update = self._output(self._kernels.attend(queries, self.keys, self.values, attention))
        normed = self._norm(residual, self._mlp(self._mlp_norm(residual, update)))
        return residual, self._score(normed)


def read_vocabulary(weights: SafetensorsWeights, config: HeadConfig) -> list[int]:
    """`d2t` holds how far each of a reduced vocabulary's ids lies below the model's."""
    size, whole = config.scored_tokens, config.layer.vocab_size
    if size == whole:
        return list(range(size))
    offsets = weights.stored("d2t").long().flatten().tolist() if "d2t" in weights else []
    ids = [index + offset for index, offset in enumerate(offsets)]
    if len(ids) != size or min(ids) < 0 or max(ids) >= whole:
        lack = f"a d2t that maps its {size} tokens into the model's {whole}"
        raise StartupError(f"the head in {weights.folder} lacks {lack}")
    return ids
