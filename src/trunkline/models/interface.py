"""What the runner gives a model, and what it may ask of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from trunkline.models.caches import AttentionShape, PoolShape
from trunkline.models.state import SequenceState, StatePlan
from trunkline.sources.config import ModelConfig


class KeptRows(NamedTuple):
    """Lets the layers that only read shared KV skip the rows whose results are not wanted."""

    rows: Tensor  # the distinct output rows, in ascending order
    output_rows: Tensor  # as in Batch, but counted among `rows`
    attention: Sequence[Any]  # for `rows`: a plan for each of the model's shapes, and then the state's


@dataclass(slots=True)
class Batch:
    """One step's rows. Tensors are int32, on the device."""

    tokens: Tensor
    positions: Tensor
    write_slots: Tensor  # negative for a row whose KV is cached already
    attention: Sequence[Any]  # from Kernels.plan_attention, for each of the model's `attention_shapes`
    output_rows: Tensor | None  # the rows whose final hidden state is wanted; None for all
    aux_layers: tuple[int, ...] = ()  # layers whose input, the residual stream, is wanted for every row
    state: StatePlan | None = None  # if the model has sequence state
    long_rope: Tensor | None = None  # bool for each row: is its sequence long for LongRoPE? None if none is
    wants_logits: bool = False  # of all the output rows
    kept: KeptRows | None = None


class Activations(NamedTuple):
    hidden: Tensor  # final and normalized, for the output rows
    features: Tensor | None  # the auxiliary hidden states, side by side; None if none was asked for
    logits: Tensor | None = None  # float32, if they were asked for


class Model(Protocol):
    config: ModelConfig
    pool_shapes: tuple[PoolShape, ...]  # at least one
    attention_shapes: tuple[AttentionShape, ...]  # of the layers that read those pools
    state: SequenceState | None
    shares_kv: bool  # whether it can use `Batch.kept`
    capturable: bool  # whether a forward pass is kernel calls alone, as a CUDA graph needs

    def bind(self, pools: Sequence[Tensor]) -> None:
        """Gives the model a pool for each of its `pool_shapes`."""

    def forward(self, batch: Batch) -> Activations: ...

    def embed(self, tokens: Tensor) -> Tensor:
        """Rows of the embedding matrix, unscaled."""

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary]"""
