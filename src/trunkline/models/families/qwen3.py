"""Qwen3, which normalizes query and key heads, and Qwen3-MoE, which also routes among experts."""

from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention, head_norms
from trunkline.models.layers.block import pre_norm_layer
from trunkline.models.layers.experts import MixtureOfExperts
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import SLIDING


def qwen3(load: LayerLoader) -> Decoder:
    rope = Rope(load.config.rope, load.config.heads.dim, load.kernels)
    layers = []
    for index, (name, kind) in enumerate(named_layers(load)):
        norms = head_norms(load, f"{name}.self_attn.q_norm", f"{name}.self_attn.k_norm")
        attention = Attention(load, f"{name}.self_attn", rope, sliding=kind == SLIDING, norms=norms)
        mlp = MixtureOfExperts if load.config.has_experts(index) else Mlp
        layers.append(pre_norm_layer(load, name, attention, mlp(load, f"{name}.mlp")))
    return Decoder(load, layers, RmsNorm(load, "model.norm"))
