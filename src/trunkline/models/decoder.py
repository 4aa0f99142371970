"""The stack of residual layers that every family is wired into."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from trunkline.errors import StartupError
from trunkline.models.caches import AttentionShape, KvCache, KvLayout, PoolShape
from trunkline.models.interface import Activations, Batch
from trunkline.models.layers.block import DecoderLayer, ResidualStream
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.feed_forward import RmsNorm
from trunkline.models.layers.layer_embeddings import LayerEmbeddings
from trunkline.models.layers.mixer import Mixer
from trunkline.models.layers.recurrent import Recurrent
from trunkline.models.loader import LayerLoader
from trunkline.models.state import SequenceState, StatePlan

_NO_STATE = StatePlan()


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
        self,
        load: LayerLoader,
        layers: Sequence[DecoderLayer],
        norm: RmsNorm,
        *,
        input_scale: float = 1,
        layer_embeddings: LayerEmbeddings | None = None,
        logit_scale: float = 1,
        logit_cap: float | None = None,
    ) -> None:
        self.config = config = load.config
        self._kernels, self._layers, self._norm = load.kernels, layers, norm
        self._input_scale, self._layer_embeddings = input_scale, layer_embeddings
        self._logit_scale, self._logit_cap = logit_scale, logit_cap
        self._head = load.projection({"model.embed_tokens": config.vocab_size}, config.hidden_size)
        (self._embedding,) = self._head.matrices
        if not config.tied_embeddings or "lm_head.weight" in load.weights:
            self._head = load.projection({"lm_head": config.vocab_size}, config.hidden_size)

        self._layer_of_mixer = {
            block.body: index
            for index, layer in enumerate(layers)
            for block in layer
            if isinstance(block.body, Mixer)
        }
        mixers = list(self._layer_of_mixer)
        caches = [mixer.cache for mixer in mixers if isinstance(mixer.cache, KvCache)]
        if load.int8_kv and not caches:
            raise StartupError("--kv-cache-dtype int8 has nothing to act on: this model has no attention")
        windows = [cache for cache in caches if cache.window]
        recurrent = [mixer for mixer in mixers if isinstance(mixer, Recurrent)]
        self.shares_kv = not all(mixer.owns_cache for mixer in mixers)
        self._ropes = {mixer.rope for mixer in mixers if mixer.rope}
        self._kv = KvLayout(cache for cache in caches if not cache.window)
        self.attention_shapes = self._kv.attention_shapes
        # With no full-attention layer, one unused plane gives the cache's tokens a size.
        self.pool_shapes = self._kv.pool_shapes or (PoolShape(1, config.heads.dim, load.kernels.dtype),)
        self.state = SequenceState(windows, recurrent, load.kernels) if windows or recurrent else None

    def bind(self, pools: Sequence[Tensor]) -> None:
        self._kv.bind(pools[: len(self._kv.pool_shapes)])
        self._replay = self._kernels.record(self._run_layers)  # anew, since a recording points into the pools

    def forward(self, batch: Batch) -> Activations:
        output_rows, state, kept = batch.output_rows, batch.state or _NO_STATE, batch.kept
        wanted = _Wanted(output_rows is None or output_rows.numel() > 0, batch.wants_logits, batch.aux_layers)
        if kept and not self._narrowing_mixer(wanted, has_kept_plans=True):
            kept = None
        hidden, features, logits, *draft_inputs = self._replay(
            wanted,
            batch.tokens,
            batch.positions,
            batch.write_slots,
            kept.rows if kept else output_rows,
            kept.output_rows if kept else None,
            state.window_slots,
            state.state_updates,
            state.draft_rows,
            *batch.attention,
            *state.attention,
            *(kept.attention if kept else ()),
        )
        if self.state:
            self.state.finish_step(state.updates, draft_inputs)
        return Activations(hidden, features, None if logits is None else logits.float())

    def embed(self, tokens: Tensor) -> Tensor:
        return self._kernels.embed(self._embedding, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden).float()

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self._logit_scale != 1:
            self._kernels.scale(logits, self._logit_scale)
        if self._logit_cap:
            self._kernels.soft_cap(logits, self._logit_cap)
        return logits

    def _narrowing_mixer(self, wanted: _Wanted, has_kept_plans: bool) -> Mixer | None:
        """The mixer after which only the output rows go on. None if a drafter reads later layers' rows.

        Once every cache is written, the other rows have done their part. But layers that share KV can do
        without them only if they have attention plans for the rest.
        """
        skips_sharing = has_kept_plans or not wanted.hidden
        needed = [mixer for mixer in self._layer_of_mixer if mixer.owns_cache or not skips_sharing]
        if needed and max(wanted.aux_layers, default=0) <= self._layer_of_mixer[needed[-1]]:
            return needed[-1]
        return None

    def _run_layers(
        self,
        wanted: _Wanted,
        tokens: Tensor,
        positions: Tensor,
        write_slots: Tensor,
        kept_rows: Tensor | None,
        outputs_among_kept: Tensor | None,
        window_slots: Tensor | None,
        state_updates: Any,
        draft_rows: Tensor | None,
        *attention_plans: Any,
    ) -> list[Tensor | None]:
        """The forward pass. It is recorded, so it may touch tensors only through the kernels.

        `kept_rows` go on past the narrowing mixer. The output rows are those, or `outputs_among_kept`.
        """
        kernels = self._kernels
        shapes = self.attention_shapes + (self.state.attention_shapes if self.state else ())
        plans = dict(zip(shapes, attention_plans[: len(shapes)], strict=True))
        kept_plans = dict(zip(shapes, attention_plans[len(shapes) :], strict=False))
        rotations = {rope: rope.rotation(positions) for rope in self._ropes}
        step = ForwardContext(rotations, write_slots, plans, window_slots, state_updates, draft_rows)
        stream, narrowing = self._start(tokens, step), self._narrowing_mixer(wanted, bool(kept_plans))

        aux_states: dict[int, Tensor] = {}
        for index, layer in enumerate(self._layers):
            if index in wanted.aux_layers:
                aux_states[index] = kernels.concatenate([stream.read()])  # a copy
            if narrowing and not wanted.hidden and index == self._layer_of_mixer[narrowing]:
                narrowing.update_cache(stream.read(layer[0].norm), step)
                break
            for block in layer:
                if narrowing and block.body is narrowing and kept_rows is not None:
                    mixed = kernels.select_rows(narrowing.mix(stream.read(block.norm), step), kept_rows)
                    stream.keep_rows(kept_rows)
                    step = self._narrowed(step, kept_rows, kept_plans)
                    block.finish(stream, narrowing.output(mixed))
                else:
                    block.run(stream, step)

        is_narrow = narrowing is not None and wanted.hidden
        hidden = stream.read(self._norm if wanted.hidden else None)
        aux_states[len(self._layers)] = stream.read()
        if (rows := outputs_among_kept if is_narrow else kept_rows) is not None:
            hidden = kernels.select_rows(hidden, rows)
        features = [aux_states[index] for index in wanted.aux_layers]
        logits = self._logits(hidden) if wanted.logits else None
        return [hidden, kernels.concatenate(features) if features else None, logits, *step.draft_inputs]

    def _start(self, tokens: Tensor, step: ForwardContext) -> ResidualStream:
        embedded = self.embed(tokens)
        if self._input_scale != 1:
            self._kernels.scale(embedded, self._input_scale)
        if self._layer_embeddings:
            step.layer_embeddings = self._layer_embeddings(tokens, embedded)
        return ResidualStream(self._kernels, embedded)

    def _narrowed(
        self, step: ForwardContext, rows: Tensor, plans: dict[AttentionShape, Any]
    ) -> ForwardContext:
        select = self._kernels.select_rows
        rotations = {rope: select(angles, rows) for rope, angles in step.rotations.items() if plans}
        embeddings = tuple(select(each, rows) for each in step.layer_embeddings)
        return replace(step, rotations=rotations, attention=plans, layer_embeddings=embeddings)
