"""What the layers of one forward pass share."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trunkline.models.caches import AttentionShape
from trunkline.models.layers.rope import Rope


@dataclass(slots=True)
class ForwardContext:
    rotations: dict[Rope, Tensor]
    write_slots: Tensor
    attention: dict[AttentionShape, Any]  # from Kernels.plan_attention
    # These three are as in StatePlan.
    window_slots: Tensor | None = None
    state_updates: Any = None
    draft_rows: Tensor | None = None
    layer_embeddings: tuple[Tensor, ...] = ()  # from LayerEmbeddings
    draft_inputs: list[Tensor] = field(default_factory=list)  # each recurrent layer's, for `draft_rows`
