"""gpt-oss: attention with sinks, half of it over a short window, and experts with biases."""

from trunkline.kernels.interface import Activation
from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention
from trunkline.models.layers.block import pre_norm_layer
from trunkline.models.layers.experts import MixtureOfExperts
from trunkline.models.layers.feed_forward import RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import SLIDING


def gpt_oss(load: LayerLoader) -> Decoder:
    config, options = load.config, load.config.options
    rope = Rope(config.rope, config.heads.dim, load.kernels)
    activation = Activation(
        "clamped_silu", options.get("swiglu_alpha", 1.702), options.get("swiglu_limit", 7.0)
    )
    layers = []
    for name, kind in named_layers(load):
        attention = Attention(load, f"{name}.self_attn", rope, sliding=kind == SLIDING, has_sinks=True)
        experts = MixtureOfExperts(
            load, f"{name}.mlp", router="router", activation=activation, has_biases=True
        )
        layers.append(pre_norm_layer(load, name, attention, experts))
    return Decoder(load, layers, RmsNorm(load, "model.norm"))
