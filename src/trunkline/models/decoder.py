"""The stack of pre-norm layers that every family is wired into."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trunkline.models.caches import KvLayout, PoolShape
from trunkline.models.interface import Activations, Batch
from trunkline.models.layers.attention import Attention
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.feed_forward import RmsNorm
from trunkline.models.layers.recurrent import Recurrent
from trunkline.models.loader import LayerLoader
from trunkline.models.state import SequenceState, StatePlan

_NO_STATE = StatePlan()


class DecoderLayer(NamedTuple):
    mixer_norm: RmsNorm
    mixer: Attention | Recurrent  # the part that mixes a sequence's tokens
    mlp_norm: RmsNorm
    mlp: Callable[[Tensor], Tensor]
    mixer_output_norm: RmsNorm | None = None
    mlp_output_norm: RmsNorm | None = None


class _Wanted(NamedTuple):
    """What a step asks for. Each combination is recorded once."""

    hidden: bool
    logits: bool
    aux_layers: tuple[int, ...]


def named_layers(load: LayerLoader) -> list[tuple[str, str]]:
    """Each layer's prefix in the checkpoint, and its type."""
    return [(f"model.layers.{index}", kind) for index, kind in enumerate(load.config.layer_types)]


class Decoder:
    capturable = True

    def __init__(
        self, load: LayerLoader, layers: list[DecoderLayer], norm: RmsNorm, input_scale: float = 1
    ) -> None:
        self.config = config = load.config
        self._kernels, self._layers, self._norm, self._input_scale = load.kernels, layers, norm, input_scale
        self._head = load.projection({"model.embed_tokens": config.vocab_size}, config.hidden_size)
        (self._embedding,) = self._head.matrices
        if not config.tied_embeddings or "lm_head.weight" in load.weights:
            self._head = load.projection({"lm_head": config.vocab_size}, config.hidden_size)

        attention = [layer.mixer for layer in layers if isinstance(layer.mixer, Attention)]
        recurrent = [layer.mixer for layer in layers if isinstance(layer.mixer, Recurrent)]
        windows = [layer.cache for layer in attention if layer.cache.window]
        self._ropes = {layer.rope for layer in attention}
        self._kv = KvLayout(layer.cache for layer in attention if not layer.cache.window)
        self.attention_shapes = self._kv.attention_shapes
        # With no full-attention layer, one unused plane gives the cache's tokens a size.
        self.pool_shapes = self._kv.pool_shapes or (PoolShape(1, config.heads.dim, load.kernels.dtype),)
        self.state = SequenceState(windows, recurrent, load.kernels) if windows or recurrent else None

    def bind(self, pools: Sequence[Tensor]) -> None:
        self._kv.bind(pools[: len(self._kv.pool_shapes)])
        self._replay = self._kernels.record(self._run_layers)  # anew, since a recording points into the pools

    def forward(self, batch: Batch) -> Activations:
        output_rows, state = batch.output_rows, batch.state or _NO_STATE
        wanted = _Wanted(output_rows is None or output_rows.numel() > 0, batch.wants_logits, batch.aux_layers)
        hidden, features, logits, *draft_inputs = self._replay(
            wanted,
            batch.tokens,
            batch.positions,
            batch.write_slots,
            output_rows,
            state.window_slots,
            state.state_updates,
            state.draft_rows,
            *batch.attention,
            *state.attention,
        )
        if self.state:
            self.state.finish_step(state.updates, draft_inputs)
        return Activations(hidden, features, None if logits is None else logits.float())

    def embed(self, tokens: Tensor) -> Tensor:
        return self._kernels.embed(self._embedding, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def _run_layers(
        self,
        wanted: _Wanted,
        tokens: Tensor,
        positions: Tensor,
        write_slots: Tensor,
        output_rows: Tensor | None,
        window_slots: Tensor | None,
        state_updates: Any,
        draft_rows: Tensor | None,
        *attention_plans: Any,
    ) -> list[Tensor | None]:
        """The forward pass. It is recorded, so it may touch tensors only through the kernels."""
        kernels, last = self._kernels, len(self._layers) - 1
        shapes = self.attention_shapes + (self.state.attention_shapes if self.state else ())
        rotations = {rope: rope.rotation(positions) for rope in self._ropes}
        plans = dict(zip(shapes, attention_plans, strict=True))
        step = ForwardContext(rotations, write_slots, plans, window_slots, state_updates, draft_rows)

        def outputs_of(x: Tensor) -> Tensor:
            return x if output_rows is None else kernels.select_rows(x, output_rows)

        # `update` is the last block's output. The next norm adds it to `residual`, in the same kernel.
        residual, update = kernels.embed(self._embedding, tokens, self._input_scale), None
        aux_states: dict[int, Tensor] = {}
        # Once the last layer has updated its cache, only the output rows matter, unless EAGLE reads them all.
        drops_rows_early = last + 1 not in wanted.aux_layers
        for index, layer in enumerate(self._layers):
            normed = layer.mixer_norm(residual, update)
            if index in wanted.aux_layers:
                aux_states[index] = kernels.concatenate([residual])  # a copy
            if index < last or not drops_rows_early:
                mixed = layer.mixer(normed, step)
            elif wanted.hidden:
                mixed, residual = outputs_of(layer.mixer(normed, step)), outputs_of(residual)
            else:
                layer.mixer.update_cache(normed, step)
                break
            update = _normed(layer.mixer_output_norm, layer.mixer.output(mixed))
            update = _normed(layer.mlp_output_norm, layer.mlp(layer.mlp_norm(residual, update)))

        if not drops_rows_early:
            hidden, aux_states[last + 1] = outputs_of(self._norm(residual, update)), residual
        else:
            hidden = self._norm(residual, update) if wanted.hidden else outputs_of(residual)
        features = [aux_states[index] for index in wanted.aux_layers]
        logits = self._head(hidden) if wanted.logits else None
        return [hidden, kernels.concatenate(features) if features else None, logits, *step.draft_inputs]


def _normed(norm: RmsNorm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x, None)
