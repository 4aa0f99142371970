"""Granite 4: Mamba-2 with attention in a few layers, dense or with experts, and four fixed multipliers."""

from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention
from trunkline.models.layers.block import pre_norm_layer
from trunkline.models.layers.experts import MixtureOfExperts
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.mixer import Mixer
from trunkline.models.layers.recurrent import Mamba2
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import LINEAR


def granite(load: LayerLoader) -> Decoder:
    config, options = load.config, load.config.options
    has_rope = options["position_embedding_type"] == "rope"
    rope = Rope(config.rope, config.heads.dim, load.kernels) if has_rope else None

    def mixer(name: str, kind: str) -> Mixer:
        if kind == LINEAR:
            return Mamba2(load, f"{name}.mamba")
        return Attention(load, f"{name}.self_attn", rope, scale=options["attention_multiplier"])

    def mlp(name: str) -> Mlp | MixtureOfExperts:
        if not config.experts:
            return Mlp(load, f"{name}.shared_mlp", inner=options["shared_intermediate_size"])
        return MixtureOfExperts(
            load, f"{name}.block_sparse_moe", router="router", shared=f"{name}.shared_mlp"
        )

    layers = [
        pre_norm_layer(load, name, mixer(name, kind), mlp(name), output_scale=options["residual_multiplier"])
        for name, kind in named_layers(load)
    ]
    input_scale, logit_scale = options["embedding_multiplier"], 1 / options["logits_scaling"]
    return Decoder(
        load, layers, RmsNorm(load, "model.norm"), input_scale=input_scale, logit_scale=logit_scale
    )
