"""The network of an EAGLE-3 head: one decoder layer over a token and the state before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trunkline.models.channel_scales import AttentionWeights, attention_cache
from trunkline.models.interface import Model
from trunkline.models.layers.attention import head_norms
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.speculation.head_config import HeadConfig


class EagleHead:
    def __init__(self, config: HeadConfig, load: LayerLoader, model: Model, vocabulary: list[int]) -> None:
        name, width, heads = "midlayer", config.layer.hidden_size, config.layer.heads
        query_width, kv_width = heads.query * heads.dim, heads.key_value * heads.dim
        attention, bias = f"{name}.self_attn", config.layer.attention_bias
        self.config = config
        self.width, self.window, self.aux_layers = width, config.layer.window, config.aux_layers
        self.vocabulary: Sequence[int] = vocabulary
        self._fusion = _Fusion(config, load, model.config.hidden_size)
        self._kernels = kernels = load.kernels
        self._rope = Rope(config.layer.rope, config.rotary_dim, kernels)
        self._token_norm = RmsNorm(load, f"{name}.input_layernorm")
        self._state_norm = RmsNorm(load, f"{name}.hidden_norm")
        # Apart, since most tokens only have their keys and values stored.
        self._query = load.projection({f"{attention}.q_proj": query_width}, 2 * width, bias=bias)
        self._key_value = load.projection(
            {f"{attention}.{part}_proj": kv_width for part in "kv"}, 2 * width, bias=bias
        )
        # Only the tensors tell a layer like Qwen3's: its name is also on layers that lack these norms.
        norms = f"{attention}.q_norm", f"{attention}.k_norm"
        self._head_norms = head_norms(load, *norms) if f"{norms[1]}.weight" in load.weights else None
        self._output = load.projection({f"{attention}.o_proj": width}, query_width, bias=bias)
        q, k, v, o = (f"{attention}.{part}_proj" for part in "qkvo")
        weights = AttentionWeights(q, k, v, o, 2 * width, bias, self._head_norms, config.rotary_dim)
        self.cache = attention_cache(load, heads, weights)
        self._mlp_norm = RmsNorm(load, f"{name}.post_attention_layernorm")
        self._mlp = Mlp(load, f"{name}.mlp")
        self._norm = RmsNorm(load, "norm")
        self._embed, self._score = model.embed, model.logits
        self.activations = model.embed(torch.zeros(1, dtype=torch.int32, device=kernels.device)).dtype
        if "embed_tokens.weight" in load.weights or width != model.config.hidden_size:
            (table,) = load.projection({"embed_tokens": config.layer.vocab_size}, width).matrices
            self._embed = lambda tokens: kernels.embed(table, tokens)
        can_borrow = (len(vocabulary), width) == (model.config.vocab_size, model.config.hidden_size)
        if "lm_head.weight" in load.weights or not can_borrow:
            lm_head = load.projection({"lm_head": len(vocabulary)}, width)
            self._score = lambda hidden: lm_head(hidden).float()

    def fuse(self, features: Tensor) -> Tensor:
        return self._fusion(features)

    def store(self, states: Tensor, inputs: Tensor) -> None:
        self._rotate_and_store(self._key_value(self._beside_tokens(self._state_norm(states), inputs)), inputs)

    def step(self, states: Tensor, inputs: Tensor, attention: Any) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        both = self._beside_tokens(normed, inputs)
        queries = self._rotate_and_store(torch.cat([self._query(both), self._key_value(both)], dim=1), inputs)
        residual = normed if self.config.norm_before_residual else states
        keys, values, scales = self.cache.keys, self.cache.values, self.cache.channel_scales
        update = self._output(self._kernels.attend(queries, keys, values, attention, channel_scales=scales))
        normed = self._norm(residual, self._mlp(self._mlp_norm(residual, update)))
        return normed if self.config.norm_output else residual, self._score(normed)

    def _beside_tokens(self, normed_states: Tensor, inputs: Tensor) -> Tensor:
        return self._kernels.concatenate([self._token_norm(self._embed(inputs[0])), normed_states])

    def _rotate_and_store(self, qkv: Tensor, inputs: Tensor) -> Tensor:
        (_, positions, write_slots), cache = inputs, self.cache
        rotation = self._rope.rotation(positions)
        return self._kernels.rotate_and_store(
            qkv, rotation, write_slots, cache.keys, cache.values, self._head_norms, cache.channel_scales
        )


class _Fusion:
    """Makes one state of the hidden states that the head reads, each `width` wide."""

    def __init__(self, config: HeadConfig, load: LayerLoader, width: int) -> None:
        count = len(config.aux_layers)
        self._kernels, self._eps = load.kernels, config.layer.norm_eps
        self._norms: list[list[Tensor]] = []  # in order; each cuts the features into as many equal parts
        if config.norm_before_fc:
            self._norms.append([load.vector("input_norm.weight", count * width)])
        if config.fc_norm:
            self._norms.append([load.vector(f"fc_norm.{index}.weight", width) for index in range(count)])
        self._fc = load.projection(
            {"fc": config.layer.hidden_size}, count * width, bias="fc.bias" in load.weights
        )

    def __call__(self, features: Tensor) -> Tensor:
        for weights in self._norms:
            parts = zip(features.chunk(len(weights), dim=1), weights, strict=True)
            normed = [self._kernels.rms_norm(x.contiguous(), None, weight, self._eps) for x, weight in parts]
            features = torch.cat(normed, dim=1)
        return self._fc(features)
