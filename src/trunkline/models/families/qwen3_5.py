"""Qwen3.5, dense or with experts: the gated delta rule, with gated full attention in a few layers."""

from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention, head_norms
from trunkline.models.layers.block import DecoderLayer, pre_norm_layer
from trunkline.models.layers.experts import MixtureOfExperts
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.recurrent import GatedDelta
from trunkline.models.layers.rope import Rope
from trunkline.models.loader import LayerLoader
from trunkline.models.multi_token import MultiTokenLayer, head_name
from trunkline.sources.shapes import FULL


def qwen3_5(load: LayerLoader) -> Decoder:
    rope = _rope(load)
    layers = [_layer(load, name, kind, rope) for name, kind in named_layers(load)]
    return Decoder(load, layers, RmsNorm(load, "model.norm", offset=1))


def qwen3_5_head(load: LayerLoader) -> MultiTokenLayer:
    return MultiTokenLayer(load, _layer(load, head_name(load.config), FULL, _rope(load)), norm_offset=1)


def _rope(load: LayerLoader) -> Rope:
    config = load.config
    return Rope(config.rope, int(config.heads.dim * config.rope["partial_rotary_factor"]), load.kernels)


def _layer(load: LayerLoader, name: str, kind: str, rope: Rope) -> DecoderLayer:
    mixer = (
        _attention(load, f"{name}.self_attn", rope) if kind == FULL else _delta(load, f"{name}.linear_attn")
    )
    return pre_norm_layer(load, name, mixer, _mlp(load, f"{name}.mlp"), norm_offset=1)


def _attention(load: LayerLoader, name: str, rope: Rope) -> Attention:
    norms = head_norms(load, f"{name}.q_norm", f"{name}.k_norm", offset=1)
    return Attention(load, name, rope, norms=norms, gated=True)


def _delta(load: LayerLoader, name: str) -> GatedDelta:
    options = load.config.options
    keys = options["linear_num_key_heads"], options["linear_key_head_dim"]
    values = options["linear_num_value_heads"], options["linear_value_head_dim"]
    return GatedDelta(load, name, keys, values, options["linear_conv_kernel_dim"])


def _mlp(load: LayerLoader, name: str) -> Mlp | MixtureOfExperts:
    if not load.config.experts:
        return Mlp(load, name)
    return MixtureOfExperts(load, name, shared=f"{name}.shared_expert", shared_gate="shared_expert_gate")
