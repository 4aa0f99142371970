"""Llama; Mistral and Ministral, which may add sliding windows; and Qwen2, which adds biases to q, k and v."""

from trunkline.models.decoder import Decoder, DecoderLayer, named_layers
from trunkline.models.layers.attention import Attention
from trunkline.models.layers.feed_forward import GatedMlp, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.config import SLIDING


def llama(load: LayerLoader, qkv_bias: bool = False) -> Decoder:
    rope = Rope(load.config.rope, load.config.heads.dim, load.kernels)
    layers = [
        DecoderLayer(
            RmsNorm(load, f"{name}.input_layernorm"),
            Attention(load, f"{name}.self_attn", rope, sliding=kind == SLIDING, qkv_bias=qkv_bias),
            RmsNorm(load, f"{name}.post_attention_layernorm"),
            GatedMlp(load, f"{name}.mlp"),
        )
        for name, kind in named_layers(load)
    ]
    return Decoder(load, layers, RmsNorm(load, "model.norm"))


def qwen2(load: LayerLoader) -> Decoder:
    return llama(load, qkv_bias=True)
