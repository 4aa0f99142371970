"""Gemma 3: mostly sliding windows, with a norm on each side of every layer."""

from trunkline.models.decoder import Decoder, DecoderLayer, named_layers
from trunkline.models.layers.attention import Attention, head_norms
from trunkline.models.layers.feed_forward import GatedMlp, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.config import FULL, SLIDING


def gemma3(load: LayerLoader) -> Decoder:
    config = load.config
    ropes = {kind: Rope(config.rope[kind], config.heads.dim, load.kernels) for kind in (FULL, SLIDING)}
    scale = config.options["query_pre_attn_scalar"] ** -0.5
    layers = []
    # A window too wide to hide anything makes a layer FULL, but the layer keeps its declared type's angles.
    for (name, kind), declared in zip(named_layers(load), config.options["layer_types"], strict=True):
        attention, rope = f"{name}.self_attn", ropes[declared]
        norms = head_norms(load, f"{attention}.q_norm", f"{attention}.k_norm", offset=1)
        layer = DecoderLayer(
            RmsNorm(load, f"{name}.input_layernorm", offset=1),
            Attention(load, attention, rope, sliding=kind == SLIDING, norms=norms, scale=scale),
            RmsNorm(load, f"{name}.pre_feedforward_layernorm", offset=1),
            GatedMlp(load, f"{name}.mlp", gelu=True),
            mixer_output_norm=RmsNorm(load, f"{name}.post_attention_layernorm", offset=1),
            mlp_output_norm=RmsNorm(load, f"{name}.post_feedforward_layernorm", offset=1),
        )
        layers.append(layer)
    return Decoder(load, layers, RmsNorm(load, "model.norm", offset=1), input_scale=config.hidden_size**0.5)
