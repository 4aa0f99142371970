"""Residual blocks, of which a decoder layer has one or a few."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from trunkline.kernels.interface import Kernels
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.feed_forward import RmsNorm
from trunkline.models.layers.layer_embeddings import LayerEmbeddingMlp
from trunkline.models.layers.mixer import Mixer
from trunkline.models.loader import LayerLoader


class ResidualStream:
    """An update waits for the next norm, which adds it in the same kernel."""

    def __init__(self, kernels: Kernels, values: Tensor) -> None:
        self.kernels, self._values = kernels, values
        self._update: Tensor | None = None

    def add(self, update: Tensor) -> None:
        assert self._update is None
        self._update = update

    def read(self, norm: RmsNorm | None = None) -> Tensor:
        """Without a norm, it is the stream itself and not a copy."""
        update, self._update = self._update, None
        if norm:
            return norm(self._values, update)
        if update is not None:
            self.kernels.add(self._values, update)
        return self._values

    def keep_rows(self, rows: Tensor) -> None:
        self._values = self.kernels.select_rows(self.read(), rows)


class Block(NamedTuple):
    """stream = (stream + output_norm(body(norm(stream))) * output_scale) * stream_scale"""

    norm: RmsNorm | None
    body: Mixer | LayerEmbeddingMlp | Callable[[Tensor], Tensor]
    output_norm: RmsNorm | None = None
    output_scale: float = 1
    stream_scale: float = 1

    def run(self, stream: ResidualStream, step: ForwardContext) -> None:
        x, body = stream.read(self.norm), self.body
        self.finish(stream, body(x, step) if isinstance(body, Mixer | LayerEmbeddingMlp) else body(x))

    def finish(self, stream: ResidualStream, output: Tensor) -> None:
        if self.output_norm:
            output = self.output_norm(output)
        if self.output_scale != 1:
            stream.kernels.scale(output, self.output_scale)
        stream.add(output)
        if self.stream_scale != 1:
            stream.kernels.scale(stream.read(), self.stream_scale)


DecoderLayer: TypeAlias = Sequence[Block]  # only its first may be a mixer


def pre_norm_layer(
    load: LayerLoader,
    name: str,
    mixer: Mixer,
    mlp: Callable[[Tensor], Tensor],
    *,
    norm_offset: float = 0,
    output_scale: float = 1,
) -> DecoderLayer:
    """The usual layer, under the usual names: a mixer and an MLP, each after a norm."""
    bodies: dict[str, Mixer | Callable[[Tensor], Tensor]] = {"input": mixer, "post_attention": mlp}
    return [
        Block(RmsNorm(load, f"{name}.{place}_layernorm", norm_offset), body, output_scale=output_scale)
        for place, body in bodies.items()
    ]
