"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts with sigmoid routing after a few MLPs."""

from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.block import DecoderLayer, pre_norm_layer
from trunkline.models.layers.experts import MixtureOfExperts
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.latent_attention import LatentAttention
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.models.multi_token import MultiTokenLayer, head_name


def deepseek(load: LayerLoader) -> Decoder:
    rope = _rope(load)
    layers = [_layer(load, name, index, rope) for index, (name, _) in enumerate(named_layers(load))]
    return Decoder(load, layers, RmsNorm(load, "model.norm"))


def deepseek_head(load: LayerLoader) -> MultiTokenLayer:
    return MultiTokenLayer(load, _layer(load, head_name(load.config), load.config.layers, _rope(load)))


def _rope(load: LayerLoader) -> Rope:
    assert load.config.latent is not None
    return Rope(load.config.rope, load.config.latent.rotary_dim, load.kernels)


def _layer(load: LayerLoader, name: str, index: int, rope: Rope) -> DecoderLayer:
    attention = LatentAttention(load, f"{name}.self_attn", rope, f"{name}.input_layernorm")
    if not load.config.has_experts(index):
        return pre_norm_layer(load, name, attention, Mlp(load, f"{name}.mlp"))
    experts = MixtureOfExperts(load, f"{name}.mlp", shared=f"{name}.mlp.shared_experts")
    return pre_norm_layer(load, name, attention, experts)
