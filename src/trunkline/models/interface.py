"""What the runner gives a model, and what it may ask of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from trunkline.kernels.interface import NOWHERE as NOWHERE
from trunkline.kernels.interface import StateUpdate as StateUpdate
from trunkline.sources.config import ModelConfig


class PoolShape(NamedTuple):
    """State that a model keeps for every token. Its pool is [planes, slots, dim]."""

    planes: int
    dim: int


@dataclass(slots=True)
class Batch:
    """One step's rows. Tensors are int32, on the device."""

    tokens: Tensor
    positions: Tensor
    write_slots: Tensor  # negative for a row that is only replayed
    attention: Any  # from Kernels.plan_attention
    output_rows: Tensor | None  # the rows whose final state is wanted; None for all
    aux_layers: tuple[int, ...] = ()  # layers whose input, the residual stream, is wanted for every row
    state: Any = None  # from State.plan, if the model has a State
    long_rope: Tensor | None = None  # bool for each row: is its sequence long for LongRoPE? None if none is


class Activations(NamedTuple):
    hidden: Tensor  # final and normalized, for the output rows
    features: Tensor | None  # [rows, taps * hidden size]; None without taps


class SequenceState(Protocol):
    """What a model carries along a sequence and cannot rewind: recurrent state, or a window's rows."""

    slot_bytes: int  # of one slot's `views`

    def allocate(self, slots: int, step_rows: int) -> None:
        """`step_rows` is the most rows in a step. On a CPU, a slot takes no memory until it is used."""

    def views(self, slot: int) -> list[Tensor]:
        """All of a slot's state, in place. Copying these to another slot's copies the state."""

    def plan(self, updates: Sequence[StateUpdate]) -> Any:
        """Once for all layers."""

    def keep(self, updates: Sequence[StateUpdate]) -> None:
        """Applies leading rows of the last step's carries to NOWHERE after all, without rerunning the model.

        Each has the first row, position and source of one of those, as many rows or fewer, and a target.
        """


class Model(Protocol):
    config: ModelConfig
    pool_shapes: tuple[PoolShape, ...]  # at least one
    state: SequenceState | None
    capturable: bool  # whether a step's launches depend on its number of rows alone, as a CUDA graph needs

    def bind(self, pools: Sequence[Tensor]) -> None:
        """Gives the model a pool for each of its row groups."""

    def forward(self, batch: Batch) -> Activations: ...

    def embed(self, tokens: Tensor) -> Tensor:
        """Rows of the embedding matrix, unscaled."""

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary]"""
