"""Llama; Mistral and Ministral, which may add sliding windows; and Qwen2, which adds biases to q, k and v."""

from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention
from trunkline.models.layers.block import pre_norm_layer
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import SLIDING


def llama(load: LayerLoader, qkv_bias: bool = False) -> Decoder:
    rope = Rope(load.config.rope, load.config.heads.dim, load.kernels)
    layers = []
    for name, kind in named_layers(load):
        attention = Attention(load, f"{name}.self_attn", rope, sliding=kind == SLIDING, qkv_bias=qkv_bias)
        layers.append(pre_norm_layer(load, name, attention, Mlp(load, f"{name}.mlp")))
    return Decoder(load, layers, RmsNorm(load, "model.norm"))


def qwen2(load: LayerLoader) -> Decoder:
    return llama(load, qkv_bias=True)
