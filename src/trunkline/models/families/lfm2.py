"""LFM2: short gated convolutions, with full attention in a few layers."""

from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention, head_norms
from trunkline.models.layers.block import Block
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.recurrent import ShortConvolution
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.config import ModelConfig
from trunkline.sources.shapes import FULL


def lfm2(load: LayerLoader) -> Decoder:
    config = load.config
    rope = Rope(config.rope, config.heads.dim, load.kernels)

    def mixer(name: str, kind: str) -> Attention | ShortConvolution:
        if kind != FULL:
            return ShortConvolution(load, f"{name}.conv", config.options["conv_L_cache"])
        norms = head_norms(load, f"{name}.self_attn.q_layernorm", f"{name}.self_attn.k_layernorm")
        return Attention(load, f"{name}.self_attn", rope, norms=norms, output="out_proj")

    def mlp(name: str) -> Mlp:
        return Mlp(load, name, parts=("w1", "w3", "w2"), inner=_mlp_width(config))

    layers = [
        [
            Block(RmsNorm(load, f"{name}.operator_norm"), mixer(name, kind)),
            Block(RmsNorm(load, f"{name}.ffn_norm"), mlp(f"{name}.feed_forward")),
        ]
        for name, kind in named_layers(load)
    ]
    return Decoder(load, layers, RmsNorm(load, "model.embedding_norm"))


def _mlp_width(config: ModelConfig) -> int:
    options = config.options
    if not options["block_auto_adjust_ff_dim"]:
        return config.intermediate_size
    width = int(options["block_ffn_dim_multiplier"] * (2 * config.intermediate_size // 3))
    return width + -width % int(options["block_multiple_of"])
