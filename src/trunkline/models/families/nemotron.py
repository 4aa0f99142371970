"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer is a single block, and most mixers are Mamba-2."""

from trunkline.kernels.interface import SQUARED_RELU
from trunkline.models.decoder import Decoder, named_layers
from trunkline.models.layers.attention import Attention
from trunkline.models.layers.block import Block
from trunkline.models.layers.experts import MixtureOfExperts
from trunkline.models.layers.feed_forward import Mlp, RmsNorm
from trunkline.models.layers.mixer import Mixer
from trunkline.models.layers.recurrent import Mamba2
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import FULL, LINEAR, MLP_ONLY


def nemotron(load: LayerLoader) -> Decoder:
    def body(name: str, kind: str) -> Mixer | Mlp | MixtureOfExperts:
        if kind == LINEAR:
            return Mamba2(load, name)
        if kind == FULL:
            return Attention(load, name, rope=None)
        if kind == MLP_ONLY:
            return Mlp(load, name, activation=SQUARED_RELU)
        return MixtureOfExperts(load, name, shared=f"{name}.shared_experts", activation=SQUARED_RELU)

    layers = [
        [Block(RmsNorm(load, f"{name}.norm"), body(f"{name}.mixer", kind))]
        for name, kind in named_layers(load)
    ]
    return Decoder(load, layers, RmsNorm(load, "model.norm_f"))
