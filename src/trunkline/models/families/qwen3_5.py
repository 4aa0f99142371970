"""Qwen3.5: the gated delta rule, with gated full attention in a few layers."""

from trunkline.models.decoder import Decoder, DecoderLayer, named_layers
from trunkline.models.layers.attention import Attention, head_norms
from trunkline.models.layers.feed_forward import GatedMlp, RmsNorm
from trunkline.models.layers.recurrent import GatedDelta
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.config import FULL


def qwen3_5(load: LayerLoader) -> Decoder:
    config, options = load.config, load.config.options
    turned = int(config.heads.dim * config.rope["partial_rotary_factor"])
    rope = Rope(config.rope, turned, load.kernels)
    keys = options["linear_num_key_heads"], options["linear_key_head_dim"]
    values = options["linear_num_value_heads"], options["linear_value_head_dim"]

    def mixer(name: str, kind: str) -> Attention | GatedDelta:
        if kind != FULL:
            return GatedDelta(load, f"{name}.linear_attn", keys, values, options["linear_conv_kernel_dim"])
        norms = head_norms(load, f"{name}.self_attn.q_norm", f"{name}.self_attn.k_norm", offset=1)
        return Attention(load, f"{name}.self_attn", rope, norms=norms, gated=True)

    layers = [
        DecoderLayer(
            RmsNorm(load, f"{name}.input_layernorm", offset=1),
            mixer(name, kind),
            RmsNorm(load, f"{name}.post_attention_layernorm", offset=1),
            GatedMlp(load, f"{name}.mlp"),
        )
        for name, kind in named_layers(load)
    ]
    return Decoder(load, layers, RmsNorm(load, "model.norm", offset=1))
