"""Gemma 3: mostly sliding windows, with a norm on each side of every block."""

from trunkline.kernels.interface import GELU
from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention, head_norms
from trunkline.models.layers.block import Block
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import FULL, SLIDING


def gemma3(load: LayerLoader) -> Decoder:
    config = load.config
    ropes = {kind: Rope(config.rope[kind], config.heads.dim, load.kernels) for kind in (FULL, SLIDING)}
    scale = config.options["query_pre_attn_scalar"] ** -0.5

    def norm(name: str) -> RmsNorm:
        return RmsNorm(load, name, offset=1)

    layers = []
    # A window too wide to hide anything makes a layer FULL, but the layer keeps its declared type's angles.
    for (name, kind), declared in zip(named_layers(load), config.options["layer_types"], strict=True):
        norms = head_norms(load, f"{name}.self_attn.q_norm", f"{name}.self_attn.k_norm", offset=1)
        attention = Attention(
            load, f"{name}.self_attn", ropes[declared], sliding=kind == SLIDING, norms=norms, scale=scale
        )
        mlp = Mlp(load, f"{name}.mlp", activation=GELU)
        layer = [
            Block(norm(f"{name}.input_layernorm"), attention, norm(f"{name}.post_attention_layernorm")),
            Block(norm(f"{name}.pre_feedforward_layernorm"), mlp, norm(f"{name}.post_feedforward_layernorm")),
        ]
        layers.append(layer)
    return Decoder(load, layers, norm("model.norm"), input_scale=config.hidden_size**0.5)
