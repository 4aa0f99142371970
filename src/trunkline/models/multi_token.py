"""The multi-token head that some checkpoints carry: one more layer, which predicts the token after next."""

from typing import Any

from torch import Tensor

from trunkline.models.caches import KvCache
from trunkline.models.layers.block import DecoderLayer, ResidualStream
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.feed_forward import RmsNorm
from trunkline.models.layers.mixer import Mixer
from trunkline.models.loader import LayerLoader
from trunkline.sources.config import ModelConfig


def head_name(config: ModelConfig) -> str:
    """Its tensors go by the name of the layer after the model's last."""
    return f"model.layers.{config.layers}"


class MultiTokenLayer:
    """Reads a token's embedding, and the normalized final state of the token before.

    Its own result stands in for that state when it drafts further. `inputs` are as a StepLayout's.
    """

    def __init__(self, load: LayerLoader, layer: DecoderLayer, norm_offset: float = 0) -> None:
        name, hidden, attention = head_name(load.config), load.config.hidden_size, layer[0].body
        assert isinstance(attention, Mixer)
        assert isinstance(attention.cache, KvCache)
        self.cache, self.device = attention.cache, load.kernels.device
        self.model_norm = RmsNorm(load, "model.norm", norm_offset)
        self._kernels, self._layer, self._attention = load.kernels, layer, attention
        self._token_norm = RmsNorm(load, f"{name}.enorm", norm_offset)
        self._state_norm = RmsNorm(load, f"{name}.hnorm", norm_offset)
        self._fuse = load.projection({f"{name}.eh_proj": hidden}, 2 * hidden)
        self._norm = RmsNorm(load, f"{name}.shared_head.norm", norm_offset)

    def store(self, embedded: Tensor, states: Tensor, inputs: Tensor) -> None:
        """Only writes the rows' KV."""
        normed = self._start(embedded, states).read(self._layer[0].norm)
        self._attention.update_cache(normed, self._context(inputs, None))

    def step(self, embedded: Tensor, states: Tensor, inputs: Tensor, attention: Any) -> Tensor:
        stream, context = self._start(embedded, states), self._context(inputs, attention)
        for block in self._layer:
            block.run(stream, context)
        return stream.read(self._norm)

    def _start(self, embedded: Tensor, states: Tensor) -> ResidualStream:
        both = self._kernels.concatenate([self._token_norm(embedded), self._state_norm(states)])
        return ResidualStream(self._kernels, self._fuse(both))

    def _context(self, inputs: Tensor, attention: Any) -> ForwardContext:
        (_, positions, write_slots), rope = inputs, self._attention.rope
        rotations = {rope: rope.rotation(positions)} if rope else {}
        return ForwardContext(rotations, write_slots, {self.cache.shape: attention})
