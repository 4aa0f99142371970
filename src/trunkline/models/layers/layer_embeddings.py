"""Embeddings for each layer: a further, narrow input of the token that gates a small MLP."""

from torch import Tensor

from trunkline.kernels.interface import GELU
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.feed_forward import RmsNorm
from trunkline.models.loader import LayerLoader

_MIX = 0.5**0.5  # the two sources are summed at this gain


class LayerEmbeddings:
    """The two sources, with all layers side by side: a table, and a projection of the token's embedding."""

    def __init__(self, load: LayerLoader, dim: int) -> None:
        config, width = load.config, load.config.layers * dim
        self.dim, self._kernels = dim, load.kernels
        (self._table,) = load.projection({"model.embed_tokens_per_layer": config.vocab_size}, width).matrices
        self._project = load.projection({"model.per_layer_model_projection": width}, config.hidden_size)
        # The projection is meant to be scaled by hidden_size ** -0.5, which after a norm shows only in `eps`.
        eps = config.norm_eps * config.hidden_size
        self._norm = RmsNorm(load, "model.per_layer_projection_norm", width=dim, eps=eps, gain=_MIX)

    def __call__(self, tokens: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.embed(self._table, tokens), self._project(embedded)

    def of_layer(self, index: int, step: ForwardContext) -> Tensor:
        kernels, start = self._kernels, index * self.dim
        found, projected = (kernels.select_columns(x, start, start + self.dim) for x in step.layer_embeddings)
        kernels.scale(found, self.dim**0.5 * _MIX)
        kernels.add(found, self._norm(projected))
        return found


class LayerEmbeddingMlp:
    """An MLP that has the layer's embedding in place of an up projection."""

    def __init__(self, load: LayerLoader, name: str, embeddings: LayerEmbeddings, index: int) -> None:
        hidden, dim = load.config.hidden_size, embeddings.dim
        self._kernels, self._embeddings, self._index = load.kernels, embeddings, index
        self._gate = load.projection({f"{name}.per_layer_input_gate": dim}, hidden)
        self._down = load.projection({f"{name}.per_layer_projection": hidden}, dim)

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        gate_up = self._kernels.concatenate([self._gate(x), self._embeddings.of_layer(self._index, step)])
        return self._down(self._kernels.activate(gate_up, GELU))
