"""What the runner gives a model, and what it may ask of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from trunkline.models.config import ModelConfig


class RowGroup(NamedTuple):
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


class Model(Protocol):
    config: ModelConfig
    row_groups: tuple[RowGroup, ...]

    def bind(self, pools: Sequence[Tensor]) -> None:
        """Gives the model a pool for each of its row groups."""

    def forward(self, batch: Batch) -> Tensor:
        """The final, normalized hidden state of the batch's output rows."""

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary]"""
